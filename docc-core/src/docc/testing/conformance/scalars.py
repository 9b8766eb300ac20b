"""Each primitive and each cast, in each type, at ordinary values and at the type's limits.

A case is one map, with a row for each primitive.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from docc.ops import Tensor
from docc.sdfg.dtypes import DTYPES, DType, float32, float64
from docc.sdfg.primitives import COMPARISONS, FAULTING, PRIMITIVES, Array
from docc.sdfg.scalar import Expr, bitcast, cast, equal, index, op, select
from docc.sdfg.symbolic import Size
from docc.testing.conformance.programs import Draft, Programs

_BINARY = {
    *("add", "sub", "mul", "div", "max", "min", "ipow", "and", "or", "xor", "shl", "shr"),
    *("copysign", "fmod", "pow", "hypot", "nextafter", "atan2", "times_sigmoid"),
    *COMPARISONS,
    *FAULTING,
}
_ROUNDED_ONCE = {
    *("add", "sub", "mul", "div", "neg", "abs", "max", "min", "floor", "ceil", "trunc", "rint"),
    *("copysign", "sqrt", "fmod", "nextafter", *COMPARISONS),
}
"""IEEE 754 leaves these no freedom."""
_COUNT = 16


def _samples(dtype: DType) -> Array:
    values: list[float]
    if dtype.is_float:
        values = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -1.5, 0.3, -0.7, 3.7, -11.2, 1e-3, 100.3]
        values += [math.inf, -math.inf, math.nan]
    else:
        low, high = dtype.limits
        values = [low, low + 1, high - 1, high, 0, 1, 2, 3, 7, 8, 31, 64, 100, -1, -2, -7]
        values = [value if low <= value <= high else value % (high + 1) for value in values]
    return np.array(values, dtype.numpy)


def _table(
    draft: Draft, like: Tensor, rows: Mapping[str, Callable[[Size], Expr]], exact: bool = True
) -> None:
    def element(row: Size, i: Size) -> Expr:
        *others, value = (formula(i) for formula in rows.values())
        for number, other in enumerate(others):
            value = select(equal(index(row), number), other, value)
        return value

    dtype = next(iter(rows.values()))(0).dtype
    draft.output(like.view([len(rows), *like.shape], element, dtype), rows=[*rows], exact=exact)


def _primitives(dtype: DType, exact: bool, draft: Draft) -> None:
    """On every pair of samples."""
    values = _samples(dtype)
    a, b = (draft.given(x, dtype) for x in (np.repeat(values, _COUNT), np.tile(values, _COUNT)))

    def formula(name: str, i: Size) -> Expr:
        x, y = a.at(i), b.at(i)
        if name in FAULTING:
            y = select(equal(y, 0), 5, y)
        operands = (x, y, y) if name == "fma" else (x, y) if name in _BINARY else (x,)
        return cast(op(name, *operands), dtype)

    rows = {
        name: partial(formula, name)
        for name, primitive in PRIMITIVES.items()
        if dtype.kind in primitive.kinds and exact == (name in _ROUNDED_ONCE or not dtype.is_float)
    }
    _table(draft, a, rows, exact)


def _casts(dtype: DType, draft: Draft) -> None:
    sources = [draft.given(_samples(source), source) for source in DTYPES.values()]

    def converted(x: Tensor, i: Size) -> Expr:
        return cast(x.at(i), dtype)

    def reinterpreted(x: Tensor, i: Size) -> Expr:
        return bitcast(x.at(i), dtype)

    rows = {f"from {x.dtype}": partial(converted, x) for x in sources}
    if dtype.kind in ("int", "uint"):
        floats = (x for x in sources if x.dtype.is_float and x.dtype.bytes == dtype.bytes)
        rows |= {f"bits of {x.dtype}": partial(reinterpreted, x) for x in floats}
    _table(draft, sources[0], rows)


_INTEGRAL = [dtype for dtype in DTYPES.values() if not dtype.is_float]
_KINDS = {True: "arithmetic", False: "functions"}

SUITES = (
    Programs(
        "scalars",
        {
            **{f"{dtype}-arithmetic": partial(_primitives, dtype, True) for dtype in _INTEGRAL},
            **{
                f"{dtype}-{_KINDS[exact]}": partial(_primitives, dtype, exact)
                for dtype, exact in itertools.product((float32, float64), _KINDS)
            },
            **{f"cast-to-{dtype}": partial(_casts, dtype) for dtype in DTYPES.values()},
        },
        math="strict",
    ),
)
