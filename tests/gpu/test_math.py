"""Every primitive of floats on the device. ROCm's come from docc_libm.h."""

import numpy as np
import pytest

from docc.compiler import compile_sdfg
from docc.sdfg import Field, Role, interpret
from docc.sdfg.dtypes import float32, float64
from docc.sdfg.primitives import FLOAT, PRIMITIVES
from docc.sdfg.scalar import op
from docc.testing import execute

NAMES = [name for name, primitive in PRIMITIVES.items() if primitive.kinds == FLOAT]
BINARY = ("div", "copysign", "fmod", "pow", "hypot", "atan2", "nextafter", "times_sigmoid")
SPECIAL = [
    0.0,
    0.5,
    1,
    2,
    3,
    1.5,
    710,
    745,
    np.pi,
    1e-30,
    1e-310,
    1e30,
    1e22,
    1e300,
    np.inf,
    np.nan,
]


def samples(seed):
    random, special = np.random.default_rng(seed), np.array([*SPECIAL, *np.negative(SPECIAL)])
    pairs = np.meshgrid(special, special)[seed].ravel()
    wide = random.choice([-1, 1], 1000) * np.exp(random.uniform(-700, 700, 1000))
    return np.concatenate([pairs, wide, *(random.normal(0, scale, 1000) for scale in (0.3, 2, 40))])


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_against_numpy(program, dtype):
    with np.errstate(all="ignore"):
        inputs = [samples(seed).astype(dtype.numpy) for seed in (0, 1)]
    x, y = (program.input(len(values), dtype=dtype).field for values in inputs)
    names = [name for name in NAMES if name != "fma"]
    for name in names:
        operands = (x.value, y.value) if name in BINARY else (x.value,)
        program.graph.store(Field(x.axes, op(name, *operands)), Role.OUTPUT)
    results = execute(program.sdfg, compile_sdfg(program.sdfg, program.target), inputs)
    tolerance, tiny = 1e-6 if dtype is float32 else 5e-14, np.finfo(dtype.numpy).tiny
    for name, got, wanted in zip(names, results, interpret(program.sdfg, inputs), strict=True):
        # Near its zeros, lgamma is a difference of larger terms.
        floor = 2 * tolerance if name == "lgamma" else tiny * tolerance
        if name == "normal_cdf":  # Its lower tail is promised no closer than 1 + erf would be.
            floor = 1.1 * np.finfo(dtype.numpy).eps
        exact = name in ("floor", "ceil", "trunc", "rint", "sqrt", "div", "fmod", "nextafter")
        limits = {"rtol": 0, "atol": 0} if exact else {"rtol": tolerance, "atol": floor}
        np.testing.assert_allclose(got, wanted, **limits, err_msg=name)
        assert np.array_equal(*(np.signbit(z[wanted == 0]) for z in (got, wanted))), name
