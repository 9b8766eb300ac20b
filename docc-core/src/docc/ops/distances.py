"""Distances between the rows of matrices, summed from differences so that nothing cancels."""

from __future__ import annotations

from docc.errors import GraphError
from docc.ops.promotion import broadcast_shapes
from docc.ops.reductions import Fiber
from docc.ops.tensor import Tensor, differ
from docc.ops.views import expand
from docc.sdfg.dtypes import float64, int64
from docc.sdfg.scalar import Expr, cast, fresh_axes, index, lookup, op
from docc.sdfg.symbolic import Size


def cdist(a: Tensor, b: Tensor, order: float = 2) -> Tensor:
    """From each row of [..., m, features] to each row of [..., n, features]."""
    if min(a.rank, b.rank) < 2 or differ(a.shape[-1], b.shape[-1]) or a.dtype is not b.dtype:
        raise GraphError(f"the rows of {a} and {b} differ in length or type")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (expand(x, (*batch, *x.shape[-2:])) for x in (a, b))

    def element(*at: Size) -> Expr:
        (k,) = fresh_axes(a.shape[-1:])
        return Fiber((k,), a.wide(*at[:-1], k) - b.wide(*at[:-2], at[-1], k)).norm(order)

    return a.map((*batch, a.shape[-2], b.shape[-2]), element)


def pdist(x: Tensor, order: float = 2) -> Tensor:
    """The part of `cdist(x, x)` above the diagonal, row after row."""
    if x.rank != 2:
        raise GraphError(f"pdist needs a matrix, but got {x}")
    rows = x.shape[0]
    pairs = rows * (rows - 1) // 2

    def element(pair: Size) -> Expr:
        # Counted from the last pair, the rows have 1, 2, 3, ... pairs each.
        back = index(pairs - 1 - pair)
        row = cast((op("sqrt", cast(back * 8 + 1, float64)) - 1) / 2, int64)
        column = back - op("shr", row * (row + 1), 1)
        i, j = lookup(index(rows - 2) - row, rows), lookup(index(rows - 1) - column, rows)
        (k,) = fresh_axes(x.shape[-1:])
        return Fiber((k,), x.wide(i, k) - x.wide(j, k)).norm(order)

    return x.map([pairs], element)
