"""Sizes that depend on data, and the operators that work with them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import pairwise

from docc.errors import GraphError
from docc.ops.assembly import cat
from docc.ops.creation import full
from docc.ops.indexing import index_select
from docc.ops.pointwise import converted
from docc.ops.reductions import reduction
from docc.ops.scattering import nonzero
from docc.ops.sequences import cumsum
from docc.ops.tensor import Tensor
from docc.ops.views import narrow, reshape, select
from docc.sdfg import Field, Graph, Map, Measure
from docc.sdfg.dtypes import boolean, int64
from docc.sdfg.measured import Measured
from docc.sdfg.nodes import positions
from docc.sdfg.scalar import TRUE, Expr, cast, equal, fault_if, index, lookup, op
from docc.sdfg.symbolic import Size, larger, smaller, volume


def measure(graph: Graph, counts: Mapping[Measured, Expr]) -> None:
    """From here on, the symbols have these values. The call fails if one is outside its bounds."""

    def checked(symbol: Measured) -> str:
        low, high = int(symbol.low), int(symbol.high)
        highest = high if symbol.most is None else smaller(symbol.most, high)
        value = index(lookup(cast(counts[symbol], int64) - low, highest - low + 1)) + low
        return graph.store(Field((), value), strides=()).name

    for symbol, name in [(symbol, checked(symbol)) for symbol in counts]:
        graph.add(Measure((name,), (), symbol))


def require(graph: Graph, condition: Expr) -> None:
    """Unless it holds, the call fails here, as for an index that is out of range."""
    if condition is not TRUE:
        checked = fault_if(~condition)
        graph.add(Measure((graph.store(Field((), checked), strides=()).name,), (), None))


def count_true(x: Tensor) -> Expr:
    found = converted(x, boolean)
    return reduction(found, None, False, lambda x: x.sum(cast(x.value, int64)), int64).at()


def flat(x: Tensor) -> Tensor:
    return reshape(x, [volume(x.shape)])


def places(mask: Tensor, count: Size) -> Tensor:
    """Those of the true elements, counted in row-major order."""
    return reshape(nonzero(flat(mask), count), [count])


def run_starts(x: Tensor) -> Tensor:
    """Whether each element of a row differs from the one before. A NaN always does."""

    def differs(i: Size) -> Expr:
        return equal(i, 0) | op("ne", x.wide(i), x.wide(larger(i - 1, 0)))

    return x.map(x.shape, differs, boolean)


def runs(x: Tensor, is_start: Tensor, count: Size) -> tuple[Tensor, Tensor, Tensor]:
    """The value of each run of equal elements in a row, each element's run, and their lengths."""
    starts = places(is_start, count)
    ends = narrow(cat([starts, full(x.graph, [1], x.shape[0], int64)], 0), 0, 1, count)
    return index_select(x, 0, starts), cumsum(is_start, 0) - 1, ends - starts


def grouped_matmul(
    x: Tensor, matrices: Tensor, ends: Tensor, new_size: Callable[[Size], Measured]
) -> Tensor:
    """The rows before `ends[0]` times the first matrix, and so on. Rows after all give zeros.

    `new_size` gives a symbol of at most that size. A group without rows costs nothing.
    """
    graph, rows, (groups, _, columns) = x.graph, x.shape[0], matrices.shape
    if not isinstance(groups, int) or ends.shape != (groups,):
        raise GraphError(f"{ends} does not end a group for each of a fixed number of {matrices}")
    edges = [index(0), *(cast(ends.at(group), int64) for group in range(groups)), index(rows)]
    # With a start and a count of its own, each group has the same kernel.
    parts = [(new_size(rows), new_size(rows)) for _ in range(groups + 1)]
    counts: dict[Measured, Expr] = {}
    for (start, count), (first, last) in zip(parts, pairwise(edges), strict=True):
        counts |= {start: first, count: last - first}
    measure(graph, counts)

    whole = graph.declare(x.dtype, (rows, columns))
    for group, (start, count) in enumerate(parts):
        if group < groups:
            part = narrow(x, 0, start, count) @ select(matrices, 0, group)
        else:
            part = full(graph, (count, columns), 0, x.dtype)
        row, column = positions(part.field.axes)
        graph.add(Map(part.field.axes, whole.at(start + row, column), part.at(row, column)))
    return Tensor(graph, whole.field)
