"""Writing at positions that come from data: a map that copies, then a map that updates.

Updates happen in row-major order, so of several that meet in one place the last one wins.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from docc.errors import GraphError, UnsupportedError
from docc.ops.arithmetic import div, floor_divide, minimum
from docc.ops.creation import full
from docc.ops.indexing import Selection, at_least_1d, position, require_within
from docc.ops.pointwise import converted, where
from docc.ops.sequences import cumsum
from docc.ops.tensor import Operand, Scalar, Tensor, replaced
from docc.ops.views import expand, narrow, permute, reshape, storage_order, strided_start
from docc.sdfg import Map, Shape
from docc.sdfg.dtypes import boolean, float32, float64, int64
from docc.sdfg.nodes import axes_of, positions
from docc.sdfg.scalar import Expr, Memlet, cast, const, equal, guarded, index, lookup, op, select
from docc.sdfg.strides import dense_strides, flatten, unflatten
from docc.sdfg.symbolic import Size, volume

Places = Callable[..., Sequence[Size]]
"""Gives the indices at which the value with the indices that it is called with is written."""

_UPDATES = ("set", "add", "mul", "max", "min", "mean")


def updated(
    x: Tensor, places: Places, values: Tensor, how: str = "set", include_self: bool = True
) -> Tensor:
    """`x`, with each of `values` combined into its place.

    Without `include_self`, a place that gets any value forgets what `x` had there.
    """
    if how not in _UPDATES:
        raise GraphError(f"unknown reduction {how!r}; docc has {', '.join(_UPDATES)}")
    if 0 in values.shape:
        return x
    if how == "mean":
        return _averaged(x, places, values, include_self)
    dtype = x.dtype if how == "set" else x.dtype.arithmetic
    result, axes = x.graph.store(converted(x, dtype).field), axes_of(values.shape)
    if is_changing(x):
        x.graph.changing.add(result.name)
    target = result.at(*places(*positions(axes)))
    if not include_self and how != "set":
        lowest, highest = dtype.limits
        neutral = {"add": 0, "mul": 1, "max": lowest, "min": highest}[how]
        x.graph.add(Map(axes, target, const(neutral, dtype), "set"))
    x.graph.add(Map(axes, target, cast(values.at(*positions(axes)), dtype), how))
    return x.view(x.shape, result.at) if dtype is x.dtype else x.map(x.shape, result.at)


def is_changing(x: Tensor) -> bool:
    """Whether an update of `x` is likely to be done in place."""
    return isinstance(x.field.value, Memlet) and x.field.value.container in x.graph.changing


def _averaged(x: Tensor, places: Places, values: Tensor, include_self: bool) -> Tensor:
    ones = [full(x.graph, shape, 1, int64) for shape in (x.shape, values.shape)]
    counts = updated(ones[0], places, ones[1], "add", include_self)
    sums = updated(x, places, values, "add", include_self)
    return (div if x.dtype.is_float else floor_divide)(sums, counts, dtype=x.dtype)


def _values(x: Tensor, values: Operand, shape: Shape) -> Tensor:
    if isinstance(values, Tensor):
        return expand(converted(values, x.dtype), shape)
    return full(x.graph, shape, values, x.dtype)


def scatter(
    x: Tensor,
    dim: int,
    indices: Tensor,
    values: Operand,
    how: str = "set",
    include_self: bool = True,
) -> Tensor:
    """For `dim` 0, `values[i, j]` goes to `x[indices[i, j], j]`."""
    if 0 in indices.shape:
        return x
    target, indices, dim = at_least_1d(x), at_least_1d(indices), x.dim(dim)
    require_within(target, indices, dim)
    if isinstance(values, Tensor):
        require_within(at_least_1d(values), indices, None)
        values = values.view(indices.shape, at_least_1d(values).at)

    def places(*at: Size) -> Shape:
        return replaced(at, dim, position(indices, at, target.shape[dim]))

    result = updated(target, places, _values(x, values, indices.shape), how, include_self)
    return reshape(result, x.shape)


def index_update(
    x: Tensor,
    dim: int,
    indices: Tensor,
    values: Operand,
    how: str = "set",
    include_self: bool = True,
    wrap: bool = False,
) -> Tensor:
    """The slice `i` of `values` along `dim` goes to the slice `indices[i]` of `x`."""
    target, indices, dim = at_least_1d(x), reshape(indices, [volume(indices.shape)]), x.dim(dim)

    def places(*at: Size) -> Shape:
        return replaced(at, dim, position(indices, [at[dim]], target.shape[dim], wrap))

    slices = _values(x, values, replaced(target.shape, dim, *indices.shape))
    return reshape(updated(target, places, slices, how, include_self), x.shape)


def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Operand, accumulate: bool = False
) -> Tensor:
    """`x[indices] = values`, or with `accumulate` the sum of all that meets in each place."""
    selection = Selection.of(x, indices)
    chosen = _values(x, values, selection.shape)
    return updated(x, selection.source, chosen, "add" if accumulate else "set")


def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The elements of `source`, one after another, go where `mask` is true."""
    mask, source = expand(mask, x.shape), reshape(source, [volume(source.shape)])
    counts = cumsum(reshape(mask, [volume(x.shape)]), 0)

    def element(*at: Size) -> Expr:
        count, wanted = counts.at(flatten(at, dense_strides(x.shape))), mask.at(*at)
        # The extent has one place to spare, so that an empty source and a false mask pass.
        place = lookup(count, source.shape[0] + 1)
        taking = wanted & op("lt", 0, place)
        return select(taking, guarded(source.at(place - 1), taking), x.at(*at))

    return x.map(x.shape, element)


