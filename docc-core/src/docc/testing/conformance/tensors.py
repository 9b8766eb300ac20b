"""Operators, types, layouts and dynamic sizes. Extents are odd, to leave every tile a remainder."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from docc.ops import (
    Tensor,
    activations,
    arithmetic,
    assembly,
    convolution,
    indexing,
    normalization,
    pointwise,
    pooling,
    products,
    reductions,
    scattering,
    sequences,
    views,
)
from docc.sdfg import SDFG, Branch, Container, Graph, Loop, Role
from docc.sdfg.dtypes import DType, bfloat16, boolean, float16, float32, float64, int8, int32, int64
from docc.sdfg.scalar import Memlet
from docc.sdfg.strides import dense_strides
from docc.sdfg.symbolic import Size
from docc.testing.conformance.programs import Draft, M, N, Programs, Writer


def _linear(draft: Draft, rows: Size, dtype: DType = float32) -> Tensor:
    x = draft.input(rows, 45, dtype=dtype)
    weight, bias = draft.parameter(37, 45, dtype=dtype), draft.parameter(37, dtype=dtype)
    return activations.relu(products.linear(x, weight, bias))


def _residual_block(draft: Draft) -> Tensor:
    x = draft.input(1, 16, 9, 11)
    y = convolution.conv(x, draft.parameter(16, 16, 3, 3), padding=1)
    mean, spread, scale, shift = (draft.parameter(16) for _ in range(4))
    return activations.relu(normalization.batch_norm(y, mean, abs(spread) + 1, scale, shift) + x)


def _attention(draft: Draft, queries: Size, keys: Size, causal: bool = False) -> Tensor:
    q, k, v = (draft.input(1, 2, count, 16) for count in (queries, keys, keys))
    return products.attention(q, k, v, None if causal else draft.input(queries, keys), causal)


def _max_pool(x: Tensor) -> Tensor:
    return pooling.max_pool(x, pooling.sliding(x, [3, 3], 2, 1))


def _scatter(draft: Draft, how: str, count: Size = 40, dtype: DType = float32) -> Tensor:
    """Many updates meet in each element."""
    x, values = (draft.input(n, 3, dtype=dtype) for n in (7, count))
    return scattering.scatter(x, 0, draft.indices(count, 3, below=7), values, how)


def _branch(draft: Draft) -> list[Tensor]:
    """Once each way."""
    x, results = draft.input(5), []
    positive = reductions.amax(abs(x)) > 0
    for flag in (positive, ~positive):
        reads, result = (_held(flag).name, _held(x).name), _fresh(x)
        arms = _function(x, lambda y: y * 2), _function(x, lambda y: y - 1)
        draft.graph.add(Branch(reads, (result.name,), *arms))
        results.append(Tensor(draft.graph, result.field))
    return results


def _loop(draft: Draft) -> Tensor:
    x = abs(draft.input(5)) + 1
    state, stepped, flag = _fresh(x), _fresh(x), draft.graph.declare(boolean, (), strides=())
    condition, step = _function(x, lambda y: reductions.amax(y) < 99), _function(x, lambda y: y * 3)
    draft.graph.add(Loop((_held(x).name,), (state.name, stepped.name, flag.name), condition, step))
    return Tensor(draft.graph, state.field)


def _odd_bools(draft: Draft) -> list[Tensor]:
    """Any byte but 0 is true."""
    raw = np.tile(np.array([0, 255, 1, 2, 128, 0, 254], np.uint8), (5, 9))
    mask, flag = (draft.given(x.view(bool), boolean) for x in (raw, raw[0, 3, ...]))
    x = draft.input(*raw.shape)
    arms, chosen = (_function(x, lambda y: y * 2), _function(x, lambda y: y - 1)), _fresh(x)
    assert isinstance(flag.field.value, Memlet)  # The branch reads the input itself.
    draft.graph.add(Branch((flag.field.value.container, _held(x).name), (chosen.name,), *arms))
    return [x * mask, reductions.total(mask, 1), ~mask & (x > 0), Tensor(x.graph, chosen.field)]


def _held(x: Tensor) -> Container:
    return x.graph.store(x.field, strides=dense_strides(x.shape))


def _fresh(like: Tensor) -> Container:
    return like.graph.declare(like.dtype, like.shape, strides=dense_strides(like.shape))


def _function(like: Tensor, compute: Callable[[Tensor], Tensor]) -> SDFG:
    graph = Graph("nested")
    x = Tensor(graph, graph.declare(like.dtype, like.shape, Role.INPUT).field)
    graph.store(compute(x).field, Role.OUTPUT)
    return graph.finish()


_OPERATORS: dict[str, Writer] = {
    "broadcast": lambda d: pointwise.where(d.input(5, 1, 7) > 0, d.input(3, 1), d.input(7) * 2),
    "prepared-weights": lambda d: d.input(3, 19) * activations.sigmoid(d.parameter(19)),
    "sum-of-rows": lambda d: reductions.total(d.input(9, 131), 1),
    "sum-of-columns": lambda d: reductions.total(d.input(131, 9), 0),
    "long-mean": lambda d: reductions.mean(abs(d.input(40_003))),
    "argmax": lambda d: reductions.argmax(d.input(5, 77, dtype=int32), 1),
    "softmax": lambda d: normalization.softmax(d.input(3, 5, 67)),
    "layer-norm": lambda d: normalization.layer_norm(d.input(7, 70), d.parameter(70)),
    "linear": lambda d: _linear(d, 19),
    "batched-matmul": lambda d: d.input(2, 3, 7, 21) @ d.input(3, 21, 18),
    "matrix-times-vector": lambda d: d.input(13, 70) @ d.input(70),
    "residual-block": _residual_block,
    "grouped-convolution": lambda d: convolution.conv(
        d.input(2, 6, 9, 10), d.parameter(10, 3, 2, 3), d.parameter(10), 2, (1, 2), (2, 1), 2
    ),
    "depthwise-convolution": lambda d: convolution.conv(
        d.input(1, 19, 7, 9), d.parameter(19, 1, 3, 3), padding=1, groups=19
    ),
    "max-pool": lambda d: _max_pool(d.input(1, 5, 9, 8)),
    "causal-attention": lambda d: _attention(d, 19, 19, causal=True),
    "attention-of-one-query": lambda d: _attention(d, 1, 37),
    "embedding": lambda d: indexing.embedding(d.parameter(11, 9), d.indices(2, 5, below=11)),
    "scatter": lambda d: _scatter(d, "set"),
    "scatter-add": lambda d: _scatter(d, "add"),
    "cumsum": lambda d: sequences.cumsum(d.input(3, 70), 1),
    "stable-sort": lambda d: sequences.sort(d.input(3, 41, dtype=int32), descending=True),
    "branch": _branch,
    "loop": _loop,
}

_DTYPES: dict[str, Writer] = {
    **{f"{t}-linear": partial(_linear, rows=7, dtype=t) for t in (float16, bfloat16, float64)},
    "int32-matmul": lambda d: d.input(5, 9, dtype=int32) @ d.input(9, 7, dtype=int32),
    "float16-softmax": lambda d: normalization.softmax(d.input(3, 67, dtype=float16)),
    "bfloat16-sum": lambda d: reductions.total(d.input(3, 700, dtype=bfloat16) + 1, 1),
    "int8-sum": lambda d: reductions.total(d.input(3, 300, dtype=int8) * 9, 1),
    "bool-any": lambda d: reductions.any_true(d.input(33, 2, dtype=boolean), 1),
    "bools-of-any-byte": _odd_bools,
    "int64-scatter-max": lambda d: _scatter(d, "max", dtype=int64),
    "promotion": lambda d: arithmetic.add(d.input(9, dtype=int8), d.input(9, dtype=float16)),
}

_LAYOUTS: dict[str, Writer] = {
    "transposed-input": lambda d: d.input(37, 70, order=[1, 0]) + d.input(37, 70),
    "transposed-output": lambda d: d.output(d.input(3, 5, 19) * 2, order=[2, 0, 1]),
    "gaps": lambda d: reductions.amax(d.input(6, 19, strides=(50, 2)), 1),
    "no-dimensions": lambda d: d.input() + 1,
    "empty": lambda d: (d.input(0, 3) + 1, reductions.total(d.input(0, 3), 0)),
    "empty-matmul": lambda d: d.input(3, 0) @ d.input(0, 5),
    "reshaped-transpose": lambda d: views.reshape(views.transpose(d.input(6, 10)), (4, 15)),
    "slice-and-flip": lambda d: views.flip(views.slice_along(d.input(5, 23), 1, 2, 21, 3), [1]),
    "padding": lambda d: assembly.pad(d.input(2, 5, 7), [2, 1, 0, 3], value=4),
    "concatenation": lambda d: assembly.cat([d.input(3, 5), d.input(3, 18) * 2], 1),
    "softmax-of-columns": lambda d: normalization.softmax(d.input(2, 11, 19), 1),
    "transposed-matmul": lambda d: d.input(9, 21, order=[1, 0]) @ d.input(21, 19, order=[1, 0]),
    "channels-last": lambda d: convolution.conv(
        d.input(2, 5, 6, 7, order=[0, 2, 3, 1]), d.input(9, 5, 1, 1)
    ),
}

_DYNAMIC: dict[str, Writer] = {
    "pointwise": lambda d: d.input(N, M) * d.input(M) + N,
    "sum": lambda d: reductions.total(abs(d.input(N, M)), 0),
    "softmax": lambda d: normalization.softmax(d.input(N, M)),
    "reshape": lambda d: views.reshape(views.transpose(d.input(N, M)), (N * M,)),
    "concatenation": lambda d: assembly.cat([d.input(2, N), d.input(2, M)], 1),
    "matmul": lambda d: d.input(N, M) @ d.input(M, N + 3),
    "convolution": lambda d: convolution.conv(
        d.input(1, 3, N, M), d.parameter(5, 3, 3, 3), stride=2, padding=1
    ),
    "attention": lambda d: _attention(d, N, M),
    "gather": lambda d: indexing.index_select(d.input(M, 3), 0, d.indices(N, below=M)),
    "scatter-add": lambda d: _scatter(d, "add", M),
}

SUITES = (
    Programs("operators", _OPERATORS),
    Programs("dtypes", _DTYPES, math="strict"),
    Programs("layouts", _LAYOUTS),
    Programs("dynamic", _DYNAMIC, dynamic=True),
)
