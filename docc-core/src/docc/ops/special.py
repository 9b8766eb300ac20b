"""Special functions that the C library lacks. They work in float64, and round once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from docc.ops.arithmetic import copysign, minimum
from docc.ops.pointwise import Formula, Pointwise, convert, converted, floating
from docc.ops.tensor import Tensor
from docc.sdfg.dtypes import float64
from docc.sdfg.scalar import Expr, cast, const, equal, op, select

_HALF_ROOT_PI = math.sqrt(math.pi) / 2


def _in_float64(formula: Formula) -> Pointwise:
    return floating(lambda x: cast(formula(cast(x, float64)), x.dtype))


def _series(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The lowest power comes first."""
    highest: Expr = const(coefficients[-1], x.dtype)
    return reduce(lambda total, c: total * x + c, coefficients[-2::-1], highest)


def _scaled_erfc(x: Expr) -> Expr:
    """Past 25, where erfc is about to underflow, the asymptotic series has converged."""
    tail = _series(-0.5 / (x * x), [1, 1, 3, 15, 105, 945, 10395]) / (x * math.sqrt(math.pi))
    return select(x > 25, tail, op("exp", x * x) * op("erfc", x))


erfcx = _in_float64(_scaled_erfc)


@_in_float64
def digamma(x: Expr) -> Expr:
    """Negative values are reflected, and all are moved up by 10 for Stirling's series."""
    positive = select(x < 0, 1 - x, x)
    far = positive + 10
    bernoulli = [0, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12]
    value = op("log", far) - 0.5 / far - _series(1 / (far * far), bernoulli)
    for step in reversed(range(10)):
        value = value - 1 / (positive + step if step else positive)
    fraction = x - op("rint", x)
    reflected = value - math.pi / op("tan", math.pi * fraction)
    return select(x < 0, select(equal(fraction, 0), math.nan, reflected), value)


@floating
def _first_guess(y: Expr, rest: Expr) -> Expr:
    """Winitzki's formula, good to 0.2%."""
    log = select(y < 0.5, op("log1p", -y * y), op("log", rest * (1 + y)))
    middle = 2 / (math.pi * 0.147) + log / 2
    return op("sqrt", op("max", op("sqrt", middle * middle - log / 0.147) - middle, 0))


@floating
def _newton_step(x: Expr, y: Expr, rest: Expr) -> Expr:
    """In the tail, the logarithm of erfc is much nearer to a line than erf is."""
    scaled = _scaled_erfc(x)
    centre = (y - op("erf", x)) * op("exp", x * x)
    tail = (op("log", scaled) - x * x - op("log", rest)) * scaled
    return select(equal(rest, 0), math.inf, x + _HALF_ROOT_PI * select(y < 0.5, centre, tail))


def _inverse_erf(y: Tensor, rest: Tensor) -> Tensor:
    """`rest` is `1 - abs(y)`, for which a caller may have more digits."""
    x = _first_guess(abs(y), rest)
    for _ in range(3):
        x = _newton_step(x, abs(y), rest)
    return copysign(x, y)


def erfinv(y: Tensor) -> Tensor:
    """For floats."""
    wide = converted(y, float64)
    return convert(_inverse_erf(wide, 1 - abs(wide)), y.dtype)


def ndtri(p: Tensor) -> Tensor:
    """The quantiles of the standard normal distribution, for floats."""
    twice = converted(p, float64) * 2
    return convert(_inverse_erf(twice - 1, minimum(twice, 2 - twice)) * math.sqrt(2), p.dtype)
