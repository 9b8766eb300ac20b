"""The kernels for low precision, against the interpreter, with each dot instruction."""

import platform

import numpy as np
import pytest

from docc.compiler import Options, compile_sdfg
from docc.ops import activations, convolution, indexing, products, views
from docc.passes.inline import fuse_pointwise
from docc.passes.prepare import split_prepare
from docc.passes.quantize import quantize_products
from docc.passes.quantize.weights import round_weights
from docc.passes.simplify import share_equal_nodes
from docc.plugins import find_target
from docc.sdfg import Library, Role, interpret
from docc.sdfg.dtypes import bfloat16, float32, int8, int32, int64, uint8
from docc.sdfg.operations import SHORT_SUMS, Conv, GroupedMatmul, IntegerProduct, Matmul
from docc.testing import assert_matches_interpreter, harness, random_inputs
from docc_target_openmp.isa import dots
from docc_target_openmp.planning import integers

VNNI = "x86-64"
"""This machine gets the plans for VNNI, and has the instruction written out as a loop."""
X86 = ["x86-64-v3", "x86-64-v2", VNNI, "alderlake", "skylake-avx512"]
MACHINES = ["native", *X86, "aarch64", "aarch64-dot"]


def add_integer_products(program):
    """Gives inputs whose sums of two products would saturate in 16 bits."""
    for m, k, n in [(1, 2051, 33), (program.symbol(7), 6, 5)]:
        a, b = program.input(m, k, dtype=int8), program.parameter(k, n, dtype=int8)
        y = products.call(IntegerProduct(Matmul()), [a, b], (m, n), int32)
        program.output(y)
    x, weight = program.input(2, 9, 6, 5, dtype=int8), program.parameter(19, 9, 3, 2, dtype=int8)
    conv = Conv((2, 1), (0, 0), (1, 2), 1)
    shape = conv.shape(x.shape, weight.shape)
    program.output(products.call(IntegerProduct(conv), [x, weight], shape, int32))
    random, values = np.random.default_rng(0), np.int8([-128, -128, 127, 127, -1, 0, 53])
    inputs = [random.choice(values, x.shape) for x in random_inputs(program.sdfg, program.sizes)]
    inputs[0][:], inputs[1][:, 0], inputs[1][:, 1] = -128, -128, 127
    return inputs


@pytest.fixture(autouse=True)
def _vnni_on_any_cpu(monkeypatch, request):
    if "machine" in request.fixturenames and request.getfixturevalue("machine") == VNNI:
        monkeypatch.setattr(integers, "integer_dot", lambda *_, **__: dots.UINT8_QUADS)


@pytest.mark.parametrize("machine", MACHINES)
def test_integer_products_are_exact_at_the_extremes(program, machine):
    listing = program.check(add_integer_products(program), threads=[3])
    assert listing.count(integers.integer_dot(program.target.cpu, False).name) == 3
    has_quads = machine in ("aarch64-dot", VNNI, "alderlake")
    assert ("int8_quads" in listing) == has_quads or machine == "native"


@pytest.mark.parametrize("machine", MACHINES)
def test_short_sums_are_exact_at_their_limit(program, machine):
    a, b = program.input(21, 44, dtype=uint8), program.parameter(44, 70, dtype=int8)
    program.output(products.call(IntegerProduct(Matmul(), True), [a, b], (21, 70), int32))
    random = np.random.default_rng(0)
    fours = np.int8([[32] * 4, [-32] * 4, [127, 1, -128, 0], [-64, 64, -64, 64], [5, 0, 0, -9]])
    weights = np.zeros((6, 8, 70), np.int8)
    for places in SHORT_SUMS:
        weights[:, places] = random.choice(fours, (6, 70)).swapaxes(1, 2)
    rows = random.choice(np.uint8([255, 255, 255, 0, 131]), (21, 44))
    listing = program.check([rows, weights.reshape(48, 70)[:44]], threads=[3])
    assert "uint8_octets" in listing or machine != "x86-64-v3"


