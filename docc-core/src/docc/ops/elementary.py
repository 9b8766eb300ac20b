"""Exponentials, logarithms, trigonometry and their kin. Integers become floats."""

from __future__ import annotations

import math
from functools import partial

from docc.ops.arithmetic import clamped, is_infinite, is_nan
from docc.ops.pointwise import Pointwise, floating
from docc.ops.tensor import Tensor
from docc.sdfg.dtypes import float64, int32, int64
from docc.sdfg.scalar import Expr, bitcast, cast, equal, op, select
from docc.sdfg.symbolic import Size


def _primitives(names: str) -> list[Pointwise]:
    return [floating(partial(op, name)) for name in names.split()]


exp, exp2, expm1, log, log2, log10, log1p = _primitives("exp exp2 expm1 log log2 log10 log1p")
sin, cos, tan, asin, acos, atan, atan2 = _primitives("sin cos tan asin acos atan atan2")
sinh, cosh, tanh, asinh, acosh, atanh = _primitives("sinh cosh tanh asinh acosh atanh")
sqrt, hypot, erf, erfc, lgamma = _primitives("sqrt hypot erf erfc lgamma")
rsqrt = floating(lambda x: 1 / op("sqrt", x))
sinc = floating(lambda x: select(equal(x, 0), 1, op("sin", math.pi * x) / (math.pi * x)))

nextafter = floating(partial(op, "nextafter"))
"""For float32 and float64. The step from a widened half would round back to where it began."""


@floating
def logit(x: Expr, eps: Expr | None = None) -> Expr:
    if eps is not None:
        x = select(x < eps, eps, clamped(x, -math.inf, 1 - eps))
    return op("log", x / (1 - x))


@floating
def logaddexp(a: Expr, b: Expr) -> Expr:
    usual = op("max", a, b) + op("log1p", op("exp", -op("abs", a - b)))
    return select(is_infinite(a) & equal(a, b), a, usual)


@floating
def xlogy(x: Expr, y: Expr) -> Expr:
    return select(equal(x, 0) & ~is_nan(y), 0, x * op("log", y))


@floating
def ldexp(x: Expr, exponent: Expr) -> Expr:
    """For a whole exponent. In three steps, since the power may overflow where the product fits."""
    whole = clamped(cast(exponent, float64), -2200, 2200)
    third = op("trunc", whole / 3)
    power = op("exp2", third)
    return cast(cast(x, float64) * op("exp2", whole - 2 * third) * power * power, x.dtype)


def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    """A fraction of a size from 0.5 to below 1, and the power of 2 that makes `x` of it."""

    def exponent(*at: Size) -> Expr:
        value = cast(x.at(*at), float64)
        is_small = op("abs", value) < 1  # It may be subnormal.
        bits = op("shr", bitcast(select(is_small, value * 2.0**64, value), int64), 52) & 0x7FF
        return select(equal(bits, 0) | equal(bits, 0x7FF), 0, bits - select(is_small, 1086, 1022))

    exponents = x.map(x.shape, exponent, int32)
    return ldexp(x, -exponents, dtype=float64), exponents
