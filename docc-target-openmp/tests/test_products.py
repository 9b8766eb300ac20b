"""The tiled matrix product and the convolutions, against the interpreter."""

import re
from random import Random

import numpy as np
import pytest

from docc.compiler import Options, compile_sdfg
from docc.ops import activations, convolution, products, views
from docc.passes import implement
from docc.sdfg import interpret
from docc.sdfg.dtypes import bfloat16, float16, float32, float64
from docc.testing import random_inputs

DTYPES = [float32] * 5 + [float64, bfloat16, float16]


def insist_on(monkeypatch, name):
    def choose(site, plans):
        return next(plan for plan in plans if plan.name.startswith(name))

    monkeypatch.setattr(implement, "cheapest", choose)


@pytest.mark.parametrize("seed", range(8))
def test_matmul(program, seed):
    random = Random(seed)
    for _ in range(5):
        dtype = random.choice(DTYPES)
        m, k, n = (random.choice([1, 2, 3, 7, 16, 33, 65, 130, 301]) for _ in range(3))
        batch = random.choice([(), (), (3,), (2, 1)])
        m, k, n = (program.symbol(x) if random.random() < 0.25 else x for x in (m, k, n))
        a = program.input(*batch, m, k, dtype=dtype)
        if random.random() < 0.5:
            b = views.transpose(program.parameter(n, k, dtype=dtype))
        else:
            b = program.input(*batch, k, n, dtype=dtype)
        y = products.matmul(a, b)
        if random.random() < 0.7:
            y = activations.relu(y + program.parameter(n, dtype=dtype))
        program.output(views.transpose(y, -1, -2) if random.random() < 0.3 else y)
    assert "TiledMatmul" in program.check()


def test_a_product_over_nothing_is_zero(program):
    k = program.symbol(0, low=0)
    program.output(program.input(5, k) @ program.input(k, 20))
    program.check()


