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
EXACT["one_plus_exp"] = lambda x: 1 + np.exp(x)
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 88.72, 88.73, -103.9, -104.1, 1, 0.625, 4]


@pytest.mark.parametrize("seed", [0, 2, 3])
@pytest.mark.parametrize("name", EXACT)
def test_within_two_ulps(program, name, seed):
    generator = np.random.default_rng(seed)
    everywhere = generator.integers(0, 2**32, 200_000, dtype=np.uint32).view(np.float32)
    x = np.concatenate([SPECIAL, generator.normal(0, 3, 200_000)]).astype(np.float32)
    x = np.concatenate([x, everywhere])
    field = program.input(x.size).field
    program.output(Tensor(program.graph, Field(field.axes, op(name, field.value))))
    (got,) = harness.execute(program.sdfg, compile_sdfg(program.sdfg, program.target), [x])
    with np.errstate(all="ignore"):
        exact = EXACT[name](x.astype(float))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(rounded[finite]))
    ulps = np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite])).astype(float)
    assert ulps.max() <= 2