@pytest.mark.parametrize("window", [(), (1, 1), (3, 3), (9, 9), (5,)])
@pytest.mark.parametrize("channels", [16, 13])
def test_rounded_weights_have_short_sums_and_errors_that_cancel(program, window, channels):
    rounded = round_weights(program.graph, program.parameter(6, channels, *window).field, 1)
    program.graph.store(rounded.integers, Role.OUTPUT)
    program.graph.store(rounded.steps, Role.OUTPUT)
    weight = np.random.default_rng(0).normal(size=(6, channels, *window)).astype("f")
    weight[0], weight[1], weight[2] = 0.3, -abs(weight[1]), weight[2] ** 9
    integers, steps = interpret(program.sdfg, [weight], {})
    errors = (integers.T - weight.T / steps).T
    assert abs(errors).max() < 1
    if window in [(3, 3), (5,)]:
        assert abs(errors.reshape(6, channels, -1).sum(-1)).max() < 0.501
    runs = np.zeros((6, 16, *window), int)
    runs[:, :channels] = integers
    fours = runs.reshape(6, 2, 8, -1)[:, :, SHORT_SUMS]
    largest = np.maximum(fours.clip(min=0).sum(3), -fours.clip(max=0).sum(3)).reshape(6, -1).max(1)
    assert ((largest >= 120) & (largest <= 128)).all()


@pytest.mark.parametrize("arch", ["cascadelake", "alderlake", "skylake-avx512"])
def test_integer_products_build_for_other_x86_cpus(program, arch):
    if platform.machine() != "x86_64":
        pytest.skip("needs a compiler for x86")
    a, b = program.input(2, 64, dtype=int8), program.parameter(64, 32, dtype=int8)
    program.output(products.call(IntegerProduct(Matmul()), [a, b], (2, 32), int32))
    source = compile_sdfg(program.sdfg, find_target(f"openmp:{arch}")).source
    assert ("docc_int16_pairs" if arch == "skylake-avx512" else "docc_uint8_quads") in source


@pytest.mark.parametrize(
    ("mode", "machine"), [("int8", "native"), ("int8", "sanitized"), ("bf16", "native")]
)
def test_quantized_layers(program, mode, machine):
    x = program.input(program.symbol(3), 70)
    y = products.linear(x, program.parameter(37, 70), program.parameter(37))
    program.output(views.transpose(activations.relu(y)))
    program.output(program.input(2, 5, 16) @ program.parameter(2, 16, 9))
    image, weight = program.input(2, 10, 7, 9), program.parameter(20, 10, 3, 3)
    program.output(convolution.conv(image, weight, program.parameter(20), stride=2, padding=1))
    sdfg = quantize_products(program.sdfg, mode)
    # Fast math may leave out the rounding of activations to bfloat16.
    options = Options(math="strict") if mode == "bf16" else None
    settings = {"sizes": program.sizes, "threads": [2], "options": options}
    compiled = assert_matches_interpreter(sdfg, program.target, **settings)
    assert compiled.sdfg.count("TiledMatmul") == 3


@pytest.mark.parametrize("machine", ["native", "sanitized"])
def test_a_wide_window_over_colours_multiplies_integers(program, machine):
    image = program.input(2, 3, 17, program.symbol(19, low=8))
    for window, stride, padding in [((7, 7), 2, 3), ((2, 8), (1, 8), 0), ((3, 6), (2, 1), (0, 1))]:
        weight = program.parameter(20, 3, *window)
        program.output(convolution.conv(image, weight, stride=stride, padding=padding))
    inputs = random_inputs(program.sdfg, program.sizes)
    compiled = compile_sdfg(program.sdfg, program.target, Options(quantize="int8"))
    assert compiled.sdfg.count(integers.integer_dot(program.target.cpu, True).name) == 3
    got = harness.execute(program.sdfg, compiled, inputs, program.sizes, threads=2)
    for rounded, exact in zip(got, interpret(program.sdfg, inputs, program.sizes), strict=True):
        assert 1e-3 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.02


