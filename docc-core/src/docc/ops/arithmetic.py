"""Arithmetic, comparisons and logic, element by element."""

from __future__ import annotations

import math
from functools import partial

from docc.ops.pointwise import Formula, Pointwise, floating, predicate, rounded
from docc.sdfg.dtypes import DTYPES, boolean, float64
from docc.sdfg.scalar import FALSE, Const, Expr, bitcast, cast, const, equal, op, select


def is_nan(x: Expr) -> Expr:
    return op("ne", x, x) if x.dtype.is_float else FALSE


def is_infinite(x: Expr) -> Expr:
    return equal(op("abs", x), math.inf) if x.dtype.is_float else FALSE


def clamped(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return op("min", op("max", x, low), high)


def _truth(x: Expr) -> Expr:
    return cast(x, boolean)


def _scaled(x: Expr, factor: Expr | None) -> Expr:
    return x if factor is None else x * factor


add = rounded(lambda a, b, alpha=None: a + _scaled(b, alpha))
sub = rounded(lambda a, b, alpha=None: a - _scaled(b, alpha))
mul = Pointwise(lambda a, b: a * b)
div = floating(lambda a, b: a / b)
neg = Pointwise(lambda x: -x)
absolute = Pointwise(lambda x: op("abs", x) if x.dtype.kind in ("int", "float") else x)
reciprocal = floating(lambda x: 1 / x)
addcmul = Pointwise(lambda x, a, b, value=1: x + value * a * b)
addcdiv = floating(lambda x, a, b, value=1: x + value * a / b)


@Pointwise
def sign(x: Expr) -> Expr:
    """Zero for NaN."""
    return x if x.dtype is boolean else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@floating
def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """Counts from the nearer end, so that the weights 0 and 1 are exact."""
    near = op("abs", weight) < 0.5
    return select(near, weight, weight - 1) * (end - start) + select(near, start, end)


# Division


def _signs_differ(rest: Expr, divisor: Expr) -> Expr:
    return op("ne", rest, 0) & op("ne", rest < 0, divisor < 0)


@Pointwise
def floor_divide(a: Expr, b: Expr) -> Expr:
    """Python's `//`. For floats `floor(a / b)` is wrong where the quotient rounds to an integer."""
    if not a.dtype.is_float:
        return op("floor_div", a, b)
    rest = op("fmod", a, b)
    nearly = (a - rest) / b - cast(_signs_differ(rest, b), a.dtype)
    whole = op("floor", nearly)
    whole = select(nearly - whole > 0.5, whole + 1, whole)
    return select(equal(b, 0), a / b, select(equal(nearly, 0), op("copysign", 0, a / b), whole))


@rounded
def remainder(a: Expr, b: Expr) -> Expr:
    """Python's `%`: it has the sign of the divisor."""
    if not a.dtype.is_float:
        return op("floor_mod", a, b)
    rest = op("fmod", a, b)
    return select(_signs_differ(rest, b), rest + b, rest)


trunc_divide = Pointwise(
    lambda a, b: op("trunc", a / b) if a.dtype.is_float else op("trunc_div", a, b)
)
fmod = rounded(lambda a, b: op("fmod" if a.dtype.is_float else "trunc_mod", a, b))


# Powers

_SHORT_POWERS: dict[float, Formula] = {
    0: lambda x: const(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}
_SHORT_FLOAT_POWERS: dict[float, Formula] = {
    **_SHORT_POWERS,
    0.5: lambda x: op("sqrt", x),
    -0.5: lambda x: 1 / op("sqrt", x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@rounded
def power(base: Expr, exponent: Expr) -> Expr:
    """As in PyTorch, a constant exponent of 0.5 is a square root, also for -inf and -0.0."""
    short = _SHORT_FLOAT_POWERS if base.dtype.is_float else _SHORT_POWERS
    if isinstance(exponent, Const) and exponent.value in short:
        return short[exponent.value](base)
    return op("pow" if base.dtype.is_float else "ipow", base, exponent)


# Rounding


def _rounding(name: str) -> Pointwise:
    return Pointwise(lambda x: op(name, x) if x.dtype.is_float else x)


floor, ceil, trunc, rint = map(_rounding, ("floor", "ceil", "trunc", "rint"))
frac = floating(lambda x: x - op("trunc", x))


@floating
def round_to(x: Expr, decimals: Expr) -> Expr:
    scale = cast(op("pow", 10, op("abs", cast(decimals, float64))), x.dtype)
    return select(decimals < 0, op("rint", x / scale) * scale, op("rint", x * scale) / scale)


# Extremes

maximum = rounded(partial(op, "max"))
minimum = rounded(partial(op, "min"))
fmax = rounded(lambda a, b: select(is_nan(a) | (a < b), b, a))
fmin = rounded(lambda a, b: select(is_nan(a) | (b < a), b, a))
clamp = rounded(clamped)
angle = floating(lambda x: select(is_nan(x), x, cast(x < 0, x.dtype) * math.pi))
copysign = floating(partial(op, "copysign"))


@rounded
def nan_to_num(x: Expr, nan: Expr, highest: Expr, lowest: Expr) -> Expr:
    return select(is_nan(x), nan, select(is_infinite(x), select(x > 0, highest, lowest), x))


# Comparisons and logic

eq, ne, lt, le = (predicate(partial(op, name)) for name in ("eq", "ne", "lt", "le"))
gt = predicate(lambda a, b: a > b)
ge = predicate(lambda a, b: a >= b)
isnan = predicate(is_nan)
isinf = predicate(is_infinite)


@predicate
def signbit(x: Expr) -> Expr:
    return (bitcast(x, DTYPES[f"int{8 * x.dtype.bytes}"]) if x.dtype.is_float else x) < 0


logical_and = predicate(lambda a, b: _truth(a) & _truth(b))
logical_or = predicate(lambda a, b: _truth(a) | _truth(b))
logical_xor = predicate(lambda a, b: op("xor", _truth(a), _truth(b)))
logical_not = predicate(lambda x: ~_truth(x))

bitwise_and, bitwise_or, bitwise_xor, bitwise_not, shift_left, shift_right = (
    Pointwise(partial(op, name)) for name in ("and", "or", "xor", "not", "shl", "shr")
)
