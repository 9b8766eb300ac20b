"""SymPy's facts and formulas about dynamic dimensions, as the sizes and expressions of an SDFG."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import sympy

from docc.errors import UnsupportedError
from docc.model import Dimension
from docc.pytorch.translate.sizes import combined
from docc.sdfg.dtypes import boolean, float64
from docc.sdfg.formulas import spelt
from docc.sdfg.interpreter import value_of
from docc.sdfg.scalar import TRUE, Expr, as_size, cast, const, index, op
from docc.sdfg.symbolic import span, symbol

_PRIMITIVES = {
    **{"Add": "add", "Mul": "mul", "Max": "max", "Min": "min"},
    **{"IntTrueDiv": "div", "FloatTrueDiv": "div"},
    **{"Pow": "pow", "PowByNatural": "pow", "FloatPow": "pow"},
    **{"floor": "floor", "FloorToInt": "floor", "ceiling": "ceil", "CeilToInt": "ceil"},
    **{"TruncToInt": "trunc", "TruncToFloat": "trunc", "RoundToInt": "rint"},
    **{"Equality": "eq", "Unequality": "ne", "LessThan": "le", "StrictLessThan": "lt"},
    **{"And": "and", "Or": "or", "Not": "not"},
}
"""By the names of SymPy's and PyTorch's classes."""


class Formulas:
    def __init__(
        self,
        dimensions: Mapping[sympy.Symbol, Dimension],
        ranges: Mapping[sympy.Symbol, tuple[int, float]],
    ) -> None:
        self._symbols = {old: symbol(f"d{n}", *ranges[old]) for n, old in enumerate(dimensions)}
        self.dimensions = {new: dimensions[old] for old, new in self._symbols.items()}

    def bounds(self, size: sympy.Expr) -> tuple[float, float]:
        spelt_size = as_size(self.of(size))
        return (0, math.inf) if spelt_size is None else span(spelt_size)

    def is_open(self, fact: sympy.Basic) -> bool:
        """Whether the ranges alone leave a doubt."""
        return self.of(fact) is not TRUE

    def holds(self, fact: sympy.Basic, sizes: Mapping[sympy.Symbol, Any]) -> Any:
        """The sizes may be arrays."""
        values = {new: np.asarray(sizes[old]) for old, new in self._symbols.items()}
        return value_of(self.of(fact), values)

    def text(self, formula: sympy.Basic) -> str:
        return spelt(self.of(formula), {s: d.name for s, d in self.dimensions.items()})

    def of(self, formula: sympy.Basic) -> Expr:
        """A size where it is one, and else a bool or a float64."""
        kind = type(formula).__name__
        if formula in self._symbols:
            return index(self._symbols[formula])
        if formula in (sympy.true, sympy.false):
            return const(bool(formula), boolean)
        if formula.is_Number:
            return index(int(formula)) if formula.is_Integer else const(float(formula), float64)
        if kind in ("GreaterThan", "StrictGreaterThan"):
            return self.of(formula.reversed)
        if kind in ("ToFloat", "Identity"):
            return self.of(formula.args[0])

        parts = list(map(self.of, formula.as_ordered_terms() if kind == "Add" else formula.args))
        sizes = [size for part in parts if (size := as_size(part)) is not None]
        if len(sizes) == len(parts) and (size := combined(formula, sizes)) is not None:
            return index(size)
        if not (formula.is_Boolean or (formula.is_Relational and len(sizes) == len(parts))):
            parts = [cast(part, float64) for part in parts]
        if kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
            quotient = op("floor", parts[0] / parts[1])
            return quotient if kind.endswith("Div") else parts[0] - quotient * parts[1]
        if kind not in _PRIMITIVES:
            raise UnsupportedError(f"an exported model cannot work out the size {formula}")
        apply = functools.partial(op, _PRIMITIVES[kind])
        return apply(*parts) if len(parts) == 1 else functools.reduce(apply, parts)
