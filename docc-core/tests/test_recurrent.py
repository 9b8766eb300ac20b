"""What a step of a recurrent layer is left to do."""

import numpy as np

from docc.ops import Tensor, recurrence
from docc.passes.hoisting import hoist_from_loops
from docc.passes.in_place import update_in_place
from docc.passes.layout import choose_layouts
from docc.passes.pipeline import run_passes
from docc.passes.prepare import split_prepare
from docc.sdfg import Graph, Loop, Role, interpret, verify
from docc.sdfg.dtypes import float32
from docc.sdfg.symbolic import symbol


def test_a_step_neither_works_on_weights_nor_copies_the_history():
    length = symbol("n")
    graph = Graph("test", [length])
    x, h, w = (
        Tensor(graph, graph.declare(float32, shape, role).field)
        for shape, role in (((length, 3), Role.INPUT), ((3,), Role.INPUT), ((3,), Role.PARAMETER))
    )
    history, _ = recurrence.recur(
        lambda row, old, weights: [old[0] * (weights[0] + 1) + row], x, [h], [w], backward=True
    )
    graph.store(history.field, Role.OUTPUT)
    sdfg = run_passes(
        graph.finish(), [choose_layouts, hoist_from_loops, split_prepare], lambda *_: None
    )
    verify(sdfg)

    (loop,) = (node for node in sdfg.body if isinstance(node, Loop))
    assert "+ 1.0" in repr(sdfg.packers) and "+ 1.0" not in repr(loop.step)
    assert [bool(c.reuses) for c in update_in_place(loop.step).outputs] == [False, True, False]
    ones = np.ones(3, np.float32)
    (got,) = interpret(sdfg, [np.ones((4, 3), np.float32), ones * 0, ones], {length: 4})
    np.testing.assert_array_equal(got[:, 0], [15, 7, 3, 1])
