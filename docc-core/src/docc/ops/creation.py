"""Tensors that are a formula of their indices, and take no memory."""

from __future__ import annotations

from collections.abc import Sequence

from docc.ops.tensor import Scalar, Tensor, formula
from docc.sdfg import Graph
from docc.sdfg.dtypes import DType, float32, float64, int64
from docc.sdfg.scalar import Expr, as_expr, cast, equal, index, select, widen
from docc.sdfg.symbolic import Size, Sym


def scalar(value: Scalar, dtype: DType) -> Expr:
    return cast(as_expr(value, dtype), dtype)


def full(graph: Graph, shape: Sequence[Size], value: Scalar, dtype: DType = float32) -> Tensor:
    return formula(graph, shape, lambda *_: scalar(value, dtype), dtype)


def arange(
    graph: Graph, count: Size, start: Scalar = 0, step: Scalar = 1, dtype: DType = int64
) -> Tensor:
    """`count` values, `step` apart."""

    def element(i: Size) -> Expr:
        # Kept as a size, an integer range can become plain index arithmetic.
        if isinstance(start, int | Sym) and isinstance(step, int | Sym):
            return cast(index(i * step + start), dtype)
        exact = float64 if dtype.is_float else int64
        return cast(scalar(start, exact) + scalar(step, exact) * scalar(i, exact), dtype)

    return formula(graph, [count], element, dtype)


def linspace(graph: Graph, start: Scalar, end: Scalar, count: Size, dtype: DType) -> Tensor:
    """Each half counts from its own end, so that both ends are exact.

    As in PyTorch, half precision is rounded at every turn.
    """
    held = dtype if dtype.is_float else float64

    def rounded(value: Scalar) -> Expr:
        return widen(scalar(value, held))

    first, last = (rounded(scalar(value, dtype)) for value in (start, end))

    def element(i: Size) -> Expr:
        step = rounded(rounded(last - first) / rounded(count - 1))
        up, down = (rounded(step * rounded(steps)) for steps in (i, count - 1 - i))
        value = select(index(i) < count // 2, first + up, last - down)
        return select(equal(count, 1), first, value)

    return formula(graph, [count], element, dtype)


def eye(graph: Graph, rows: Size, columns: Size, dtype: DType = float32) -> Tensor:
    return formula(graph, (rows, columns), lambda i, j: cast(equal(i, j), dtype), dtype)
