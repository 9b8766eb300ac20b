"""The operators whose work depends on data. They run only in a graph that needs no Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from docc.errors import UnsupportedError
from docc.ops import Tensor, creation, indexing, regions, scattering, selecting, sequences, views
from docc.ops.promotion import broadcast_shapes
from docc.pytorch.lowerings.table import Lowered
from docc.sdfg.dtypes import boolean, uint8
from docc.sdfg.symbolic import Size, volume


class Picking(NamedTuple):
    """The extent `dim` of the first result is the number of true elements in `mask`."""

    mask: Tensor
    results: Callable[[Size], Lowered]
    """Takes that number."""
    dim: int = 0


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


def _by_mask(x: Tensor, dim: int, mask: Tensor) -> Picking:
    def picked(count: Size) -> Tensor:
        return indexing.index_select(joined_under(x, dim, mask), dim, selecting.places(mask, count))

    return Picking(mask, picked, dim)


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Picking | None:
    return _by_mask(x, *only_mask(indices)) if any(map(is_mask, indices)) else None


def _masked_select(x: Tensor, mask: Tensor) -> Picking:
    shape = broadcast_shapes(x.shape, mask.shape)
    return _by_mask(views.expand(x, shape), 0, views.expand(mask, shape))


def _runs(x: Tensor, order: Tensor | None, asked: Sequence[bool]) -> Picking:
    """Of equal neighbours, once the elements are in `order`."""
    row = selecting.flat(x) if order is None else indexing.index_select(selecting.flat(x), 0, order)
    starts = selecting.run_starts(row)

    def results(count: Size) -> Lowered:
        values, run, lengths = selecting.runs(row, starts, count)
        inverse = run if order is None else scattering.index_update(run, 0, order, run)
        # PyTorch gives an empty tensor for a result that was not asked for.
        extras = zip((views.reshape(inverse, x.shape), lengths), asked, strict=True)
        return values, *(y if on else creation.full(x.graph, [0], 0, y.dtype) for y, on in extras)

    return Picking(starts, results)


def _unique(x: Tensor, is_sorted: bool, *asked: bool) -> Picking:
    return _runs(x, sequences.argsort(selecting.flat(x)), asked)


def _unique_consecutive(x: Tensor, inverse: bool, counts: bool, dim: int | None) -> Picking:
    if dim is not None:
        raise UnsupportedError("it works along a dimension")
    return _runs(x, None, (inverse, counts))


def _nms(boxes: Tensor, scores: Tensor, threshold: float) -> Picking:
    order = sequences.argsort(scores, descending=True)
    return _by_mask(order, 0, regions.survivors(indexing.index_select(boxes, 0, order), threshold))


PICKINGS: dict[str, Callable[..., Picking | None]] = {
    "aten::nonzero": lambda x: Picking(x, lambda count: scattering.nonzero(x, count)),
    "aten::masked_select": _masked_select,
    "aten::index.Tensor": _index,
    "aten::_unique2": _unique,
    "aten::unique_consecutive": _unique_consecutive,
    "torchvision::nms": _nms,
}
"""By the operator's name. Each takes the arguments of its schema."""

GROUPED_PRODUCTS = "aten::_grouped_mm", "transformers::grouped_mm_fallback"


def grouped_product(
    new_size: Callable[[Size], Any], x: Tensor, weights: Tensor, ends: Tensor | None, *rest: object
) -> Tensor:
    if (x.rank, weights.rank) != (2, 3) or ends is None or any(x is not None for x in rest):
        raise UnsupportedError("only rows in groups times a stack of matrices, without a bias")
    return selecting.grouped_matmul(x, weights, ends, new_size)
