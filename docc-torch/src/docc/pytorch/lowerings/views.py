"""Views, copies and constants."""

from __future__ import annotations

from collections.abc import Sequence

from docc.ops import Operand, Scalar, Tensor, creation, views
from docc.ops.pointwise import convert, reinterpret
from docc.pytorch.lowerings.table import Site, aten, direct, entries, lowers, prims
from docc.sdfg.symbolic import Size

direct(
    {
        # Values never change in an SDFG, so a copy is the thing itself.
        (aten.alias, aten.clone, aten.detach, aten.lift_fresh, aten.lift_fresh_copy): lambda x: x,
        aten._neg_view.default: Tensor.__neg__,
        aten.permute: views.permute,
        (aten.t, aten.transpose.int): views.transpose,
        aten.unsqueeze: views.unsqueeze,
        aten.slice.Tensor: views.slice_along,
        aten.select.int: views.select,
        aten.split_with_sizes: views.split,
        aten.flip: views.flip,
        aten.repeat: views.repeat,
        aten.unfold: views.unfold,
        aten.diagonal.default: views.diagonal,
        aten.as_strided: views.as_strided,
        aten.view.dtype: reinterpret,
    }
)

entries(
    {
        (aten.view.default, aten._unsafe_view, aten.squeeze): (
            lambda site, x, *_: views.reshape(x, site.shape)
        ),
        aten.expand: lambda site, x, *_: views.expand(x, site.shape),
        (aten._to_copy, prims.convert_element_type): lambda site, x, _: convert(x, site.dtype),
        aten.copy.default: lambda site, _, x: views.expand(convert(x, site.dtype), site.shape),
    }
)


@lowers(prims.broadcast_in_dim)
def _broadcast_in_dim(site: Site, x: Tensor, shape: Sequence[Size], dims: Sequence[int]) -> Tensor:
    extents = dict(zip(dims, x.shape, strict=True))
    return views.expand(views.reshape(x, [extents.get(d, 1) for d in range(len(shape))]), shape)


@lowers(aten.roll)
def _roll(site: Site, x: Tensor, shifts: Sequence[Size], dims: Sequence[int]) -> Tensor:
    rolled = x if dims and x.rank else views.reshape(x, [-1])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        rolled = views.roll(rolled, shift, dim)
    return views.reshape(rolled, x.shape)


def _full(site: Site, value: Scalar | Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return views.expand(convert(value, site.dtype), site.shape)
    return creation.full(site.graph, site.shape, value, site.dtype)


def _arange(site: Site, start: Scalar = 0, step: Scalar = 1) -> Tensor:
    return creation.arange(site.graph, site.shape[0], start, step, site.dtype)


@lowers(aten.linspace)
def _linspace(site: Site, start: Operand, end: Operand, count: Size, _: object) -> Tensor:
    first, last = (x.at() if isinstance(x, Tensor) else x for x in (start, end))
    return creation.linspace(site.graph, first, last, count, site.dtype)


_EMPTY = aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty

entries(
    {
        (*_EMPTY, aten.new_empty_strided): lambda site, *_: _full(site, 0),
        (aten.zeros, aten.zeros_like, aten.new_zeros): lambda site, *_: _full(site, 0),
        (aten.ones, aten.ones_like, aten.new_ones): lambda site, *_: _full(site, 1),
        (aten.full, aten.full_like, aten.fill): lambda site, _, value, *__: _full(site, value),
        aten.new_full: lambda site, _, __, value, ___: _full(site, value),
        aten.scalar_tensor: lambda site, value, _: _full(site, value),
        aten.arange.default: lambda site, *_: _arange(site),
        aten.arange.start: lambda site, start, *_: _arange(site, start),
        aten.arange.start_step: lambda site, start, _, step, __: _arange(site, start, step),
        prims.iota: lambda site, _, start, step, __: _arange(site, start, step),
        aten.eye: lambda site, *_: creation.eye(
            site.graph, site.shape[0], site.shape[1], site.dtype
        ),
    }
)
