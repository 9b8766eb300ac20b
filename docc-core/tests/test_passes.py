"""What each pass does to a short listing. The interpreter checks that the meaning stays."""

from random import Random
from textwrap import dedent

import numpy as np
import pytest

from docc.errors import GraphError
from docc.ops import (
    Tensor,
    activations,
    assembly,
    convolution,
    elementary,
    normalization,
    products,
    views,
)
from docc.passes.concatenation import fuse_concatenations
from docc.passes.epilogues import fuse_epilogues
from docc.passes.fast_math import fold_scales
from docc.passes.inline import fuse_pointwise, fuse_reductions
from docc.passes.layout import choose_layouts
from docc.passes.memory import plan_memory
from docc.passes.prepare import split_prepare
from docc.passes.simplify import remove_dead_nodes, share_equal_nodes
from docc.sdfg import Graph, Map, Role, interpret, verify
from docc.sdfg.dtypes import float32
from docc.sdfg.printer import print_node
from docc.sdfg.symbolic import evaluate, symbol
from docc.testing import random_inputs


def traced(function, *shapes, parameters=(), symbols=()):
    graph = Graph("test", symbols)
    roles = [Role.INPUT] * len(shapes) + [Role.PARAMETER] * len(parameters)
    declared = zip([*shapes, *parameters], roles, strict=True)
    inputs = [Tensor(graph, graph.declare(float32, shape, role).field) for shape, role in declared]
    graph.store(function(*inputs).field, Role.OUTPUT)
    return graph.finish()


def after(passes, sdfg):
    inputs = random_inputs(sdfg)
    expected = interpret(sdfg, inputs)
    for step in passes:
        sdfg = step(sdfg)
        verify(sdfg)
        np.testing.assert_allclose(interpret(sdfg, inputs), expected, rtol=1e-4, atol=1e-5)
    return sdfg


def assert_listing(sdfg, expected):
    assert "\n".join(map(print_node, sdfg.body)) == dedent(expected).strip()


def test_equal_nodes_are_shared_and_dead_ones_dropped():
    def function(x):
        elementary.sin(x)
        return elementary.exp(x) + elementary.exp(x)

    assert_listing(
        after([remove_dead_nodes, share_equal_nodes], traced(function, [4])),
        """
        map [i0 < 4]
          t2[i0] = exp(x0[i0])
        map [i0 < 4]
          t4[i0] = (t2[i0] + t2[i0])
        map [i0 < 4]
          o5[i0] = t4[i0]
        """,
    )


def test_pointwise_maps_fuse_through_views():
    sdfg = traced(lambda x, b: activations.relu(views.transpose(x + b)), [2, 3], [3])
    assert_listing(
        after([fuse_pointwise], sdfg),
        """
        map [i0 < 3, i1 < 2]
          o4[i0, i1] = max((x0[i1, i0] + x1[i0]), 0.0)
        """,
    )


def test_a_costly_map_is_not_repeated_for_a_broadcast():
    sdfg = traced(lambda x, b: x + elementary.exp(b), [50, 30], [30])
    assert len(after([fuse_pointwise, fuse_reductions], sdfg).body) == 2


def test_an_epilogue_follows_a_reshape():
    sdfg = traced(lambda x, w: activations.relu(x @ w), [2, 8, 3], [3, 5])
    assert_listing(
        after([fuse_pointwise, fuse_epilogues], sdfg),
        """
        map [i0 < 16, i1 < 5]
          result = Matmul()
            [i0 < 16, i1 < 3] x0[(i0 // 8), (i0 % 8), i1]
            [i0 < 3, i1 < 5] x1[i0, i1]
          o4[(i0 // 8), (i0 % 8), i1] = max(result, 0.0)
        """,
    )


def test_a_map_is_applied_to_each_part_of_a_concatenation():
    sdfg = traced(lambda a, b, s: assembly.cat([a, b]) * s, [4], [2], [6])
    assert_listing(
        after([fuse_pointwise, fuse_concatenations], sdfg),
        """
        map [i0 < 4]
          o5[i0] = (x0[i0] * x2[i0])
        map [i0 < 2]
          o5[i0 + 4] = (x1[i0] * x2[i0 + 4])
        """,
    )


