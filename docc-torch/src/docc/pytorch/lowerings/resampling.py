"""Interpolation and grid sampling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload

from docc.errors import UnsupportedError
from docc.ops import Tensor, resampling
from docc.pytorch.lowerings.table import Entry, aten, direct, entries
from docc.sdfg.scalar import FALSE, Expr, all_of, equal, op
from docc.sdfg.strides import dense_strides
from docc.sdfg.symbolic import Size


def _known(factors: Sequence[Any]) -> list[float | None]:
    if not all(isinstance(factor, float | int | None) for factor in factors):
        raise UnsupportedError("a scale factor varies")
    return [factor if factor and factor > 0 else None for factor in factors]


def _nearest(exact: bool) -> Entry:
    return lambda _, x, size, *factors: resampling.resize_nearest(
        x, size, _known(factors), exact, _by_pixel(x, size)
    )


def _by_pixel(x: Tensor, size: Sequence[Size]) -> Expr:
    """PyTorch's CPU has a kernel for channels-last images, which small flat ones take too."""
    small = op("le", size[0] + size[1], 128) if len(size) == 2 else FALSE
    if len(size) == 1 or x.strides is None:
        return small
    dense = dense_strides(x.shape, [0, *range(2, x.rank), 1])
    channels_last = all_of(
        equal(extent, 1) | equal(stride, wanted)
        for extent, stride, wanted in zip(x.shape, x.strides, dense, strict=True)
    )
    return small | (channels_last & op("le", 4, x.shape[1]))


def _smooth(mode: str, antialias: bool = False) -> Entry:
    return lambda _, x, size, align_corners, *factors: resampling.resize(
        x, size, mode, align_corners, _known(factors), antialias
    )


_RESIZERS: dict[Any, Entry] = {
    **{getattr(aten, f"upsample_nearest{n}d"): _nearest(exact=False) for n in (1, 2, 3)},
    **{getattr(aten, f"_upsample_nearest_exact{n}d"): _nearest(exact=True) for n in (1, 2, 3)},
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


def _by_size(op: OpOverload) -> Any:
    """The overload that takes a size or factors, in terms of the one that takes both."""

    def kernel(x: torch.Tensor, size: Sequence[int] | None, *rest: Any) -> Any:
        *align_corners, factors = rest
        size = upsample_compute_output_size(x.shape, size, factors)
        return op(x, size, *align_corners, *(factors or ()))

    return kernel


COMPOSITES: dict[Any, Callable[..., Any] | None] = {
    **{packet.default: None for packet in _RESIZERS},
    **{packet.vec: _by_size(packet.default) for packet in _RESIZERS},
}
"""PyTorch's own decompositions differ from eager mode at some pixels, and next to an infinity."""
