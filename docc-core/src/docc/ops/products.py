"""Matrix products and attention, which stay whole as library nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from docc.errors import GraphError, UnsupportedError
from docc.ops.creation import full, scalar
from docc.ops.promotion import broadcast_shapes
from docc.ops.reductions import Fiber
from docc.ops.tensor import Scalar, Tensor, differ, replaced
from docc.ops.views import expand, reshape, squeeze, transpose, unsqueeze
from docc.sdfg import Operation
from docc.sdfg.dtypes import DType, boolean
from docc.sdfg.operations import Attention, CappedAttention, Matmul
from docc.sdfg.scalar import Expr, cast, const, fresh_axes, reduce, select
from docc.sdfg.symbolic import Size, volume


def call(
    operation: Operation, operands: Sequence[Tensor], shape: Sequence[Size], dtype: DType
) -> Tensor:
    """Add a library node. No target has to provide for empty operands: those give zeros."""
    graph = operands[0].graph
    if any(x.graph is not graph for x in operands):
        raise GraphError("the operands belong to different graphs")
    if 0 in shape or any(0 in x.shape for x in operands):
        return full(graph, shape, 0, dtype)
    return Tensor(graph, graph.call(operation, [x.field for x in operands], tuple(shape), dtype))


def matmul(a: Tensor, b: Tensor, dtype: DType | None = None) -> Tensor:
    """NumPy's `matmul`. `dtype` can keep the float32 result of half precision operands."""
    if a.dtype is not b.dtype or not a.rank or not b.rank:
        raise GraphError(f"cannot multiply {a} by {b}: both need dimensions, and the same type")
    if differ(a.shape[-1], b.shape[-min(b.rank, 2)]):
        raise GraphError(f"cannot multiply {a} by {b}: the inner dimensions differ")
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, 1), dtype), -1)
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b, dtype), -2)
    if a.rank > 2 and b.rank == 2:
        rows = reshape(a, (volume(a.shape[:-1]), a.shape[-1]))
        return reshape(matmul(rows, b, dtype), (*a.shape[:-1], b.shape[1]))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    operands = [expand(x, (*batch, *x.shape[-2:])) for x in (a, b)]
    return call(Matmul(), operands, (*batch, a.shape[-2], b.shape[-1]), dtype or a.dtype)


def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """`beta * bias + alpha * (a @ b)`, rounded once. A factor of zero hides NaN, as in BLAS."""
    wide = a.dtype.arithmetic
    product = matmul(a, b, wide)
    addend = expand(bias, product.shape)

    def element(*at: Size) -> Expr:
        terms = [
            cast(x.at(*at), wide) * scalar(factor, wide)
            for x, factor in ((product, alpha), (addend, beta))
            if factor != 0
        ]
        return sum(terms[1:], terms[0]) if terms else const(0, wide)

    return a.map(product.shape, element)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight` is [outputs, inputs]."""
    return matmul(x, transpose(weight)) if bias is None else addmm(bias, x, transpose(weight))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    cap: float | None = None,
) -> Tensor:
    """Scaled dot-product attention over [..., heads, tokens, features].

    `k` and `v` may have fewer heads, each serving a run of the queries' heads. A bool mask says
    which keys a query sees; a float mask is added to the scores. With `cap`, a score `s` first
    becomes `tanh(s / cap) * cap`.
    """
    plain, operands = _attention(q, k, v, mask, causal, scale)
    operation = plain if cap is None else CappedAttention(plain.scale, causal, cap=cap)
    return call(operation, operands, (*operands[0].shape[:-1], v.shape[-1]), q.dtype)


def attention_logsumexp(
    q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    """The logarithm of each query's softmax denominator, or zero if it sees no key."""
    operation, (q, k, _, *biases) = _attention(q, k, k, mask, causal, scale)

    def element(*at: Size) -> Expr:
        key, feature = fresh_axes(k.shape[-2:])
        product = reduce("add", [feature], q.wide(*at, feature) * k.wide(*at[:-1], key, feature))
        score = operation.score(product, biases[0].field if biases else None, (*at, key))
        value = Fiber((key,), score).logsumexp()
        return select(value <= -math.inf, 0, value)

    return q.map(q.shape[:-1], element, q.dtype.arithmetic)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> tuple[Attention, list[Tensor]]:
    if (
        min(q.rank, k.rank, v.rank) < 2
        or not (q.dtype is k.dtype is v.dtype and q.dtype.is_float)
        or differ(q.shape[-1], k.shape[-1])
        or differ(k.shape[-2], v.shape[-2])
    ):
        raise GraphError(f"queries {q}, keys {k} and values {v} do not fit each other")
    if scale is None:
        if not isinstance(q.shape[-1], int):
            raise UnsupportedError("attention needs a scale, or a fixed number of features")
        scale = 1 / math.sqrt(max(q.shape[-1], 1))
    k, v = (_with_heads_of(q, x) for x in (k, v))
    batch = broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
    operands = [expand(x, (*batch, *x.shape[-2:])) for x in (q, k, v)]
    if mask is not None:
        operands.append(expand(_as_bias(mask, q.dtype), (*batch, q.shape[-2], k.shape[-2])))
    return Attention(scale, causal), operands


def _with_heads_of(q: Tensor, x: Tensor) -> Tensor:
    if min(q.rank, x.rank) < 3 or q.shape[-3] in (1, x.shape[-3]) or x.shape[-3] in (0, 1):
        return x
    if differ(q.shape[-3] % x.shape[-3], 0):
        raise GraphError(f"the heads of {x} do not divide those of the queries {q}")
    dim, run = x.rank - 3, q.shape[-3] // x.shape[-3]
    return x.view(
        replaced(x.shape, dim, q.shape[-3]), lambda *at: x.at(*replaced(at, dim, at[dim] // run))
    )


def _as_bias(mask: Tensor, dtype: DType) -> Tensor:
    if mask.dtype is not boolean:
        return mask
    return mask.view(
        mask.shape, lambda *at: select(mask.at(*at), const(0, dtype), -math.inf), dtype
    )
