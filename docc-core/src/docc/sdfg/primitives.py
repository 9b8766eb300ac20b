"""The scalar primitives, each with the types that it takes and its meaning in NumPy.

Integers wrap around. Floats follow IEEE 754, and `max` and `min` pass a NaN on. Besides this table
there are `select`, `cast`, `narrow` and `bitcast`, whose operands differ in type from their result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from docc.sdfg.dtypes import DType

Array = NDArray[Any]

FLOAT = ("float",)
INTEGER = ("int", "uint")
NUMBER = FLOAT + INTEGER
BITS = (*INTEGER, "bool")
ANY = (*NUMBER, "bool")


@dataclass(frozen=True)
class Primitive:
    kinds: tuple[str, ...]
    meaning: Callable[..., Any]
    cost: int = 1
    """Rough number of machine instructions, by which fusion judges recomputation."""


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.vectorize(function, otypes=[float])(x).astype(x.dtype)


def _lgamma(x: float) -> float:
    return math.inf if x <= 0 and x == np.floor(x) else math.lgamma(x)


def _integer_power(base: Array, exponent: Array) -> Array:
    """With a negative exponent the result is truncated, to zero unless the base is 1 or -1."""
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, power).astype(base.dtype)


_SPELT_AS_IN_NUMPY = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot nextafter"
)
_INVERSES = "asin acos atan atan2 asinh acosh atanh"

PRIMITIVES = {
    "add": Primitive(ANY, np.add),
    "sub": Primitive(NUMBER, np.subtract),
    "mul": Primitive(ANY, np.multiply),
    "neg": Primitive(NUMBER, np.negative),
    "abs": Primitive(NUMBER, np.abs),
    "div": Primitive(FLOAT, np.divide, 8),
    # a * b + c, rounded once where the hardware can.
    "fma": Primitive(FLOAT, lambda a, b, c: (a.astype(float) * b + c).astype(a.dtype)),
    # Of two equal values (0.0 and -0.0), these give the first.
    "max": Primitive(ANY, lambda a, b: np.where((a < b) | (b != b), b, a)),
    "min": Primitive(ANY, lambda a, b: np.where((b < a) | (b != b), b, a)),
    # Integer division rounds down or towards zero. A zero divisor is a fault: the call fails.
    "floor_div": Primitive(INTEGER, np.floor_divide, 20),
    "floor_mod": Primitive(INTEGER, np.mod, 20),
    "trunc_div": Primitive(INTEGER, lambda a, b: (a - np.fmod(a, b)) // b, 20),
    "trunc_mod": Primitive(INTEGER, np.fmod, 20),
    "ipow": Primitive(INTEGER, _integer_power, 20),
    "and": Primitive(BITS, np.bitwise_and),
    "or": Primitive(BITS, np.bitwise_or),
    "xor": Primitive(BITS, np.bitwise_xor),
    "not": Primitive(BITS, np.invert),
    # A count that is negative or past the width shifts every bit out.
    "shl": Primitive(INTEGER, np.left_shift),
    "shr": Primitive(INTEGER, np.right_shift),
    "lt": Primitive(ANY, np.less),
    "le": Primitive(ANY, np.less_equal),
    "eq": Primitive(ANY, np.equal),
    "ne": Primitive(ANY, np.not_equal),
    # `rint` rounds halves to even.
    **{name: Primitive(FLOAT, getattr(np, name)) for name in ("floor", "ceil", "trunc", "rint")},
    "copysign": Primitive(FLOAT, np.copysign),
    "sqrt": Primitive(FLOAT, np.sqrt, 8),
    "fmod": Primitive(FLOAT, np.fmod, 20),
    "pow": Primitive(FLOAT, np.power, 40),
    # What activations are made of. As a whole, each costs less than its parts.
    "times_sigmoid": Primitive(FLOAT, lambda a, x: a / (1 + np.exp(-x)), 20),
    "normal_cdf": Primitive(FLOAT, _from_math(lambda x: (1 + math.erf(x * 0.5**0.5)) / 2), 20),
    "erf": Primitive(FLOAT, _from_math(math.erf), 20),
    "erfc": Primitive(FLOAT, _from_math(math.erfc), 20),
    "lgamma": Primitive(FLOAT, _from_math(_lgamma), 40),
    **{name: Primitive(FLOAT, getattr(np, name), 20) for name in _SPELT_AS_IN_NUMPY.split()},
    **{name: Primitive(FLOAT, getattr(np, "arc" + name[1:]), 20) for name in _INVERSES.split()},
}
COMPARISONS = ("lt", "le", "eq", "ne")
FAULTING = ("floor_div", "floor_mod", "trunc_div", "trunc_mod")


def cost_of(name: str) -> int:
    return PRIMITIVES[name].cost if name in PRIMITIVES else 1


def convert(values: Array, dtype: DType) -> Array:
    """The meaning of `cast`.

    A float becomes an integer by truncation. It passes through int64 (int32 on its way to a signed
    type of up to 32 bits), where NaN and whatever does not fit become the lowest value, as on x86.
    """
    with np.errstate(all="ignore"):
        if dtype.kind in INTEGER and values.dtype.kind == "f":
            bits = 32 if dtype.kind == "int" and dtype.bytes <= 4 else 64
            whole = np.trunc(values.astype(float))
            fits = np.abs(whole) < 2.0 ** (bits - 1)
            values = np.where(fits, whole, -(2.0 ** (bits - 1))).astype(np.int64)
        return values.astype(dtype.numpy)