def add_conv(program, random, channels, filters, groups, window, dtype=float32, **steps):
    dilation = steps.get("dilation", 1)
    sizes = [
        (k - 1) * dilation + random.choice([1, 2, 5, 9, 17][: 7 - len(window)]) for k in window
    ]
    if random.random() < 0.3:
        sizes[-1] = program.symbol(sizes[-1], low=(window[-1] - 1) * dilation + 1)
    batch = random.choice([1, 1, 2])
    shape = (program.symbol(batch) if random.random() < 0.2 else batch, channels, *sizes)
    order = random.choice([None, [0, *range(2, len(shape)), 1]])
    x = program.input(*shape, dtype=dtype, order=order)
    weight = program.parameter(filters, channels // groups, *window, dtype=dtype)
    y = convolution.conv(x, weight, program.parameter(filters, dtype=dtype), groups=groups, **steps)
    if random.random() < 0.5:
        y = activations.relu(y + program.input(*y.shape, dtype=dtype))
    program.output(y)


def random_steps(random):
    choices = {"stride": [1, 1, 2, 3], "padding": [0, 1, 3], "dilation": [1, 1, 2]}
    return {name: random.choice(values) for name, values in choices.items()}


@pytest.mark.parametrize("seed", range(8))
def test_direct_convolution(program, seed, monkeypatch):
    insist_on(monkeypatch, "direct")
    random = Random(seed)
    for _ in range(4):
        groups, rank = random.choice([1, 1, 2, 3]), random.choice([1, 2, 2, 3])
        channels = groups * random.choice([2, 3, 17, 70][: 5 - rank])
        filters = groups * random.choice([1, 5, 16, 35])
        window = [random.choice([1, 2, 3]) for _ in range(rank)]
        dtype = random.choice(DTYPES)
        add_conv(program, random, channels, filters, groups, window, dtype, **random_steps(random))
    program.check()


@pytest.mark.parametrize("seed", range(8))
def test_depthwise_convolution(program, seed):
    random = Random(seed)
    for channels, multiplier in [(random.choice([16, 21, 40]), 1), (270, 1), (11, 3), (3, 1)]:
        rank = random.choice([1, 2, 2, 3]) if channels < 100 else 2
        window = [random.choice([1, 3, 4, 7][: 6 - rank]) for _ in range(rank)]
        settings = {"dtype": random.choice(DTYPES), **random_steps(random)}
        add_conv(program, random, channels, channels * multiplier, channels, window, **settings)
    fills_a_vector = program.target.cpu.lanes(settings["dtype"]) <= 3
    assert program.check().count("Depthwise") == 3 + fills_a_vector


@pytest.mark.parametrize("seed", range(5))
def test_narrow_groups(program, seed, monkeypatch):
    insist_on(monkeypatch, "narrow groups")
    random = Random(seed)
    for width, groups in [(2, 11), (4, 67), (8, 3), (16, 2)]:
        rank = random.choice([1, 2, 2, 3]) if groups < 50 else 1
        window = [random.choice([1, 3, 4, 5][: 6 - rank]) for _ in range(rank)]
        dtype = random.choice(DTYPES if width < 16 else [float32, float64])
        settings = {"dtype": dtype, **random_steps(random)}
        add_conv(program, random, width * groups, width * groups, groups, window, **settings)
    assert program.check().count("Depthwise") == 4


@pytest.mark.parametrize("seed", [0, 4])
def test_the_last_block_of_a_depthwise_convolution_may_be_part_of_a_vector(program, seed):
    channels = 64 * 256 + 1
    x, weight = program.input(1, channels, 3), program.parameter(channels, 1, 2)
    program.output(convolution.conv(x, weight, groups=channels))
    assert "Depthwise" in program.check()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("m", [2, 4])
def test_winograd(program, seed, m, monkeypatch):
    insist_on(monkeypatch, f"winograd {m}")
    random = Random(seed * 8 + m)
    for dtype in (float32, float32, float32, random.choice([bfloat16, float16])):
        groups, padding = random.choice([1, 1, 2, 3]), random.choice([0, 1, 2])
        channels, filters = random.choice([5, 16, 26, 48]), random.choice([1, 16, 23, 80])
        widths = groups * channels, groups * filters
        add_conv(program, random, *widths, groups, [3, 3], dtype, padding=padding)
    assert program.check().count(f"Winograd(m={m}") == 4


def test_a_team_shares_the_products_of_one_patch_or_a_few(program, monkeypatch):
    insist_on(monkeypatch, "winograd 4")
    for side in (4, 7):
        x, weight = program.input(1, 256, side, side), program.parameter(64, 256, 3, 3)
        program.output(convolution.conv(x, weight, padding=1))
    program.check(threads=[2, 3, 7] * 5)


def test_strict_math_has_no_winograd(program):
    x, weight = program.input(1, 32, 24, 24), program.parameter(32, 32, 3, 3)
    program.output(convolution.conv(x, weight))
    assert "Winograd" in program.check(threads=[2])
    assert "Winograd" not in program.check(threads=[2], math="strict")


@pytest.mark.parametrize(
    ("batch", "scales", "is_moved"),
    [
        (1, (1, 24, 1, 1), True),
        (2, (24, 1, 1), True),
        (2, (2, 24, 1, 1), False),
        (1, (9, 1), False),
    ],
)
def test_a_scale_for_each_channel_moves_into_small_weights(program, batch, scales, is_moved):
    x = program.input(batch, 24, 9, 11, order=[0, 2, 3, 1]) * program.input(*scales)
    program.output(convolution.conv(x, program.parameter(7, 24, 1, 1)))
    assert bool(re.search(r"p\d\[[^]]*\] \* x\d", program.check())) == is_moved
    assert not re.search(r"p\d\[[^]]*\] \* x\d", repr(program.optimised(fast_math=False)))


def test_a_scaled_image_may_meet_rounded_weights(program):
    x = program.input(1, 32, 16, 16) * program.input(32, 1, 1)
    program.output(x, convolution.conv(x, program.parameter(32, 32, 1, 1)))
    assert "bfloat16" in compile_sdfg(program.sdfg, program.target, Options(quantize="bf16")).sdfg


def test_a_team_of_64_shares_every_kind_of_kernel(program):
    x = program.input(1, 16, 30, 30)
    x = convolution.conv(x, program.parameter(32, 16, 3, 3), padding=1)
    x = convolution.conv(x, program.parameter(32, 1, 3, 3), stride=2, groups=32)
    x = views.reshape(convolution.conv(x, program.parameter(70, 32, 1, 1)), (70, 196))
    program.output(x @ program.parameter(196, 130))
    program.check(threads=[63, 64])


def test_planned_operations_expand_to_what_they_replace(program):
    x = convolution.conv(program.input(1, 16, 8, 8), program.parameter(16, 16, 3, 3), padding=1)
    x = convolution.conv(x, program.parameter(16, 1, 3, 3), stride=2, groups=16)
    q = views.reshape(x, (1, 16, 9)) @ program.parameter(9, 20)
    program.output(products.attention(q, q * 0.01, q))
    optimised, inputs = program.optimised(), [x / 4 for x in random_inputs(program.sdfg)]
    for name in ("Winograd", "Depthwise", "TiledMatmul", "TiledAttention"):
        assert name in repr(optimised)
    (got,), (wanted,) = (interpret(sdfg, inputs) for sdfg in (optimised, program.sdfg))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_tuning_remembers_its_winners(program, monkeypatch):
    from docc.compiler.tuning import Tuner

    x, weight = program.input(1, 16, 12, 12), program.parameter(32, 16, 3, 3)
    program.output(convolution.conv(x, weight))
    timed = []
    measure = Tuner._time

    def favour_the_smaller_winograd(self, sdfg, name):
        timed.append(name)
        return measure(self, sdfg, name) + (name != "winograd 2") * 1000

    monkeypatch.setattr(Tuner, "_time", favour_the_smaller_winograd)
    assert "Winograd(m=2" in program.check(tune=True)
    program.output(x + 1)
    assert "Winograd(m=2" in program.check(tune=True)
    assert len(timed) == len(set(timed)) == 4


@pytest.mark.parametrize("depth", [2, 66, 514, 771])
def test_bfloat16_is_multiplied_in_pairs_where_the_cpu_can(program, depth):
    a, b = program.input(13, depth, dtype=bfloat16), program.parameter(depth, 70, dtype=bfloat16)
    image = program.input(1, depth, 4, 5, dtype=bfloat16)
    weight = program.parameter(9, depth, 2, 3, dtype=bfloat16)
    program.output(products.matmul(a, b, float32), convolution.conv(image, weight, padding=1))
    expected = program.target.cpu.multiplies_pairs and depth % 2 == 0
    assert program.check().count("paired") == 2 * expected
    assert "paired" not in repr(program.optimised(fast_math=False))


@pytest.mark.parametrize("seed", range(5))
def test_narrow_groups_are_joined(program, seed):
    random = Random(seed)
    for groups, channels, columns in [(8, 4, 4), (6, 3, 2), (8, 2, 1)]:
        steps = random_steps(random)
        add_conv(program, random, groups * channels, groups * columns, groups, [3, 2], **steps)
    widths = map(int, re.findall(r"columns=(\d+),", program.check()))
    assert min(widths) >= min(program.target.cpu.lanes(float32), 6)


@pytest.mark.parametrize(("machine", "rows"), [("native", 1), ("native", 2), ("sanitized", 1)])
def test_a_single_row_reads_several_panels_at_once(program, machine, rows):
    for count, depth, columns in [(program.symbol(rows), 300, 421), (1, 40, 1999)]:
        weights = program.parameter(columns, depth), program.parameter(columns)
        program.output(products.linear(program.input(count, depth), *weights))
    program.check()
    assert "_turned" in compile_sdfg(program.sdfg, program.target).source


@pytest.mark.parametrize("machine", ["native", "sanitized"])
def test_a_shallow_product_takes_bands_of_panels(program, machine):
    for rows, depth, columns in [(program.symbol(50), 20, 421), (45, 7, 96)]:
        program.output(program.input(rows, depth) @ program.parameter(depth, columns))
    assert program.check().count("TiledMatmul") == 2


@pytest.mark.parametrize("machine", ["native", "sanitized"])
def test_a_deep_product_takes_bands_as_wide_as_its_team_allows(program, machine):
    program.output(program.input(100, 530) @ program.parameter(530, 410))
    program.check(threads=[1, 2, 40])


@pytest.mark.parametrize("machine", ["x86-64-v3"])
def test_bfloat16_weights_are_woven_on_avx2(program, machine):
    for rows, depth, columns in [(13, 70, 45), (1, 300, 421)]:
        weight = program.parameter(depth, columns, dtype=bfloat16)
        program.output(products.matmul(program.input(rows, depth, dtype=bfloat16), weight, float32))
    assert program.check().count("_woven") == 2


def test_winograd_kernels_that_differ_in_their_epilogues_share_the_rest(program):
    x = program.input(1, 64, 28, 28)
    for finish in (lambda y: y + 1, lambda y: y * y, lambda y: y - 2):
        program.output(finish(convolution.conv(x, program.parameter(64, 64, 3, 3), padding=1)))
    program.check()
    source = compile_sdfg(program.sdfg, program.target).source
    defined = re.findall(r"^void winograd_(multiply|\d+\()", source, re.MULTILINE)
    assert (len(defined), defined.count("multiply")) == (4, 1)
