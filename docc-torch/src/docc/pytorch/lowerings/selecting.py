"""The operators whose first result has one extent that depends on data, and how to count it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from docc.errors import UnsupportedError
from docc.ops import Tensor, creation, scattering, selecting, views
from docc.ops.promotion import broadcast_shapes
from docc.pytorch.lowerings.table import Lowered, Site, aten, entries, lowers
from docc.sdfg.dtypes import boolean, uint8
from docc.sdfg.scalar import Expr
from docc.sdfg.symbolic import Size, volume


class Count(NamedTuple):
    """The extent `dim` of a result is `value`, which is never above `most`."""

    value: Expr | Size
    most: Size
    dim: int = 0


def _true_elements(mask: Tensor, dim: int = 0) -> Count:
    return Count(selecting.count_true(mask), volume(mask.shape), dim)


def is_mask(indices: Tensor | None) -> bool:
    return indices is not None and indices.dtype in (boolean, uint8)


def only_mask(indices: Sequence[Tensor | None]) -> tuple[int, Tensor]:
    """With the first dimension that it covers."""
    (dim, mask), *others = [(dim, x) for dim, x in enumerate(indices) if x is not None]
    if others:
        raise UnsupportedError("a mask is mixed with other indices")
    return dim, mask


def joined_under(x: Tensor, dim: int, mask: Tensor) -> Tensor:
    """With the dimensions that the mask covers as one."""
    return views.reshape(x, (*x.shape[:dim], volume(mask.shape), *x.shape[dim + mask.rank :]))


def _broadcast(x: Tensor, mask: Tensor) -> list[Tensor]:
    shape = broadcast_shapes(x.shape, mask.shape)
    return [views.expand(x, shape), views.expand(mask, shape)]


def _masked(x: Tensor, indices: Sequence[Tensor | None]) -> Count | None:
    return _true_elements(*reversed(only_mask(indices))) if any(map(is_mask, indices)) else None


def _sliced(x: Tensor, dim: int, *bounds: Any) -> Count:
    extent = x.shape[x.dim(dim)]
    return Count(views.slice_bounds(extent, *bounds)[1], extent, x.dim(dim))


def _distinct(x: Tensor, *_: object) -> Count:
    return _true_elements(selecting.run_starts(selecting.sorted_row(x)[0]))


def _consecutive(x: Tensor, inverse: bool, counts: bool, dim: int | None) -> Count:
    if dim is not None:
        raise UnsupportedError("it works along a dimension")
    return _true_elements(selecting.run_starts(selecting.flat(x)))


COUNTS: dict[str, Callable[..., Count | None]] = {
    "aten::nonzero": _true_elements,
    "aten::masked_select": lambda x, mask: _true_elements(_broadcast(x, mask)[1]),
    "aten::index.Tensor": _masked,
    "aten::slice.Tensor": _sliced,
    "aten::_unique2": _distinct,
    "aten::unique_consecutive": _consecutive,
}
"""By the operator's name. Each takes its arguments as an entry of the table does."""

entries(
    {
        aten.nonzero.default: lambda site, x: scattering.nonzero(x, site.shape[0]),
        aten.masked_select.default: lambda site, x, mask: selecting.masked_select(
            *_broadcast(x, mask), site.shape[0]
        ),
    }
)


def _as_asked(site: Site, results: Sequence[Tensor], *asked: bool) -> Lowered:
    """PyTorch gives an empty tensor for a result that was not asked for."""
    return [
        x if is_asked else creation.full(site.graph, [0], 0, x.dtype)
        for x, is_asked in zip(results, (True, *asked), strict=True)
    ]


@lowers(aten._unique2.default)
def _unique(site: Site, x: Tensor, is_sorted: bool, *asked: bool) -> Lowered:
    return _as_asked(site, selecting.unique(x, site.shape[0]), *asked)


@lowers(aten.unique_consecutive.default)
def _unique_consecutive(site: Site, x: Tensor, inverse: bool, counts: bool, dim: None) -> Lowered:
    values, run, lengths = selecting.runs(selecting.flat(x), site.shape[0])
    return _as_asked(site, (values, views.reshape(run, x.shape), lengths), inverse, counts)
