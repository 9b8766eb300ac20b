"""The vectorised elementary functions, in units of the last place."""

import math

import numpy as np
import pytest

from docc.compiler import compile_sdfg
from docc.ops import Tensor
from docc.sdfg import Field
from docc.sdfg.scalar import op
from docc.testing import harness

EXACT = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf)}
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 88.72, 88.73, -103.9, -104.1, 1, 0.625, 4]


def evaluated(program, seed, function):
    """Special, ordinary and arbitrary numbers, and what the compiled function makes of them."""
    generator = np.random.default_rng(seed)
    everywhere = generator.integers(0, 2**32, 200_000, dtype=np.uint32).view(np.float32)
    x = np.concatenate([SPECIAL, generator.normal(0, 3, 200_000)]).astype(np.float32)
    x = np.concatenate([x, everywhere])
    field = program.input(x.size).field
    program.output(Tensor(program.graph, Field(field.axes, function(field.value))))
    (got,) = harness.execute(program.sdfg, compile_sdfg(program.sdfg, program.target), [x])
    with np.errstate(invalid="ignore"):
        return x.astype(float), got


def worst_ulps(got, exact):
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(rounded[finite]))
    ulps = np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite])).astype(float)
    return ulps.max()


@pytest.mark.parametrize("seed", [0, 2, 3])
@pytest.mark.parametrize("name", EXACT)
def test_within_two_ulps(program, name, seed):
    x, got = evaluated(program, seed, lambda x: op(name, x))
    with np.errstate(all="ignore"):
        assert worst_ulps(got, EXACT[name](x)) <= 2


@pytest.mark.parametrize("seed", [0, 2, 3])
@pytest.mark.parametrize("is_silu", [False, True])
def test_sigmoid_and_silu_are_within_four_ulps(program, is_silu, seed):
    x, got = evaluated(program, seed, lambda x: op("times_sigmoid", x if is_silu else 1, x))
    with np.errstate(all="ignore"):
        factor = x if is_silu else np.ones_like(x)
        exact = factor / (1 + np.exp(-x))
    # Past this, exp(-x) overflows float32, and PyTorch gives zero too.
    vanishing = np.isfinite(x) & (x < -88.7)
    assert worst_ulps(got[~vanishing], exact[~vanishing]) <= 4
    assert np.abs(got[vanishing]).max() < 1e-36
    np.testing.assert_array_equal(got[x > 40], factor[x > 40])


@pytest.mark.parametrize("seed", [0, 2, 3])
def test_the_normal_distribution_is_close_and_ends_at_zero_and_one(program, seed):
    x, got = evaluated(program, seed, lambda x: op("normal_cdf", x))
    with np.errstate(invalid="ignore"):
        exact = (1 + EXACT["erf"](x / math.sqrt(2))) / 2
    np.testing.assert_allclose(got, exact, rtol=0, atol=1.3e-7)
    np.testing.assert_array_equal(got[np.abs(x) > 12], x[np.abs(x) > 12] > 0)
