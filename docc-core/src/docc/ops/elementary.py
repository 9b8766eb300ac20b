"""Exponentials, logarithms, trigonometry and their kin. Integers become floats."""

from __future__ import annotations

import math
from functools import partial

from docc.ops.arithmetic import clamped, is_infinite, is_nan
from docc.ops.pointwise import Pointwise, floating
from docc.sdfg.scalar import Expr, equal, op, select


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
