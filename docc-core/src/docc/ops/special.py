"""Special functions that the C library lacks. They work in float64, and round once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from docc.ops.arithmetic import copysign, is_infinite, minimum
from docc.ops.pointwise import Formula, Pointwise, convert, converted, floating
from docc.ops.tensor import Tensor
from docc.sdfg.dtypes import float64
from docc.sdfg.scalar import Expr, cast, const, equal, op, select

_HALF_ROOT_PI = math.sqrt(math.pi) / 2
_EULER = 0.5772156649015329


def _in_float64(formula: Formula) -> Pointwise:
    return floating(lambda *xs: cast(formula(*(cast(x, float64) for x in xs)), xs[0].dtype))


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


def _positive_zeta(s: Expr, q: Expr, inverse_power: Callable[[Expr], Expr]) -> Expr:
    """Ten terms of the sum of (q + k) ** -s, and Euler and Maclaurin's formula for the rest."""
    far = q + 10
    rest, rising = far / (s - 1) + 0.5, s / far
    for k, bernoulli in enumerate([1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730], 1):
        rest = rest + rising * (bernoulli / math.factorial(2 * k))
        rising = rising * (s + (2 * k - 1)) * (s + 2 * k) / (far * far)
    total = inverse_power(far) * rest
    return reduce(lambda total, k: total + inverse_power(q + k), reversed(range(10)), total)


def _zeta(s: Expr, q: Expr, inverse_power: Callable[[Expr], Expr]) -> Expr:
    """For a negative q, which needs a whole s, the terms below 0 are the difference of two sums."""
    fraction = q - op("floor", q)
    above, near, beyond = (
        _positive_zeta(s, start, inverse_power)
        for start in (select(q > 0, q, fraction), 1 - fraction, 1 - q)
    )
    below = select(equal(op("fmod", s, 2), 0), near - beyond, beyond - near)
    negative = select(equal(s, op("floor", s)), above + below, math.nan)
    value = select(q > 0, above, select(equal(q, op("floor", q)), math.inf, negative))
    value = select(is_infinite(s) & (q <= 1), select(q < 1, s, 1), value)
    return select(equal(s, 1), math.inf, select(s < 1, math.nan, value))


zeta = _in_float64(lambda s, q: _zeta(s, q, lambda x: op("pow", x, -s)))


def polygamma(n: int) -> Pointwise:
    """The n-th derivative of `digamma`."""

    def formula(x: Expr) -> Expr:
        total = _zeta(const(n + 1, float64), x, lambda q: reduce(Expr.__mul__, [1 / q] * (n + 1)))
        if n == 1:  # PyTorch has a formula of its own here.
            total = select(is_infinite(x), select(x > 0, const(0, float64), math.nan), total)
        return total * float((-1) ** (n + 1) * math.factorial(n))

    return _in_float64(formula) if n else digamma


def _bessel_i(order: int, x: Expr, scaled: bool) -> Expr:
    """The power series up to 20, where the asymptotic one has become as good."""
    size, factorial = op("abs", x), math.factorial
    near = _series(x * x / 4, [1 / (factorial(k) * factorial(k + order)) for k in range(36)])
    steps = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 20)]
    far = _series(1 / size, [math.prod(steps[:k]) for k in range(20)])
    near, far = near * (size / 2 if order else 1), far / op("sqrt", 2 * math.pi * size)
    growth = op("exp", size)
    value = (
        select(size < 20, near / growth, far) if scaled else select(size < 20, near, far * growth)
    )
    return op("copysign", value, x) if order else value


def bessel_i(order: int, scaled: bool = False) -> Pointwise:
    """The modified function of the first kind, of order 0 or 1. `scaled` divides by exp(|x|)."""
    return _in_float64(lambda x: _bessel_i(order, x, scaled))


def _scaled_bessel_k(order: int, x: Expr) -> Expr:
    """The series up to 2. Beyond, an integral whose terms fall as a Gaussian, by trapezoids."""
    factorial, harmonic = math.factorial, [sum(1 / j for j in range(1, k + 1)) for k in range(16)]
    terms = [1 / (factorial(k) * factorial(k + order)) for k in range(14)]
    weighted = [c * (harmonic[k] + harmonic[k + order]) / 2 for k, c in enumerate(terms)]
    log = op("log", x / 2) + _EULER
    near = _series(x * x / 4, weighted) - log * _series(x * x / 4, terms)
    near = 1 / x - x / 2 * near if order else near

    far: Expr = const(0, float64)
    for square in ((0.35 * (k + 0.5)) ** 2 for k in reversed(range(18))):
        term = 0.7 * math.exp(-square) / op("sqrt", 2 * x + square)
        far = far + (term * (1 + square / x) if order else term)
    return select(equal(x, 0), math.inf, select(x <= 2, near * op("exp", x), far))


def bessel_k(order: int, scaled: bool = False) -> Pointwise:
    """The modified function of the second kind, of order 0 or 1. `scaled` multiplies by exp(x)."""
    return _in_float64(lambda x: _scaled_bessel_k(order, x) * (1 if scaled else op("exp", -x)))


@_in_float64
def spherical_bessel_j0(x: Expr) -> Expr:
    return select(is_infinite(x), 0, select(equal(x, 0), 1, op("sin", x) / x))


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