@pytest.mark.parametrize("machine", MACHINES)
def test_grouped_products_are_exact_at_the_extremes(program, machine):
    """With steps that are small powers of two, even the float sums are exact."""
    random, inputs = np.random.default_rng(0), []
    for m, k, n, bits in [(1, 1120, 133, 4), (13, 32, 5, 4), (1, 1120, 81, 8), (7, 64, 5, 8)]:
        top = 1 << bits - 1
        rows = program.symbol(m) if m > 1 and machine == "native" else m
        a, b = program.input(rows, k, dtype=int8), program.parameter(k, n, dtype=int8)
        steps = program.input(rows, k // 32), program.parameter(k // 32, n, dtype=bfloat16)
        program.output(products.call(GroupedMatmul(32, bits), [a, b, *steps], (rows, n), float32))
        inputs += [
            random.choice(np.int8([-128, -128, 127, 127, -1, 53]), (m, k)),
            random.integers(-top, top, (k, n), np.int8),
            random.choice(np.float32([1, 2]), (m, k // 32)),
            random.choice([-2, -1, 1], (k // 32, n)).astype(bfloat16.numpy),
        ]
        inputs[-4][:, :32], inputs[-3][:32, 0], inputs[-3][:32, 1] = -128, -top, top - 1
    compiled, planned = compile_sdfg(program.sdfg, program.target), program.optimised()
    assert compiled.sdfg.count("TiledGroupedMatmul") == 4
    wanted = interpret(program.sdfg, inputs, program.sizes)
    got = harness.execute(program.sdfg, compiled, inputs, program.sizes, threads=3)
    for results in (got, interpret(planned, inputs, program.sizes)):
        for pair in zip(results, wanted, strict=True):
            np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize("machine", ["native", "sanitized"])
def test_int4_layers_that_have_no_whole_groups_get_int8(program, machine):
    for depth in (96, 70):
        y = products.linear(program.input(7, depth), program.parameter(37, depth))
        program.output(activations.relu(y))
    sdfg = quantize_products(program.sdfg, "int4")
    listing = assert_matches_interpreter(sdfg, program.target, threads=[2]).sdfg
    assert (listing.count("TiledGroupedMatmul"), listing.count("TiledMatmul")) == (1, 1)


@pytest.mark.parametrize(("mode", "bits"), [("int8", [8, 8]), ("int4", [8, 4])])
def test_a_model_that_scores_a_vocabulary_has_groups(program, mode, bits):
    for depth in (64, 4096):
        program.output(products.linear(program.input(1, depth), program.parameter(20_000, depth)))
    nodes = quantize_products(program.sdfg, mode).body
    assert [node.operation.bits for node in nodes if isinstance(node, Library)] == bits


@pytest.mark.parametrize("mode", ["bf16", "int8", "int4"])
def test_a_table_is_rounded_once_for_its_lookups_and_its_layer(program, mode):
    table, ids = program.parameter(300, 64), program.input(5, dtype=int64)
    rows = indexing.embedding(table, ids)
    program.output(rows, products.linear(rows, table))
    sdfg = share_equal_nodes(quantize_products(fuse_pointwise(program.sdfg), mode))
    sdfg = split_prepare(sdfg)
    assert not any(table.field.value.container in node.reads for node in sdfg.body)
    packed = sum(np.prod(c.shape) * c.dtype.bytes for c in sdfg.having(Role.PACKED))
    assert packed / (300 * 64 * 4) <= {"bf16": 0.5, "int8": 0.3, "int4": 0.17}[mode]

    inputs = [np.random.default_rng(0).normal(size=(300, 64)).astype("f"), np.arange(5) * 74]
    compiled = compile_sdfg(program.sdfg, program.target, Options(quantize=mode))
    got, _ = harness.execute(program.sdfg, compiled, inputs)
    error = np.linalg.norm(got - inputs[0][inputs[1]]) / np.linalg.norm(got)
    assert 1e-3 < error < {"bf16": 3e-3, "int8": 2e-2, "int4": 0.1}[mode]


@pytest.mark.parametrize("machine", ["native", "x86-64-v3"])
def test_bfloat16_rounds_the_weights_of_3_by_3_convolutions(program, machine):
    """Without a matrix unit they still take Winograd's method, on the image as it is."""
    image, weight = program.input(1, 64, 24, 24), program.parameter(64, 64, 3, 3)
    program.output(convolution.conv(image, weight, padding=1))
    x, taps = random_inputs(program.sdfg)
    compiled = compile_sdfg(program.sdfg, program.target, Options(quantize="bf16"))
    has_amx = program.target.cpu.has_amx
    assert ("_amx" if has_amx else "Winograd") in compiled.sdfg
    (got,) = harness.execute(program.sdfg, compiled, [x, taps], threads=2)
    rounded_x, rounded_taps = (a.astype(bfloat16.numpy).astype("f") for a in (x, taps))
    (wanted,) = interpret(program.sdfg, [rounded_x if has_amx else x, rounded_taps], {})
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * abs(wanted).max())


@pytest.mark.parametrize("machine", ["x86-64-v3"])
def test_activations_are_not_rounded_to_bfloat16_only_to_be_widened(program, machine):
    y = products.linear(program.input(5, 64), program.parameter(32, 64))
    image = convolution.conv(program.input(1, 8, 6, 6), program.parameter(16, 8, 1, 1))
    program.output(y, convolution.conv(image, program.parameter(16, 16, 2, 2), padding=1))
    for math_mode, count in [("fast", 0), ("strict", 3)]:
        compiled = compile_sdfg(program.sdfg, program.target, Options(math_mode, quantize="bf16"))
        assert compiled.sdfg.count("narrow") == count
