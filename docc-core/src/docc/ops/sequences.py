"""Operators for which the order along a dimension matters: scans, sorting and searching."""

from __future__ import annotations

from functools import partial

from docc.errors import GraphError
from docc.ops.arithmetic import is_nan
from docc.ops.creation import full
from docc.ops.elementary import log
from docc.ops.indexing import at_least_1d, gather
from docc.ops.loops import repeat
from docc.ops.pointwise import converted
from docc.ops.products import call
from docc.ops.promotion import result_type
from docc.ops.reductions import Fiber, accumulating, argmax, argmin, reduction
from docc.ops.tensor import Tensor, differ, replaced
from docc.ops.views import movedim, narrow, reshape, squeeze
from docc.sdfg import Operation
from docc.sdfg.dtypes import DType, float64, int64
from docc.sdfg.operations import Argsort, Scan
from docc.sdfg.scalar import Expr, cast, equal, index, lookup, op, select
from docc.sdfg.symbolic import Size, span

Picked = tuple[Tensor, Tensor]
"""Values, and the positions along a dimension from which they come."""

_MOST_ELEMENTS = 2**48
"""No address space holds more."""


def _along(operation: Operation, x: Tensor, dim: int, dtype: DType) -> Tensor:
    rows = movedim(at_least_1d(x), dim, -1)
    return reshape(movedim(call(operation, [rows], rows.shape, dtype), -1, dim), x.shape)


def cumsum(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    x = accumulating(x, dtype)
    return _along(Scan("add"), x, dim, x.dtype)


def cumprod(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    x = accumulating(x, dtype)
    return _along(Scan("mul"), x, dim, x.dtype)


def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Each sum is kept relative to the largest term so far, and each step doubles its reach."""
    if not x.rank or 0 in x.shape:
        return x
    x, dim = converted(x, x.dtype.arithmetic), x.dim(dim)
    peaks, length = _along(Scan("max"), x, dim, x.dtype), x.shape[dim]

    def share(value: Expr, peak: Expr) -> Expr:
        return select(equal(value, peak), 1, op("exp", value - peak))

    def double(count: Tensor, sums: Tensor, peaks: Tensor) -> list[Tensor]:
        def element(*at: Size) -> Expr:
            start = index(at[dim]) - op("shl", 1, count.at())
            earlier = replaced(at, dim, lookup(op("max", start, 0), length))
            more = sums.at(*earlier) * share(peaks.at(*earlier), peaks.at(*at))
            return sums.at(*at) + select(start < 0, 0, more)

        return [sums.map(sums.shape, element)]

    bits = x.view((), lambda: op("ceil", op("log2", cast(op("max", length, 1), float64))), float64)
    terms = x.map(x.shape, lambda *at: share(x.at(*at), peaks.at(*at)))
    return peaks + log(repeat(converted(bits, int64), double, [terms], [peaks])[0])


def _running_extreme(name: str, x: Tensor, dim: int) -> Picked:
    """Of equal extremes, and of NaNs, the last one so far counts."""
    best = _along(Scan(name), x, dim, x.dtype)

    def record(*at: Size) -> Expr:
        reached = equal(x.wide(*at), best.wide(*at)) | is_nan(x.wide(*at))
        return select(reached, index(at[dim] if at else 0), 0)

    return _picked(x, dim, _along(Scan("max"), x.map(x.shape, record, int64), dim, int64))


def cummax(x: Tensor, dim: int) -> Picked:
    return _running_extreme("max", x, dim)


def cummin(x: Tensor, dim: int) -> Picked:
    return _running_extreme("min", x, dim)


def _picked(x: Tensor, dim: int, places: Tensor, keepdim: bool = True) -> Picked:
    values = gather(x, dim, places)
    return (values, places) if keepdim else (squeeze(values, dim), squeeze(places, dim))


def max_along(x: Tensor, dim: int, keepdim: bool = False) -> Picked:
    """The value is read from its position, which settles a tie between 0.0 and -0.0."""
    return _picked(x, dim, argmax(x, dim, keepdim=True), keepdim)


def min_along(x: Tensor, dim: int, keepdim: bool = False) -> Picked:
    return _picked(x, dim, argmin(x, dim, keepdim=True), keepdim)


def argsort(x: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
    """Stable, and NaN counts as the largest value."""
    return _along(Argsort(descending), x, dim, int64)


def sort(x: Tensor, dim: int = -1, descending: bool = False) -> Picked:
    return _picked(x, dim, argsort(x, dim, descending))


def topk(x: Tensor, k: Size, dim: int = -1, largest: bool = True) -> Picked:
    """In order. Of equal values, the earlier comes first."""
    order = argsort(x, dim, descending=largest)
    return _picked(x, dim, narrow(order, dim, 0, k) if x.rank else order)


def kthvalue(x: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> Picked:
    """The smallest value has `k` 1."""
    order = argsort(x, dim)
    return _picked(x, dim, narrow(order, dim, k - 1, 1) if x.rank else order, keepdim)


def median(x: Tensor, dim: int = -1, keepdim: bool = False, skip_nan: bool = False) -> Picked:
    """The lower of two middle values. Unless NaNs are skipped, the first of them is the result."""
    if x.rank and x.shape[x.dim(dim)] == 0:
        raise GraphError(f"{x} has no median along an empty dimension")

    def rank(row: Fiber) -> Expr:
        numbers = row.sum(cast(~is_nan(row.value), int64))
        middle = op("shr", op("max", numbers - 1, 0), 1)
        return middle if skip_nan else select(numbers < row.count, numbers, middle)

    return _picked(
        x, dim, gather(argsort(x, dim), dim, reduction(x, dim, True, rank, int64)), keepdim
    )


def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Picked:
    """The smallest of the most frequent values, at its last position."""
    if not x.rank:
        return kthvalue(x, 1)
    dim, (values, order) = x.dim(dim), sort(x, dim)

    def start(*at: Size) -> Expr:
        before = replaced(at, dim, lookup(op("max", at[dim] - 1, 0), x.shape[dim]))
        return select(equal(values.wide(*at), values.wide(*before)), 0, index(at[dim]))

    starts = _along(Scan("max"), x.map(x.shape, start, int64), dim, int64)
    runs = x.map(x.shape, lambda *at: index(at[dim]) - starts.at(*at), int64)
    return _picked(x, dim, gather(order, dim, argmax(runs, dim, keepdim=True)), keepdim)


def searchsorted(edges: Tensor, values: Tensor, right: bool = False) -> Tensor:
    """How many of the sorted `edges` lie before each value; with `right`, equal ones too.

    A binary search: each map settles one bit of the answer, from the highest down.
    """
    rows = edges.shape[:-1]
    if not edges.rank or (
        rows and (edges.rank != values.rank or any(map(differ, rows, values.shape)))
    ):
        raise GraphError(f"the edges {edges} are neither one row nor one for each row of {values}")
    dtype, length = result_type(edges, values), edges.shape[-1]
    edges, values = converted(edges, dtype), converted(values, dtype)

    def advance(passed: Tensor, step: int, *at: Size) -> Expr:
        further = passed.at(*at) + step
        edge = edges.wide(*at[: edges.rank - 1], lookup(op("min", further, length) - 1, length))
        after = op("lt" if right else "le", values.wide(*at), edge) | (further > length)
        return select(after, passed.at(*at), further)

    passed = full(values.graph, values.shape, 0, int64)
    for bit in reversed(range(int(min(span(length)[1], _MOST_ELEMENTS)).bit_length())):
        passed = values.map(values.shape, partial(advance, passed, 1 << bit), int64)
    return passed
