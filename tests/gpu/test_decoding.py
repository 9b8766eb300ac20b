"""The kernels for a few rows, and for products of integers, against the interpreter."""

import numpy as np
import pytest

from docc.compiler.driver import optimise
from docc.ops import Tensor, activations, products, views
from docc.passes.implement import cheapest
from docc.sdfg.dtypes import bfloat16, boolean, float16, float32, int8, int32, uint8
from docc.sdfg.interpreter import interpret
from docc.sdfg.operations import GroupedMatmul, IntegerProduct, Matmul
from docc.testing import random_inputs


def kinds(compiled):
    return [name.split("_")[0] for name in compiled.signature.kernels]


def call(program, operation, operands, dtype):
    shape = operands[0].shape[0], operands[1].shape[1]
    result = program.graph.call(operation, [x.field for x in operands], shape, dtype)
    program.output(Tensor(program.graph, result))


def test_a_few_rows_of_floats(program):
    def layer(rows, depth, columns, dtype):
        x, weight = (
            program.input(rows, depth, dtype=dtype),
            program.parameter(columns, depth, dtype=dtype),
        )
        program.output(
            activations.relu(products.linear(x, weight, program.parameter(columns, dtype=dtype)))
        )

    layer(1, 2200, 5, bfloat16)
    layer(3, 43, 21, float16)
    layer(2, 8, 4097, float32)
    program.output(program.input(2, 4, 24) @ program.parameter(2, 24, 7))
    assert kinds(program.check(math="strict")) == ["floatdots"] * 4


def test_each_call_chooses_between_dots_and_tiles(program, stand_in):
    rows = program.symbol(32, low=0)
    x, weight = program.input(rows, 72, dtype=bfloat16), program.parameter(20, 72, dtype=bfloat16)
    program.output(products.linear(x, weight) + 1)
    assert not program.check().signature.packed
    for count, launches, has_tiles in ((0, 0, False), (1, 1, False), (4, 1, False), (5, 1, True)):
        stand_in.reset()
        program.check(sizes={rows: count})
        assert (stand_in.panel.launches, stand_in.panel.matrix_products > 0) == (
            launches,
            has_tiles,
        )


def test_bytes_over_their_whole_range(program):
    rows = program.symbol(9)
    for dtype, height, depth in ((uint8, rows, 300), (int8, 2, 48)):
        a, b = program.input(height, depth, dtype=dtype), program.parameter(depth, 7, dtype=int8)
        call(program, IntegerProduct(Matmul()), [a, b], int32)
    random = np.random.default_rng(0)
    for count in (1, 9):
        shaped = random_inputs(program.sdfg, {rows: count})
        inputs = [random.integers(256, size=x.shape).astype(x.dtype) for x in shaped]
        assert {"byrows", "bytedots"} <= set(kinds(program.check(inputs, {rows: count})))


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_in_groups(program, bits):
    rows, depth = program.symbol(6), 19 * 32
    a, b = program.input(rows, depth, dtype=int8), program.parameter(depth, 9, dtype=int8)
    steps = program.input(rows, 19), program.parameter(19, 9, dtype=bfloat16)
    call(program, GroupedMatmul(32, bits), [a, b, *steps], float32)
    random = np.random.default_rng(0)
    for count in (1, 6):
        inputs = random_inputs(program.sdfg, {rows: count})
        for x, top in zip(inputs, (128, 1 << bits - 1), strict=False):
            x[:] = random.integers(-top, top, x.shape)
        assert kinds(program.check(inputs, {rows: count})) == ["byrows"]
    assert_plans_keep_the_meaning(program, inputs)


def test_attention_over_a_cache(program):
    queries, past = program.symbol(8), program.symbol(100, low=0)
    q = program.input(4, queries, 32, dtype=bfloat16)
    k, v = (
        views.transpose(program.input(past + queries, 2, 32, dtype=bfloat16), 0, 1) for _ in "kv"
    )
    mask = program.input(queries, past + queries, dtype=boolean)
    program.output(products.attention(q, k, v, mask, cap=2.0))
    for count, length in ((1, 0), (5, 20), (4, 3), (1, 40)):
        compiled = program.check(sizes={queries: count, past: length})
    assert kinds(compiled)[-2:] == ["byrows"] * 2


def test_queries_that_see_nothing_or_a_nan(program):
    """Each part takes several steps, and the features fill no whole chunk."""
    shapes = (3, 10), (70, 10), (70, 67), (3, 70)
    program.output(products.attention(*(program.input(*shape) for shape in shapes)))
    *_, bias = inputs = random_inputs(program.sdfg)
    bias[0], bias[1, :50], bias[2, 69] = -np.inf, -np.inf, np.nan
    assert kinds(program.check(inputs)) == ["attentioninparts", "mergedparts"]
    assert_plans_keep_the_meaning(program, inputs)


def assert_plans_keep_the_meaning(program, inputs):
    planned = []
    optimise(program.sdfg, program.target, True, cheapest, lambda *x: planned.append(x[:2]))
    found, wanted = (
        interpret(sdfg, inputs, program.sizes)
        for sdfg in (dict(planned)["implement_library_nodes"], program.sdfg)
    )
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
