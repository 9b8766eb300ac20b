"""Matrix products, convolutions and attention, against the interpreter."""

import numpy as np
import pytest

from docc.compiler import Options, compile_sdfg
from docc.gpu import Rounding
from docc.gpu.planning.plans import fusings, tilings
from docc.ops import (
    Tensor,
    activations,
    assembly,
    convolution,
    fourier,
    pointwise,
    products,
    recurrence,
    regions,
    resampling,
    scattering,
    views,
)
from docc.passes.quantize import quantize_products
from docc.sdfg.dtypes import bfloat16, boolean, float16, float32, float64, int32, uint8
from docc.sdfg.operations import Attention
from docc.testing import assert_matches_interpreter, execute, random_inputs

CHANNELS_LAST = [0, 2, 3, 1]


def coarse(program):
    """Inputs that every matrix instruction takes without rounding."""
    arrays = random_inputs(program.sdfg, program.sizes)
    return [(np.round(x.astype(float) * 16) / 16).astype(x.dtype) for x in arrays]


@pytest.mark.parametrize("kind", ["plain", "float32", "half"])
def test_every_tile(program, kind):
    gpu = program.target.gpu
    dtype = float16 if kind == "half" else float32
    instruction = gpu.plain(dtype) if kind == "plain" else gpu.instruction_for(dtype, True)
    for operation in tilings(gpu, instruction, 1000):
        rows, columns = operation.tile.rows + 3, operation.tile.columns + 4
        depth = 2 * operation.depth + 8
        operands = [program.input(n, depth, dtype=dtype).field for n in (rows, columns)]
        product = program.graph.call(operation, operands, (rows, columns), float32)
        program.output(Tensor(program.graph, product))
    program.check(coarse(program))


def test_layouts_types_and_epilogues(program):
    a, b = program.input(2, 37, 21, order=[0, 2, 1]), program.parameter(21, 43)
    program.output(activations.relu(a @ b + program.parameter(43)))
    a, b = program.input(3, 1, 40, 24, dtype=bfloat16), program.input(2, 24, 9, dtype=bfloat16)
    program.output(views.transpose(a @ b, -1, -2))
    program.output(program.input(9, 30, dtype=float64) @ program.input(30, 70, dtype=float64))
    program.output(program.input(9, 5, dtype=int32) @ program.input(5, 7, dtype=int32))
    program.output(program.input(50, 300) @ program.input(300))
    program.check()


def test_sizes_that_are_known_only_at_run_time(program):
    sizes = m, k, n = [program.symbol(40, low=0) for _ in range(3)]
    program.output(program.input(m, k) @ program.input(k, n) + 1)
    for values in [(1, 1, 1), (70, 131, 66), (5, 0, 3), (0, 4, 4)]:
        program.check(sizes=dict(zip(sizes, values, strict=True)))


@pytest.mark.parametrize("math", ["fast", "strict"])
def test_few_deep_products_are_split_under_fast_math(program, math):
    x, weight = program.input(8, 2048), program.parameter(64, 2048)
    program.output(products.linear(x, weight, program.parameter(64)))
    compiled = program.check(math=math)
    assert len(compiled.signature.kernels) == (2 if math == "fast" else 1)
    assert not compiled.signature.packed


def test_convolutions(program):
    def conv(image, weight, dtype=float32, order=None, **steps):
        x = program.input(*image, dtype=dtype, order=order)
        weights, bias = (program.parameter(*s, dtype=dtype) for s in (weight, weight[:1]))
        program.output(activations.relu(convolution.conv(x, weights, bias, **steps)))

    conv((2, 3, 17, 15), (10, 3, 7, 7), stride=2, padding=3)
    conv(
        (program.symbol(2), 16, program.symbol(7), 6),
        (20, 16, 3, 3),
        float32,
        CHANNELS_LAST,
        padding=1,
    )
    conv((1, 16, 9, 9), (12, 8, 3, 2), float16, CHANNELS_LAST, dilation=2, groups=2, padding=[2, 0])
    conv((2, 8, 9, 9), (8, 1, 3, 3), float32, CHANNELS_LAST, padding=1, groups=8)
    conv((1, 2, 4, 5, 6), (3, 2, 2, 2, 3), padding=1)
    x, weight = program.input(1, 4, 5, 5), program.parameter(4, 6, 3, 3)
    program.output(convolution.conv_transpose(x, weight, stride=2))
    program.check()


def test_tf32_is_used_only_where_it_is_allowed(program):
    if program.target.gpu.instruction_for(float32, True).rounding is None:
        pytest.skip("this GPU has no TF32")
    x, identity = program.input(4, 32, 1, 1), program.input(32, 32, 1, 1)
    flat = views.reshape(x, (4, 32)) @ views.reshape(identity, (32, 32))
    program.output(flat, convolution.conv(x, identity))
    values = np.full((4, 32, 1, 1), 1 + 2**-11 + 2**-20, np.float32)
    inputs = [values, np.eye(32, dtype=np.float32).reshape(32, 32, 1, 1)]

    def results(rounding, math="fast"):
        target = program.target.with_rounding(rounding)
        compiled = compile_sdfg(program.sdfg, target, Options(math=math))
        return [np.unique(y).item() for y in execute(program.sdfg, compiled, inputs)]

    exact, rounded = values.flat[0], 1 + 2**-10
    assert results(Rounding(conv=True)) == [exact, rounded]
    assert results(Rounding(matmul=True)) == [rounded, exact]
    assert results(Rounding(True, True), "strict") == [exact, exact]