def nonzero(x: Tensor, count: Size, fill: Size = -1) -> Tensor:
    """The indices of the first `count` elements that are not zero, a row each. `fill` pads them."""
    found = reshape(converted(x, boolean), [volume(x.shape)])
    # All other elements write to one row more, which is dropped.
    rows = where(found, minimum(cumsum(found, 0) - 1, count), count)

    def coordinate(place: Size, dim: Size) -> Expr:
        value = index(0)
        for d, i in enumerate(unflatten(place, x.shape)):
            value = select(equal(dim, d), index(i), value)
        return value

    indices = x.view((*found.shape, x.rank), coordinate, int64)
    table = full(x.graph, (count + 1, x.rank), fill, int64)
    return narrow(index_update(table, 0, rows, indices), 0, 0, count)


def as_strided_scatter(
    x: Tensor,
    part: Tensor,
    shape: Sequence[Size],
    strides: Sequence[Size],
    offset: Size | None = None,
) -> Tensor:
    """`x`, with `part` in the place of what `as_strided` would read."""
    order = storage_order(x)
    memory = permute(x, order)
    start = strided_start(x, shape, strides, offset)
    result = updated(
        memory,
        lambda *at: unflatten(start + flatten(at, strides), memory.shape),
        _values(x, part, tuple(shape)),
    )
    return permute(result, [order.index(dim) for dim in range(x.rank)])


def histogram(x: Tensor, bins: Size, low: Scalar, high: Scalar) -> Tensor:
    """How many elements lie in each of `bins` equal parts from `low` to `high`, both included."""
    if not isinstance(low, int | float) or not isinstance(high, int | float) or low == high:
        raise UnsupportedError("the range of a histogram depends on data")
    first, last = (const(end, x.dtype) for end in (low, high))
    if x.dtype not in (float32, float64) or not -math.inf < first.value < last.value < math.inf:
        raise GraphError(f"cannot count {x} from {low} to {high}")

    def counts(*at: Size) -> Expr:
        return (x.at(*at) >= first) & (x.at(*at) <= last)

    def place(*at: Size) -> list[Size]:
        part = select(counts(*at), (x.at(*at) - first) * bins / (last - first), 0)
        return [lookup(op("min", cast(part, int64), bins - 1), bins)]

    totals = updated(full(x.graph, [bins], 0, int64), place, x.view(x.shape, counts, int64), "add")
    return converted(totals, x.dtype)
