"""Interpolation and grid sampling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload

from docc.errors import UnsupportedError
from docc.ops import Tensor, resampling
from docc.pytorch.lowerings.table import Entry, Site, aten, direct, entries
from docc.sdfg.symbolic import Size, at_most


def _known(factors: Sequence[Any]) -> list[float | None]:
    if not all(isinstance(factor, float | int | None) for factor in factors):
        raise UnsupportedError("a scale factor varies")
    return [factor if factor and factor > 0 else None for factor in factors]


def _nearest(site: Site, x: Tensor, size: Sequence[Size], *given: Any) -> Tensor:
    factors = _known(given)
    # On the CPU, one of PyTorch's two kernels ignores the factor where a size stays or doubles.
    # That one serves channels-last images and small two-dimensional ones.
    channels_last = x.strides is not None and x.strides[1] == 1 and at_most(4, x.shape[1])
    if (len(size) > 1 and channels_last) or (len(size) == 2 and at_most(size[0] + size[1], 128)):
        sizes = zip(factors, x.shape[2:], size, strict=True)
        factors = [None if new in (old, 2 * old) else factor for factor, old, new in sizes]
    return resampling.resize_nearest(x, size, factors)


def _nearest_exact(site: Site, x: Tensor, size: Sequence[Size], *factors: Any) -> Tensor:
    return resampling.resize_nearest(x, size, _known(factors), exact=True)


def _smooth(mode: str, antialias: bool = False) -> Entry:
    return lambda _, x, size, align_corners, *factors: resampling.resize(
        x, size, mode, align_corners, _known(factors), antialias
    )


_RESIZERS: dict[Any, Entry] = {
    **{getattr(aten, f"upsample_nearest{n}d"): _nearest for n in (1, 2, 3)},
    **{getattr(aten, f"_upsample_nearest_exact{n}d"): _nearest_exact for n in (1, 2, 3)},
    aten.upsample_linear1d: _smooth("linear"),
    aten.upsample_bilinear2d: _smooth("linear"),
    aten.upsample_trilinear3d: _smooth("linear"),
    aten.upsample_bicubic2d: _smooth("cubic"),
    aten._upsample_bilinear2d_aa: _smooth("linear", antialias=True),
    aten._upsample_bicubic2d_aa: _smooth("cubic", antialias=True),
}
entries({packet.default: entry for packet, entry in _RESIZERS.items()})

direct(
    {
        (aten.grid_sampler_2d, aten.grid_sampler_3d): (
            lambda x, grid, mode, padding, align_corners: resampling.grid_sample(
                x,
                grid,
                ("linear", "nearest", "cubic")[mode],
                ("zeros", "border", "reflection")[padding],
                align_corners,
            )
        )
    }
)


@contextmanager
def whole_resampling() -> Iterator[None]:
    """While tracing under this, interpolation stays one operator.

    PyTorch breaks it up in Python kernels that no decomposition table controls. Their results
    differ from eager's at some pixels, and next to an infinity.
    """
    keys = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd
    saved = {op: dict(op.py_kernels) for packet in _RESIZERS for op in (packet.default, packet.vec)}
    try:
        for packet in _RESIZERS:
            kept = {key: kernel for key, kernel in saved[packet.default].items() if key not in keys}
            _install(packet.default, kept)
            _install(packet.vec, saved[packet.vec] | dict.fromkeys(keys, _by_size(packet.default)))
        yield
    finally:
        for op, kernels in saved.items():
            _install(op, kernels)


def _install(op: OpOverload, kernels: dict[Any, Any]) -> None:
    op.py_kernels.clear()
    op.py_kernels.update(kernels)
    op._dispatch_cache.clear()


def _by_size(op: OpOverload) -> Any:
    """The overload that takes a size or factors, in terms of the one that takes both."""

    def kernel(x: torch.Tensor, size: Sequence[int] | None, *rest: Any) -> Any:
        *align_corners, factors = rest
        size = upsample_compute_output_size(x.shape, size, factors)
        return op(x, size, *align_corners, *(factors or ()))

    return kernel