@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_attention_is_one_kernel(program, dtype):
    def heads(count, tokens, features):
        return program.input(2, count, tokens, features, dtype=dtype, order=[0, 2, 1, 3])

    n = program.symbol(75)
    program.output(
        products.attention(heads(2, n, 64), heads(1, n, 64), heads(1, n, 64), causal=True)
    )
    mask = program.input(5, 100, dtype=boolean)
    program.output(products.attention(heads(1, 5, 12), heads(1, 100, 12), heads(1, 100, 7), mask))
    inputs = random_inputs(program.sdfg, program.sizes)
    inputs[3][0], inputs[3][1, :70] = False, False
    compiled = program.check(inputs)
    assert [name.split("_")[0] for name in compiled.signature.kernels] == ["fusedattention"] * 2


def test_attention_with_heads_too_wide_to_fuse(program):
    program.output(products.attention(*(program.input(2, 9, 200) for _ in range(3))))
    assert "FusedAttention" not in program.check().sdfg


@pytest.mark.parametrize(
    ("math", "dtype"), [("fast", float32), ("fast", float16), ("strict", float32)]
)
def test_causal_attention_hides_what_is_not_finite_in_later_keys(program, math, dtype):
    operands = (program.input(80, 16, dtype=dtype) for _ in range(3))
    program.output(products.attention(*operands, causal=True))
    compiled = compile_sdfg(program.sdfg, program.target, Options(math=math))
    _, keys, values = inputs = random_inputs(program.sdfg)
    (wanted,) = execute(program.sdfg, compiled, inputs)
    for key, features, value in [(70, slice(9), np.nan), (5, 9, np.inf), (63, 10, -np.inf)]:
        values[key, features] = wanted[key:, features] = value
    keys[78] = wanted[78:] = np.nan
    (result,) = execute(program.sdfg, compiled, inputs)
    np.testing.assert_allclose(result, wanted, rtol=0, atol=2e-3 if dtype.is_half else 1e-6)


@pytest.mark.parametrize("dtype", [float32, float16])
def test_every_tile_of_attention(program, dtype):
    gpu, n = program.target.gpu, program.symbol(150)
    attention = Attention(0.125, causal=True)
    for operation in fusings(gpu, gpu.instruction_for(dtype, False), attention, (32, 32)):
        operands = [program.input(n, 32, dtype=dtype).field for _ in range(3)]
        result = program.graph.call(operation, operands, (n, 32), float32)
        program.output(pointwise.convert(Tensor(program.graph, result), dtype))
    assert len(program.check().signature.kernels) >= 4


def test_operands_that_lie_across_their_depth(program):
    a, b = (program.input(2, *shape, dtype=float16) for shape in ((75, 40), (75, 72)))
    program.output(views.transpose(a, -1, -2) @ b)
    source = program.check().source
    assert ("docc_load_turned_fragments" in source) == program.target.gpu.copies_ahead


def test_a_recurrent_layer(program):
    x = program.input(program.symbol(5), 3, 6)
    weights = recurrence.Weights(*(program.parameter(*s) for s in ((32, 6), (32, 8), (32,), (32,))))
    states = program.input(3, 8), program.input(3, 8)
    history, last = recurrence.layer("lstm", x, states, weights, backward=True)
    program.output(history, *last)
    program.check()


def test_quantized_layers(program):
    """The convolution gets int8 weights."""
    program.output(products.linear(program.input(3, 64), program.parameter(5, 64)))
    image, weight = program.input(2, 8, 4, 3), program.parameter(4, 8, 2, 2)
    program.output(convolution.conv(image, weight, padding=1))
    assert_matches_interpreter(quantize_products(program.sdfg, "int4"), program.target, threads=[1])


def test_a_convolution_rounded_to_bfloat16(program):
    image, weight = program.input(2, 16, 5, 4), program.parameter(8, 16, 3, 3)
    program.output(convolution.conv(image, weight, padding=1))
    sdfg = quantize_products(program.sdfg, "bf16")
    assert "bfloat16" in assert_matches_interpreter(sdfg, program.target, threads=[1]).sdfg


def test_a_fourier_transform(program):
    spectrum = fourier.of_real(program.input(program.symbol(3), 80), 1, 41)
    program.output(spectrum.interleaved(), fourier.to_real(spectrum, 1, 80))
    program.check()


def test_resized_bytes_and_regions(program):
    photo = program.input(1, 3, program.symbol(20), 9, dtype=uint8)
    x, corners = program.input(1, 4, 5, 5), program.input(6, 4)
    boxes = assembly.pad(corners * 4, [1, 0])
    weight, offsets = program.parameter(2, 4, 2, 2), program.input(1, 8, 4, 4)
    program.output(
        resampling.resize(photo, (7, 12), "cubic", antialias=True),
        regions.roi_align(x, boxes, 1.0, (2, 3), 2, aligned=True),
        regions.deformed_conv(x, weight, offsets, None, program.input(2), [(1, 0, 1)] * 2),
        scattering.histogram(x, 5, -1, 1),
    )
    program.check()
