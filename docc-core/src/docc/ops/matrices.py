"""Factors of small matrices, and what follows from them. Leading dimensions are a batch.

Each column takes a few maps over the whole batch, in float64. Pivots, signs and the codes of
failure are LAPACK's.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from docc.errors import UnsupportedError
from docc.ops import arithmetic, assembly, creation, elementary, indexing, reductions, views
from docc.ops.loops import most, repeat
from docc.ops.pointwise import converted, where
from docc.ops.promotion import broadcast_shapes
from docc.ops.tensor import Tensor
from docc.sdfg.dtypes import float32, float64, int64
from docc.sdfg.scalar import Expr, select
from docc.sdfg.symbolic import Size

LARGEST = 16
"""The code grows with the side of a matrix, and beyond this LAPACK's blocks are much faster."""
_TERMS = 18
"""The factorial of this is beyond the digits of a float64."""


def _small(a: Tensor) -> tuple[Tensor, int, int]:
    rows, columns = a.shape[-2:]
    if not isinstance(rows, int) or not isinstance(columns, int) or max(rows, columns) > LARGEST:
        raise UnsupportedError(f"the sides of a matrix must be static and at most {LARGEST}")
    if a.dtype not in (float32, float64):
        raise UnsupportedError(f"docc factors no matrices of {a.dtype}")
    return converted(a, float64), rows, columns


def transposed(a: Tensor) -> Tensor:
    return views.transpose(a, -2, -1)


def _diagonal(a: Tensor) -> Tensor:
    return views.diagonal(a, 0, -2, -1)


def identity(like: Tensor, columns: Size | None = None) -> Tensor:
    """With as many rows as `like`, and its batch."""
    *batch, rows = like.shape[:-1]
    eye = creation.eye(like.graph, rows, rows if columns is None else columns, float64)
    return views.expand(eye, (*batch, *eye.shape))


def _together(a: Tensor, b: Tensor) -> Tensor:
    """`b`, with the batch that both broadcast to."""
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return views.expand(converted(b, float64), (*batch, *b.shape[-2:]))


def _place(a: Tensor, dim: int) -> Tensor:
    """The number of each row for `dim` -2, or of each column for -1."""
    return views.reshape(creation.arange(a.graph, a.shape[dim]), (a.shape[dim], 1)[:-dim])


def _row(a: Tensor, k: int) -> Tensor:
    return views.narrow(a, -2, k, 1)


def _column(a: Tensor, k: int) -> Tensor:
    return views.narrow(a, -1, k, 1)


def _listed(items: list[Tensor], a: Tensor) -> Tensor:
    """From one [*batch, 1, 1] for each column."""
    nothing = a.view((*a.shape[:-2], 1, 0), a.at)
    return views.squeeze(assembly.cat(items, -1) if items else nothing, -2)


def _first(failed: Tensor) -> Tensor:
    """Counted from 1, or 0 if none has."""

    def position(row: reductions.Fiber) -> Expr:
        return select(row.fold("max"), row.first(row.value) + 1, 0)

    return reductions.reduction(failed, -1, False, position, int64)


# Triangular systems


