"""Which operators PyTorch breaks up before docc sees them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils._pytree import tree_leaves, tree_map_only

from docc.errors import UnsupportedError
from docc.pytorch.lowerings.table import TABLE, aten

_BEYOND_CORE = (
    *(aten.as_strided_copy, aten.narrow_copy, aten.permute_copy, aten.unbind_copy, aten.view_copy),
    *(aten.tril_indices, aten.triu_indices, aten._addmm_activation),
)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's way to Core ATen, except for what docc lowers whole.

    Random operators stay whole as well, so that they draw the numbers that eager draws. Tracing
    breaks up composite operators by itself, unless they also have a kernel.
    """
    core = _core_aten_decompositions_post_autograd()
    known: dict[Any, Callable[..., Any]] = core | get_decompositions(_BEYOND_CORE)
    table = {
        op: decomposition
        for op, decomposition in known.items()
        if op not in TABLE and torch.Tag.nondeterministic_seeded not in op.tags
    }
    windows = partial(_write_back_windows, table[aten.unfold_backward.default])
    return {
        **table,
        aten.convolution.default: _settle_geometry,
        aten.native_channel_shuffle.default: aten.native_channel_shuffle.default.decompose,
        aten.unfold_backward.default: windows,
    }


def _write_back_windows(
    decompose: Callable[..., Any], windows: Any, shape: Any, dim: int, size: int, step: int
) -> Any:
    """PyTorch turns a write through `unfold` into this, which zeroes what no window covers."""
    if shape and step >= size and windows.shape[dim % len(shape)] * size != shape[dim]:
        raise UnsupportedError(
            "PyTorch cannot trace a write through `unfold` whose windows leave gaps. "
            "Write through slices or `as_strided`."
        )
    return decompose(windows, shape, dim, size, step)


def _settle_geometry(x: object, weight: object, bias: object, *geometry: object) -> Any:
    """Keeps a convolution whole, with symbolic strides and padding fixed at their values."""
    if not any(isinstance(step, torch.SymInt) for step in tree_leaves(geometry)):
        return NotImplemented
    return aten.convolution.default(x, weight, bias, *tree_map_only(torch.SymInt, int, geometry))


def in_any_number_of_groups(x: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    """For an export, which cannot compile again: groups that vary are the batch of a product."""
    *_, transposed, _, groups = geometry
    if transposed or is_concrete_int(groups):
        return _settle_geometry(x, weight, bias, *geometry)
    window, count = weight.shape[2:], x.ndim - 2
    stride, padding, dilation = (steps * (count // len(steps)) for steps in geometry[:3])
    x = torch.constant_pad_nd(x, [side for n in reversed(padding) for side in (n, n)])
    for dim, (taps, step, gap) in enumerate(zip(window, stride, dilation, strict=True), 2):
        x = x.unfold(dim, gap * (taps - 1) + 1, step)[..., ::gap]
    image = x.shape[2 : 2 + count]
    taps = x.flatten(2 + count).flatten(2, 1 + count).transpose(2, 3)
    columns = taps.unflatten(1, (groups, weight.shape[1])).flatten(2, 3)
    rows = weight.flatten(1).unflatten(0, (groups, weight.shape[0] // groups))
    y = (rows @ columns).flatten(1, 2)
    return (y if bias is None else y + bias[:, None]).unflatten(2, image)
