"""Sizes that depend on data, against the interpreter."""

import numpy as np
import pytest

from docc.errors import UnsupportedError
from docc.ops import indexing, products, reductions, selecting, views
from docc.sdfg.dtypes import bfloat16, float32, int32
from docc.sdfg.measured import Measured, upper_bound
from docc.sdfg.symbolic import evaluate, larger, smaller, symbol


def sizes_of(program):
    def new_size(most):
        size = Measured(f"u{len(program.sizes)}", 0, 1 << 48, 1, 4, most)
        program.graph.symbols.append(size)
        program.sizes[size] = 0
        return size

    return new_size


@pytest.mark.parametrize("machine", ["native", "sanitized"])
def test_picked_rows_and_groups_stay_in_their_memory(program, machine):
    rows, new_size = program.symbol(19), sizes_of(program)
    x, ends = program.input(rows, 12), program.input(4, dtype=int32)
    program.output(selecting.grouped_matmul(x, program.parameter(4, 12, 20), ends, new_size))
    for limit in (-9, 0, 9):
        mask, count = reductions.mean(x, 1) > limit, new_size(rows)
        selecting.measure(program.graph, {count: selecting.count_true(mask)})
        program.output(reductions.total(indexing.embedding(x, selecting.places(mask, count)), 0))
    random = np.random.default_rng(0)
    x, weights = (random.normal(size=shape).astype("f") for shape in [(19, 12), (4, 12, 20)])
    program.check([x, np.int32([0, 1, 1, 17]), weights], threads=[3])


def test_a_product_over_picked_rows(program):
    rows = program.symbol(700)
    x, count = program.input(rows, 2, 64, dtype=bfloat16), sizes_of(program)(rows)
    mask = program.input(rows) > -1
    selecting.measure(program.graph, {count: selecting.count_true(mask)})
    picked = views.reshape(indexing.embedding(x, selecting.places(mask, count)), (2 * count, 64))
    program.output(products.matmul(views.transpose(picked), picked, float32))
    program.check(threads=[2])


def test_a_bound_is_never_less_than_the_size():
    n = symbol("n")
    u, v, free = (
        Measured(x, 0, 99, 1, 4, most) for x, most in [("u", n), ("v", 3 * n), ("w", None)]
    )
    sizes = [u * (v + 2), 2 * n - u, u * n - u * u, (v - u) // 3, v % (u + 1), n // (u + 1)]
    for size in [*sizes, larger(u - 2, v), smaller(free, v), larger(n - free, 1)]:
        values = (evaluate(size, {n: 3, u: a, v: b, free: b}) for a in range(4) for b in range(10))
        assert evaluate(upper_bound(size), {n: 3}) >= max(values)
    with pytest.raises(UnsupportedError):
        upper_bound(larger(free, n))
