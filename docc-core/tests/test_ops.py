"""`docc.ops` against NumPy, on the interpreter."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from docc.errors import DivisionByZeroError, GraphError, OutOfRangeError
from docc.ops import (
    Tensor,
    arithmetic,
    assembly,
    bags,
    convolution,
    distances,
    elementary,
    indexing,
    normalization,
    pooling,
    products,
    reductions,
    resampling,
    scattering,
    sequences,
    views,
)
from docc.ops.promotion import result_type
from docc.sdfg import Graph, Role, interpret, verify
from docc.sdfg.dtypes import DTYPES
from docc.sdfg.symbolic import symbol


def declare(graph, dtype, shape):
    return Tensor(graph, graph.declare(DTYPES[dtype], shape, Role.INPUT).field)


def run(function, *arrays):
    graph = Graph("test")
    result = function(*(declare(graph, x.dtype.name, x.shape) for x in arrays))
    graph.store(result.field, Role.OUTPUT)
    sdfg = graph.finish()
    verify(sdfg)
    return interpret(sdfg, arrays)[0]


def agree(ours, theirs, *arrays):
    with np.errstate(all="ignore"):
        expected = np.asarray(theirs(*arrays))
    np.testing.assert_allclose(run(ours, *arrays), expected, rtol=1e-12, atol=1e-12, strict=True)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


SPECIAL = np.array([math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1, 0.1, 2.5, -7])
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]


@pytest.mark.parametrize("function", [*ARITHMETIC, operator.truediv, operator.lt, operator.ge])
def test_floats_keep_nan_and_infinity(function):
    agree(function, function, SPECIAL[:, None], SPECIAL)


@pytest.mark.parametrize("function", [*ARITHMETIC, operator.xor])
def test_integers_wrap_around_and_round_down(function):
    values = np.array([-128, -127, -7, -1, 1, 2, 7, 127], np.int8)
    agree(function, function, values[:, None], values)


@pytest.mark.parametrize("name", ["maximum", "minimum", "fmax", "fmin", "fmod", "copysign"])
def test_pairs(name):
    agree(getattr(arithmetic, name), getattr(np, name), SPECIAL[:, None], SPECIAL)


def test_logaddexp_of_infinities():
    agree(elementary.logaddexp, np.logaddexp, SPECIAL[:, None], SPECIAL)


@pytest.mark.parametrize(
    ("operands", "expected"),
    [
        ([("int8", [2]), ("uint8", [2])], "int16"),
        ([("int64", [2]), ("float16", [2])], "float16"),
        ([("float16", [2]), ("bfloat16", [2])], "float32"),
        ([("float16", [2]), ("float64", [])], "float16"),
        ([("int32", [2]), ("float64", [])], "float64"),
        ([("uint8", [2]), 1000], "uint8"),
        ([("bool", [2]), 1], "int64"),
        ([("int64", []), 0.5], "float32"),
    ],
)
def test_promotion(operands, expected):
    graph = Graph("test")
    values = [declare(graph, *x) if isinstance(x, tuple) else x for x in operands]
    assert result_type(*values) is DTYPES[expected]


def random_view(choose, shape):
    """One view, as a function for docc and one for NumPy."""
    rank, dim = len(shape), choose.randrange(len(shape))
    order, count = choose.sample(range(rank), rank), math.prod(shape)
    start, end, step = choose.randint(-2, 1), choose.choice([None, 9, -1]), choose.randint(1, 2)
    factor = choose.choice([n for n in (1, 2, 3, 4, 6) if count % n == 0])
    part = (slice(None),) * dim + (slice(start, end, step),)
    return choose.choice(
        [
            (lambda x: views.permute(x, order), lambda x: x.transpose(order)),
            (lambda x: views.reshape(x, (factor, -1)), lambda x: x.reshape(factor, -1)),
            (lambda x: views.reshape(x, (-1, 1, factor)), lambda x: x.reshape(-1, 1, factor)),
            (lambda x: views.slice_along(x, dim, start, end, step), lambda x: x[part]),
            (lambda x: views.flip(x, [dim]), lambda x: np.flip(x, dim)),
            (lambda x: views.roll(x, start, dim), lambda x: np.roll(x, start, dim)),
            (lambda x: views.repeat(x, [1] * (rank - 1) + [2]), lambda x: np.tile(x, 2)),
            (lambda x: views.expand(x, (2, *shape)), lambda x: np.broadcast_to(x, (2, *shape))),
        ]
    )


@pytest.mark.parametrize("seed", range(40))
def test_chains_of_views_add_no_node(seed):
    choose, source = random.Random(seed), normal(4, 3, 6)
    expected, steps = source, []
    while len(steps) < 5 and expected.size:
        ours, theirs = random_view(choose, expected.shape)
        expected = theirs(expected)
        steps.append(ours)

    def chain(x):
        for step in steps:
            x = step(x)
        assert not x.graph.body
        return x

    agree(chain, lambda _: expected, source)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("constant", "constant"), ("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")],
)
def test_padding(ours, theirs):
    agree(
        lambda x: assembly.pad(x, [2, 1, 0, 2], ours),
        lambda x: np.pad(x, [(0, 2), (2, 1)], theirs),
        normal(3, 4),
    )


def test_concatenation():
    pieces = normal(2, 3), normal(2, 0), normal(2, 1)
    agree(lambda *xs: assembly.cat(xs, -1), lambda *xs: np.concatenate(xs, -1), *pieces)


@pytest.mark.parametrize("dims", [None, 1, (0, -1)])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (reductions.total, np.sum),
        (reductions.prod, np.prod),
        (reductions.mean, np.mean),
        (reductions.amax, np.max),
        (reductions.var, lambda x, dims: np.var(x, dims, ddof=1)),
        (reductions.logsumexp, lambda x, dims: np.log(np.exp(x).sum(dims))),
    ],
)
def test_reductions(ours, theirs, dims):
    agree(lambda x: ours(x, dims), lambda x: theirs(x, dims), normal(2, 3, 4))


def test_order_puts_nan_last_and_keeps_ties_in_place():
    x = np.array([[2, 1, 2, 1, -np.inf], [1, np.nan, 3, np.nan, 0]])
    agree(sequences.argsort, lambda x: np.argsort(x, stable=True), x)
    agree(lambda x: reductions.argmax(x, 1), lambda x: x.argmax(1), x)
    agree(lambda x: sequences.cumsum(x, 1), lambda x: x.cumsum(1), x)


@pytest.mark.parametrize("length", [0, 1, 2, 7, 8, 9])
def test_searching(length):
    for side in ("left", "right"):
        agree(
            lambda edges, x, side=side: sequences.searchsorted(edges, x, side == "right"),
            lambda edges, x, side=side: np.searchsorted(edges, x, side),
            np.arange(length) // 2,
            np.arange(-1, 6),
        )


def test_indices_that_are_apart_move_to_the_front():
    x, rows, columns = normal(3, 4, 5), np.array([[0], [-1]]), np.array([4, -5, 2])
    agree(
        lambda x, i, j: indexing.index_by(x, [i, None, j]),
        lambda x, i, j: x[i, :, j],
        *(x, rows, columns),
    )


def test_updates_that_meet_add_up():
    def add_at(x, places, values):
        np.add.at(x := x.copy(), places, values)
        return x

    agree(
        lambda x, places, values: scattering.index_put(x, [places], values, accumulate=True),
        add_at,
        *(normal(3, 2), np.array([2, 0, -1, 2]), normal(4, 2)),
    )


def test_embedding_bags():
    agree(
        bags.embedding_bag,
        lambda table, *_: [table[[3, 1]].mean(0), np.zeros(2), table[[0, 0, 2]].mean(0)],
        *(normal(4, 2), np.array([3, 1, 0, 0, 2]), np.array([0, 2, 2])),
    )


@pytest.mark.parametrize("rows", [1, 2, 9])
def test_distances(rows):
    def between(a, b):
        return np.abs(a[:, None] - b).sum(-1)

    x, upper = normal(rows, 3), np.triu_indices(rows, 1)
    agree(lambda a, b: distances.cdist(a, b, 1), between, x, normal(4, 3))
    agree(lambda x: distances.pdist(x, 1), lambda x: between(x, x)[upper], x)


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3,)), ((2, 4, 3), (3,)), ((2, 1, 4, 3), (5, 3, 2)), ((2, 0), (0, 3))]
)
def test_matmul(a, b):
    agree(operator.matmul, operator.matmul, normal(*a), normal(*b))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_causal_attention_with_grouped_queries():
    def attention(q, k, v):
        scores = q @ k.repeat(2, 0).swapaxes(1, 2) / math.sqrt(8)
        return softmax(np.where(np.tri(3, 5, dtype=bool), scores, -np.inf)) @ v.repeat(2, 0)

    operands = normal(4, 3, 8), normal(2, 5, 8), normal(2, 5, 6)
    agree(lambda *qkv: products.attention(*qkv, causal=True), attention, *operands)


def test_norms():
    def standardized(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    x = normal(2, 6, 5)
    agree(normalization.softmax, softmax, x)
    agree(normalization.layer_norm, lambda x, w: standardized(x) * w, x, normal(5))
    agree(
        lambda x: normalization.group_norm(x, 3),
        lambda x: standardized(x.reshape(2, 3, -1)).reshape(x.shape),
        x,
    )


@pytest.mark.parametrize(
    ("stride", "padding", "dilation"), list(itertools.product([1, 3], [0, 2], [1, 2]))
)
def test_convolution_and_its_transpose(stride, padding, dilation):
    x, weight, steps = normal(2, 4, 11), normal(6, 2, 3), (None, stride, padding, dilation, 2)
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding)])
    windows = sliding_window_view(padded, 2 * dilation + 1, -1)[:, :, ::stride, ::dilation]
    y = np.einsum("ngcik,gock->ngoi", windows.reshape(2, 2, 2, -1, 3), weight.reshape(2, 3, 2, 3))
    y = y.reshape(2, 6, -1)
    agree(lambda x, w: convolution.conv(x, w, *steps), lambda *_: y, x, weight)

    # What defines a transpose: <conv(x), z> = <x, conv_transpose(z)>.
    z, left_over = normal(*y.shape), (10 + 2 * padding - 2 * dilation) % stride
    back = run(lambda z, w: convolution.conv_transpose(z, w, *steps, left_over), z, weight)
    assert np.vdot(x, back) == pytest.approx(np.vdot(y, z), rel=1e-10)


def test_windows_at_the_edge():
    x = -np.arange(1.0, 7.0)

    def pooled(pool, *more):
        return run(lambda x: pool(x, pooling.sliding(x, [3], 2, 1, ceil=True), *more), x).tolist()

    assert pooled(pooling.max_pool) == [-1, -2, -4, -6]
    assert pooled(pooling.avg_pool, True) == [-1, -3, -5, -3]
    assert pooled(pooling.avg_pool, False) == [-1.5, -3, -5, -6]


def test_linear_resizing():
    centres = (np.arange(7) + 0.5) * 3 / 7 - 0.5
    agree(lambda x: resampling.resize(x, [7]), lambda x: np.interp(centres, range(3), x), normal(3))


@pytest.mark.parametrize("length", [1, 2, 5])
def test_one_graph_serves_every_size(length):
    n = symbol("n", low=1)
    graph = Graph("test", [n])
    x = declare(graph, "float64", [n, 4])
    joined = assembly.cat([x, views.slice_along(x, 0, -3, None, 2)])
    graph.store(reductions.mean(views.reshape(joined, [2, -1]), 1).field, Role.OUTPUT)
    values = normal(length, 4)
    (result,) = interpret(graph.finish(), [values], {n: length})
    np.testing.assert_allclose(result, np.vstack([values, values[-3::2]]).reshape(2, -1).mean(1))


def test_a_long_float64_sum_is_within_one_rounding():
    columns = np.full((2000, 2), 0.1)
    got = run(lambda x: reductions.total(x, 0), columns)
    np.testing.assert_array_max_ulp(got, np.full(2, math.fsum(columns[:, 0])), 1)


def test_faults():
    with pytest.raises(OutOfRangeError):
        run(indexing.embedding, normal(3, 2), np.array([0, 3]))
    with pytest.raises(DivisionByZeroError):
        run(operator.mod, np.array([1, 2]), np.array([1, 0]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + views.transpose(x), "cannot broadcast"),
        (lambda x: x @ x, "inner dimensions differ"),
        (lambda x: views.reshape(x, [4, -1]), "cannot reshape"),
        (lambda x: views.select(x, 0, 2), "out of range"),
        (lambda x: reductions.total(x, 2), "no dimension 2"),
        (lambda x: indexing.embedding(x, x), "must be integers"),
        (lambda x: assembly.pad(x, [3, 0], "reflect"), "too wide"),
        (lambda x: x + declare(Graph("other"), "float64", [3]), "different graphs"),
    ],
)
def test_operands_that_do_not_fit_are_named(function, message):
    with pytest.raises(GraphError, match=message):
        run(function, normal(2, 3))
