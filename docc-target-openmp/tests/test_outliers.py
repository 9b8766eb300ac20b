"""A NaN, an infinity or a no-data value changes only the outputs that read it."""

import numpy as np
import pytest

from docc.compiler import compile_sdfg
from docc.ops import convolution, products
from docc.passes import implement
from docc.sdfg import interpret
from docc.sdfg.dtypes import bfloat16, float32
from docc.testing import harness, random_inputs

OUTLIERS = [np.nan, np.inf, -9999, np.finfo(np.float32).min]


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    """The cache does not know which plan a test insisted on."""
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path))


def outputs(program, compiled, inputs):
    return harness.execute(program.sdfg, compiled, inputs, program.sizes, threads=2)


def assert_right_everywhere(program, compiled, inputs):
    """Each pixel is judged by its own size, where the usual check takes the largest of all."""
    with np.errstate(all="ignore"):
        expected = interpret(program.sdfg, inputs, program.sizes)
    for got, wanted in zip(outputs(program, compiled, inputs), expected, strict=True):
        tolerance = harness.TOLERANCES[got.dtype.name]
        got, wanted = got.astype(float), wanted.astype(float)
        size = np.abs(np.nan_to_num(wanted, posinf=0, neginf=0)).max(1, keepdims=True) + 1e-30
        np.testing.assert_allclose(got / size, wanted / size, rtol=0, atol=tolerance)


def winograd(program, monkeypatch, m, x, weight, padding, groups=1):
    def choose(site, plans):
        return next(plan for plan in plans if plan.name == f"winograd {m}")

    monkeypatch.setattr(implement, "cheapest", choose)
    program.output(convolution.conv(x, weight, padding=padding, groups=groups))
    compiled = compile_sdfg(program.sdfg, program.target)
    assert f"Winograd(m={m}" in compiled.sdfg
    return compiled


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("m", [2, 4])
def test_winograd_keeps_an_outlier_to_its_windows(program, monkeypatch, seed, m):
    # The batch has one image for each place of the outlier, borders included.
    x = program.input(42, 16, 6, program.symbol(7, low=3) if seed % 2 else 7)
    compiled = winograd(program, monkeypatch, m, x, program.parameter(70, 16, 3, 3), (seed + 1) % 3)
    for value in OUTLIERS:
        image, weight = random_inputs(program.sdfg, program.sizes)
        place = np.arange(42)
        image[place, place % 16, place // 7, place % 7] = value
        assert_right_everywhere(program, compiled, [image, weight / 8])


@pytest.mark.parametrize("m", [2, 4])
def test_winograd_finds_outliers_that_other_data_could_hide(program, monkeypatch, m):
    x, weight = program.input(1, 16, 13, 13), program.parameter(24, 16, 3, 3)
    compiled = winograd(program, monkeypatch, m, x, weight, 1)

    def with_a_region_of_no_data(image, weight):
        image[..., 3:11, :6] = -9999

    def among_zeros(image, weight):
        image[...], image[0, 1, 5, 5] = 0, -9999

    def beside_a_channel_in_other_units(image, weight):
        image[:, 0], weight[:, 0], image[0, 1, 5, 5] = image[:, 0] * 1e5, weight[:, 0] / 1e5, -9999

    def under_pruned_taps(image, weight):
        weight[:, 1, 1], image[0, 1, 5, 5] = 0, -1e37

    for change in (
        with_a_region_of_no_data,
        among_zeros,
        beside_a_channel_in_other_units,
        under_pruned_taps,
    ):
        inputs = random_inputs(program.sdfg)
        change(*inputs)
        assert_right_everywhere(program, compiled, inputs)


@pytest.mark.parametrize("m", [2, 4])
def test_each_group_has_outliers_of_its_own(program, monkeypatch, m):
    x, weight = program.input(1, 3 * 20, 13, 13), program.parameter(3 * 40, 20, 3, 3)
    compiled = winograd(program, monkeypatch, m, x, weight, 1, groups=3)
    image, weight = random_inputs(program.sdfg)
    # The first group's large values must not hide those of the second, nor share the third's taps.
    image[:, :20] *= 1e7
    image[0, 21, 5, 5], image[0, 59, 6, 9] = -1e7, np.nan
    (got,), (wanted,) = (
        outputs(program, compiled, [image, weight]),
        interpret(program.sdfg, [image, weight]),
    )
    got, wanted = got.reshape(3, 40, -1), wanted.reshape(3, 40, -1)
    size = np.abs(np.nan_to_num(wanted)).max(1, keepdims=True) + 1
    np.testing.assert_allclose(
        got / size, wanted / size, rtol=0, atol=harness.TOLERANCES["float32"]
    )


@pytest.mark.parametrize("m", [2, 4])
def test_ordinary_activations_are_not_convolved_directly(program, monkeypatch, m):
    x, weight = program.input(1, 16, 29, 30), program.parameter(64, 16, 3, 3)
    compiled = winograd(program, monkeypatch, m, x, weight, 1)
    image, weight = random_inputs(program.sdfg)
    image, weight[:, 0] = np.maximum(image, 0), 0
    (fast,) = outputs(program, compiled, [image, weight])
    # A channel without weights changes no sum, but it can send every patch the direct way.
    image[:, 0] = 1e30
    (direct,) = outputs(program, compiled, [image, weight])
    np.testing.assert_allclose(fast, direct, atol=1e-3)
    # The two ways round differently.
    assert (fast != direct).any(axis=1).all()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("kernel", "channels"), [("JoinedGroups", 3), ("Depthwise", 2)])
def test_an_outlier_stays_in_its_group(program, seed, kernel, channels):
    fewest = 1 if kernel == "JoinedGroups" else channels
    for dtype, columns in [(float32, 2), (float32, fewest), (bfloat16, 2)]:
        x = program.input(8 * channels, 8 * channels, 5, 5, dtype=dtype)
        weight = program.parameter(8 * columns, channels, 3, 3, dtype=dtype)
        program.output(convolution.conv(x, weight, padding=1, groups=8))
    compiled = compile_sdfg(program.sdfg, program.target)
    assert compiled.sdfg.count(kernel) == 3
    for value in (np.nan, np.inf):
        inputs = random_inputs(program.sdfg)
        for image in inputs[::2]:
            image[np.arange(8 * channels), np.arange(8 * channels), 1, 2] = value
        assert_right_everywhere(program, compiled, inputs)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("queries", [3, 410])
def test_a_causal_query_is_blind_to_later_keys_and_values(program, seed, queries):
    q, k, v = (program.input(1, n, 12) for n in (queries, 400, 400))
    program.output(products.attention(q, k, v, causal=True))
    compiled = compile_sdfg(program.sdfg, program.target)
    inputs = random_inputs(program.sdfg)
    (clean,) = outputs(program, compiled, inputs)
    firsts = [2, 37, 200, 383, 384, 390]
    for feature, key in enumerate(firsts):
        inputs[2][0, key, feature] = [np.nan, np.inf][feature % 2]
    inputs[1][0, 399] = np.nan
    spoilt = np.arange(queries)[:, None] >= np.array(firsts + [399] * 6)
    with np.errstate(all="ignore"):
        reference = interpret(program.sdfg, inputs)
    for (result,) in (*outputs(program, compiled, inputs), *reference):
        np.testing.assert_array_equal(~np.isfinite(result), spoilt)
        np.testing.assert_allclose(result[~spoilt], clean[0][~spoilt], atol=1e-5)