def solve_triangular(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    """The x of `a @ x = b`. It reads one triangle, and with `unit` takes the diagonal as ones."""
    (a, n, _), x = _small(a), _together(a, b)
    i = _place(x, -2)
    for k in reversed(range(n)) if upper else range(n):
        known = _row(x, k) if unit else _row(x, k) / _column(_row(a, k), k)
        rest = where(i < k if upper else i > k, x - _column(a, k) * known, x)
        x = where(arithmetic.eq(i, k), known, rest)
    return x


def cholesky(a: Tensor) -> tuple[Tensor, Tensor]:
    """The lower factor, from the lower triangle, and the first minor that is not positive."""
    a, n, _ = _small(a)
    j = _place(a, -1)
    for k in range(n):
        column = _column(a, k) / elementary.sqrt(_column(_row(a, k), k))
        a = where(j > k, a - column * transposed(column), where(arithmetic.eq(j, k), column, a))
    return assembly.tril(a, 0), _first(~(_diagonal(a) > 0))


def cholesky_solve(lower: Tensor, b: Tensor) -> Tensor:
    return solve_triangular(transposed(lower), solve_triangular(lower, b, False), True)


# Gaussian elimination


def _swapped(a: Tensor, swaps: Iterable[tuple[int, Tensor]]) -> Tensor:
    """After each row `k` has changed places with a row `other`, which is [*batch, 1, 1]."""
    source = _place(a, -2)
    for k, other in reversed(list(swaps)):
        rest = where(arithmetic.eq(source, other), k, source)
        source = where(arithmetic.eq(source, k), other, rest)
    return indexing.gather(a, -2, views.expand(source, a.shape))


def _swaps(pivots: Tensor) -> list[tuple[int, Tensor]]:
    row, _, count = _small(converted(views.unsqueeze(pivots, -2), float64))
    return [(k, converted(_column(row, k), int64) - 1) for k in range(count)]


def lu_factor(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Both triangles in one matrix, the pivots counted from 1, and the first that is zero."""
    a, m, n = _small(a)
    i, j, pivots = _place(a, -2), _place(a, -1), []
    for k in range(min(m, n)):
        largest = reductions.argmax(abs(views.narrow(_column(a, k), -2, k, m - k)), -2, True) + k
        pivots.append(largest + 1)
        a = _swapped(a, [(k, largest)])
        pivot = _column(_row(a, k), k)
        factors = _column(a, k) / where(arithmetic.eq(pivot, 0), 1.0, pivot)
        a = where((i > k) & (j >= k), where(j > k, a - factors * _row(a, k), factors), a)
    return a, _listed(pivots, a), _first(arithmetic.eq(_diagonal(a), 0))


def lu_unpack(lu: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The P, L and U of `a = P @ L @ U`."""
    lu, m, n = _small(lu)
    lower = assembly.tril(views.narrow(lu, -1, 0, min(m, n)), -1) + identity(lu, min(m, n))
    upper = assembly.triu(views.narrow(lu, -2, 0, min(m, n)), 0)
    return _swapped(identity(lu), reversed(_swaps(pivots))), lower, upper


def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, transpose: bool = False) -> Tensor:
    """The x of `a @ x = b`, or with `transpose` of `a.T @ x = b`."""
    if transpose:
        x = solve_triangular(transposed(lu), b, upper=False)
        x = solve_triangular(transposed(lu), x, upper=True, unit=True)
        return _swapped(x, reversed(_swaps(pivots)))
    x = solve_triangular(lu, _swapped(_together(lu, b), _swaps(pivots)), upper=False, unit=True)
    return solve_triangular(lu, x, upper=True)


def determinant_factors(a: Tensor) -> Tensor:
    """Along the last dimension. Their product is the determinant."""
    lu, pivots, _ = lu_factor(a)
    return where(arithmetic.eq(pivots, _place(lu, -1) + 1), _diagonal(lu), -_diagonal(lu))


# Householder reflections


def _reflected(x: Tensor, packed: Tensor, k: int, scale: Tensor) -> Tensor:
    """By the vector that is 1 at `k`, and below that the column `k` of `packed`."""
    i = _place(packed, -2)
    v = where(i > k, _column(packed, k), converted(arithmetic.eq(i, k), float64))
    return x - scale * v * reductions.total(v * x, -2, True)


def householder(a: Tensor) -> tuple[Tensor, Tensor]:
    """The R of `a = Q @ R` with the vectors that make Q below it, and the scales of those."""
    a, m, n = _small(a)
    i, j, scales = _place(a, -2), _place(a, -1), []
    for k in range(min(m, n)):
        column, head = _column(a, k), _column(_row(a, k), k)
        tail = reductions.vector_norm(views.narrow(column, -2, k + 1, m - k - 1), 2, -2, True)
        is_done = arithmetic.eq(tail, 0)
        length = -arithmetic.copysign(elementary.hypot(head, tail), head)
        scales.append(where(is_done, 0.0, (length - head) / length))
        column = where(is_done | (i < k), column, where(i > k, column / (head - length), length))
        a = where(arithmetic.eq(j, k), column, a)
        a = where(j > k, _reflected(a, a, k, scales[-1]), a)
    return a, _listed(scales, a)


def reflect(packed: Tensor, scales: Tensor, x: Tensor, transpose: bool = False) -> Tensor:
    """`Q @ x`, or with `transpose` `Q.T @ x`, for what `householder` gives."""
    (packed, _, _), x = _small(packed), _together(packed, x)
    row, _, count = _small(views.unsqueeze(scales, -2))
    for k in range(count) if transpose else reversed(range(count)):
        x = _reflected(x, packed, k, _column(row, k))
    return x


def exponential(a: Tensor) -> Tensor:
    """Taylor's series for a matrix that was halved until its norm is below 1, squared as often."""
    a, _, _ = _small(a)
    if 0 in a.shape:
        return a
    norm = reductions.total(abs(a), (-2, -1), True)
    halvings = arithmetic.ceil(elementary.log2(where((norm > 1) & (norm < math.inf), norm, 1.0)))

    def add_term(count: Tensor, total: Tensor, x: Tensor) -> list[Tensor]:
        return [identity(x) + x @ total / converted(_TERMS - count, float64)]

    def square(count: Tensor, x: Tensor, times: Tensor) -> list[Tensor]:
        return [where(count < times, x @ x, x)]

    (series,) = repeat(_TERMS, add_term, [identity(a)], [a * elementary.exp2(-halvings)])
    return repeat(most(halvings), square, [series], [halvings])[0]