def test_a_scale_folds_into_constant_weights_only():
    def function(x, w, s):
        return products.matmul(x, w) * s

    passes = [fuse_pointwise, fuse_epilogues, fold_scales]
    assert_listing(
        after(passes, traced(function, [2, 3], parameters=[[3, 5], [5]])),
        """
        map [i0 < 2, i1 < 5]
          result = Matmul()
            [i0 < 2, i1 < 3] x0[i0, i1]
            [i0 < 3, i1 < 5] (p1[i0, i1] * p2[i1])
          o5[i0, i1] = result
        """,
    )
    (node,) = after(passes, traced(function, [2, 3], [3, 5], [5])).body
    assert node.value is not node.result


def test_channels_stay_innermost_after_a_convolution():
    def function(x, w):
        return normalization.softmax(activations.relu(convolution.conv(x, w)), 2)

    sdfg = after([choose_layouts], traced(function, [1, 2, 5, 5], [8, 2, 2, 2]))
    assert {c.strides[1:] for c in sdfg.having(Role.TRANSIENT)} == {(1, 32, 8)}


def test_the_last_digit_of_an_axis_lies_innermost():
    def function(x, w):
        return views.permute(views.reshape(x @ w, (3, 2, 4)), (2, 0, 1)) + 1

    passes = [fuse_pointwise, fuse_epilogues, choose_layouts]
    sdfg = after(
        passes, traced(lambda x, w: function(x, w) @ views.narrow(w, 0, 0, 2), [3, 5], [5, 8])
    )
    assert [c.strides for c in sdfg.having(Role.TRANSIENT) if c.shape == (4, 3, 2)] == [(1, 8, 4)]


def test_work_on_parameters_moves_into_prepare():
    sdfg = traced(lambda x, p: x + elementary.sqrt(p * p), [4], parameters=[[4]])
    run = split_prepare(after([fuse_pointwise, choose_layouts], sdfg))
    (packer,) = run.packers
    assert ("sqrt" in repr(run.body), "sqrt" in repr(packer)) == (False, True)


@pytest.mark.parametrize("seed", range(10))
def test_transients_that_live_together_never_share_bytes(seed):
    random, n = Random(seed), symbol("n")

    def function(x):
        made = [x]
        for _ in range(30):
            a, b = random.choice(made[-4:]), random.choice(made[-4:])
            length = random.choice([3, 100, 1000, n, n * 7, n * n])
            made.append(x.map([length], lambda _, a=a, b=b: a.at(0) + b.at(0)))
        return made[-1]

    sdfg = choose_layouts(traced(function, [1], symbols=[n]))
    plan = plan_memory(sdfg).memory
    offsets = plan.offsets
    for sizes in ({n: 1}, {n: 37}):
        for position in range(len(sdfg.body)):
            written = {name for node in sdfg.body[: position + 1] for name in node.writes}
            needed = {name for node in sdfg.body[position:] for name in node.reads + node.writes}
            end = 0
            live = written & needed & offsets.keys()
            for name in sorted(live, key=lambda name: evaluate(offsets[name], sizes)):
                start = evaluate(offsets[name], sizes)
                assert start >= end and start % 64 == 0
                end = start + evaluate(sdfg.containers[name].bytes, sizes)
            assert end <= evaluate(plan.tops[position], sizes)


def test_a_chain_needs_two_buffers():
    def function(x):
        for _ in range(10):
            x = x + 1
        return x

    assert max(plan_memory(choose_layouts(traced(function, [1024]))).memory.tops) == 2 * 4096


def test_transients_that_share_bytes_have_the_same_middle():
    def function(x):
        for length in (4096, 2048, 1024, 512):
            x = x.map([length], lambda _, x=x: x.at(0))
        return x

    sdfg = choose_layouts(traced(function, [1]))
    offsets = plan_memory(sdfg).memory.offsets.items()
    middles = {start + sdfg.containers[name].bytes // 2 for name, start in offsets}
    assert {4 * 2048, 4 * (4096 + 1024)} == middles


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda a, b: (b, a), "read before it is written"),
        (lambda a, b: (a, b, a), "written after it is read"),
        (lambda a, b: (a, a, b), "8 writes to the 4 elements"),
        (lambda a, b: (Map((), a.target, a.value), b), "is not bound"),
        (lambda a, b: (a, b.over(b.axes, [b.axes[0] + 4])), "lies outside"),
    ],
)
def test_the_verifier_names_the_broken_rule(change, problem):
    sdfg = traced(lambda x: x + 1, [4])
    with pytest.raises(GraphError, match=problem):
        verify(sdfg.with_body(change(*sdfg.body)))
