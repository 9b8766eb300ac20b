"""The operators whose work depends on data. They run only in a graph that needs no Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard

from docc.errors import UnsupportedError
from docc.ops import Tensor, creation, indexing, regions, scattering, selecting, sequences, views
from docc.ops.promotion import broadcast_shapes
from docc.pytorch.lowerings.table import Lowered
from docc.sdfg import Shape
from docc.sdfg.dtypes import boolean, int64, uint8
from docc.sdfg.scalar import equal
from docc.sdfg.symbolic import Size


class Picking(NamedTuple):
    """The length of the first result is the number of true elements in `mask`."""

    mask: Tensor
    results: Callable[[Size], Lowered]
    """Takes that number."""


def is_mask(indices: Tensor | None) -> TypeGuard[Tensor]:
    return indices is not None and indices.dtype in (boolean, uint8)


def selection_by(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Shape, int]:
    """The shape of `x[indices]` if each mask picks one element, and the axis of those picks."""
    one = creation.full(x.graph, [1], 0, int64)
    selection = indexing.Selection.of(x, _spread(indices, lambda mask: [one] * mask.rank))
    return selection.shape, selection.start + max(i.rank for i in selection.indices.values()) - 1


def values_given(x: Tensor, indices: Sequence[Tensor | None], values: Tensor) -> Size:
    """For how many picks `x[indices] = values` has values. One serves any number."""
    shape, dim = selection_by(x, indices)
    return values.shape[dim - len(shape)] if len(shape) - dim <= values.rank else 1


def fills_a_mask(x: Tensor, indices: Sequence[Tensor | None], values: Tensor) -> bool:
    """Whether `x[indices] = values` has one index, a mask, and needs no count of its picks."""
    alone = sum(index is not None for index in indices) == 1
    fits = values.rank <= len(selection_by(x, indices)[0])
    return alone and fits and values_given(x, indices, values) == 1


def without_masks(indices: Sequence[Tensor | None], count: Size) -> list[Tensor | None]:
    """With the coordinates of each mask's true elements. The call fails unless it has `count`."""

    def coordinates(mask: Tensor) -> list[Tensor]:
        selecting.require(mask.graph, equal(selecting.count_true(mask), count))
        rows = scattering.nonzero(mask, count)
        return [views.select(rows, 1, dim) for dim in range(mask.rank)]

    return _spread(indices, coordinates)


def _spread(
    indices: Sequence[Tensor | None], replace: Callable[[Tensor], list[Tensor]]
) -> list[Tensor | None]:
    return [y for x in indices for y in (replace(x) if is_mask(x) else [x])]


def _by_mask(x: Tensor, mask: Tensor) -> Picking:
    def picked(count: Size) -> Tensor:
        return indexing.index_select(selecting.flat(x), 0, selecting.places(mask, count))

    return Picking(mask, picked)


def _masked_select(x: Tensor, mask: Tensor) -> Picking:
    shape = broadcast_shapes(x.shape, mask.shape)
    return _by_mask(views.expand(x, shape), views.expand(mask, shape))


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


def _nms(boxes: Tensor, scores: Tensor, threshold: float, groups: Tensor | None = None) -> Picking:
    order = sequences.argsort(scores, descending=True)
    groups = creation.full(boxes.graph, scores.shape, 0, int64) if groups is None else groups
    boxes, groups = (indexing.index_select(x, 0, order) for x in (boxes, groups))
    return _by_mask(order, regions.survivors(boxes, groups, threshold))


PICKINGS: dict[str, Callable[..., Picking]] = {
    "aten::nonzero": lambda x: Picking(x, lambda count: scattering.nonzero(x, count)),
    "aten::masked_select": _masked_select,
    "aten::_unique2": _unique,
    "aten::unique_consecutive": _unique_consecutive,
    "torchvision::nms": _nms,
    "docc::nms_in_groups": _nms,
}
"""By the operator's name. Each takes the arguments of its schema."""

GROUPED_PRODUCTS = "aten::_grouped_mm", "transformers::grouped_mm_fallback"


def grouped_product(
    new_size: Callable[[Size], Any], x: Tensor, weights: Tensor, ends: Tensor | None, *rest: object
) -> Tensor:
    if (x.rank, weights.rank) != (2, 3) or ends is None or any(x is not None for x in rest):
        raise UnsupportedError("only rows in groups times a stack of matrices, without a bias")
    return selecting.grouped_matmul(x, weights, ends, new_size)
