"""Operators whose results have a size that depends on data.

Each takes that size from its caller, who gets it from `measure` and the operator's own count.
"""

from __future__ import annotations

from docc.ops.assembly import cat
from docc.ops.creation import full
from docc.ops.indexing import index_select
from docc.ops.pointwise import converted
from docc.ops.reductions import reduction
from docc.ops.scattering import index_update, nonzero
from docc.ops.sequences import argsort, cumsum
from docc.ops.tensor import Tensor
from docc.ops.views import narrow, reshape
from docc.sdfg import Field, Graph, Measure
from docc.sdfg.dtypes import boolean, int64
from docc.sdfg.measured import Measured
from docc.sdfg.scalar import TRUE, Expr, cast, equal, index, lookup, op
from docc.sdfg.symbolic import Size, larger, smaller, volume


def measure(graph: Graph, count: Expr, symbol: Measured) -> None:
    """From here on, `symbol` has this value. The call fails if that is outside its bounds."""
    low, high = int(symbol.low), int(symbol.high)
    highest = high if symbol.most is None else smaller(symbol.most, high)
    checked = index(lookup(cast(count, int64) - low, highest - low + 1)) + low
    graph.add(Measure((graph.store(Field((), checked), strides=()).name,), (), symbol))


def require(graph: Graph, condition: Expr) -> None:
    """Unless it holds, the call fails here, as for an index that is out of range."""
    if condition is not TRUE:
        checked = index(lookup(cast(~condition, int64) * 2, 2))
        graph.add(Measure((graph.store(Field((), checked), strides=()).name,), (), None))


def count_true(x: Tensor) -> Expr:
    found = converted(x, boolean)
    return reduction(found, None, False, lambda x: x.sum(cast(x.value, int64)), int64).at()


def flat(x: Tensor) -> Tensor:
    return reshape(x, [volume(x.shape)])


def places(mask: Tensor, count: Size) -> Tensor:
    """Those of the true elements, counted in row-major order."""
    return reshape(nonzero(flat(mask), count), [count])


def masked_select(x: Tensor, mask: Tensor, count: Size) -> Tensor:
    """Both have the same shape."""
    return index_select(flat(x), 0, places(mask, count))


def run_starts(x: Tensor) -> Tensor:
    """Whether each element of a row differs from the one before. A NaN always does."""

    def differs(i: Size) -> Expr:
        return equal(i, 0) | op("ne", x.wide(i), x.wide(larger(i - 1, 0)))

    return x.map(x.shape, differs, boolean)


def runs(x: Tensor, count: Size) -> tuple[Tensor, Tensor, Tensor]:
    """The value of each run of equal elements in a row, each element's run, and their lengths."""
    is_start = run_starts(x)
    starts = places(is_start, count)
    ends = narrow(cat([starts, full(x.graph, [1], x.shape[0], int64)], 0), 0, 1, count)
    return index_select(x, 0, starts), cumsum(is_start, 0) - 1, ends - starts


def sorted_row(x: Tensor) -> tuple[Tensor, Tensor]:
    """All elements in order, and where each was."""
    order = argsort(flat(x))
    return index_select(flat(x), 0, order), order


def unique(x: Tensor, count: Size) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct values in order, each element's place among them, and how often each occurs."""
    row, order = sorted_row(x)
    values, run, lengths = runs(row, count)
    inverse = index_update(full(x.graph, row.shape, 0, int64), 0, order, run)
    return values, reshape(inverse, x.shape), lengths
