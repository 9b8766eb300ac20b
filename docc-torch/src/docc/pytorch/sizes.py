"""PyTorch's symbolic integers as docc's sizes, and their values in one call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from docc.errors import UnsupportedError
from docc.sdfg import Shape
from docc.sdfg.symbolic import Size, Symbol, at_most, larger, smaller, symbol, total, volume

_USUAL_SIZE = 64
"""The hint for a size of which PyTorch saw no example."""


@dataclass(frozen=True)
class Argument:
    """Where a call shows a symbol: an integer argument, or a size, stride or offset of a tensor."""

    position: int
    method: str | None = None
    dimension: tuple[int, ...] = ()

    def __call__(self, args: Sequence[Any]) -> int:
        value = args[self.position]
        return int(getattr(value, self.method)(*self.dimension) if self.method else value)


@dataclass(frozen=True)
class Formula:
    """A symbol for what sizes cannot spell, such as `int(1.5 * n)`. The caller works it out."""

    expression: sympy.Expr
    variables: dict[sympy.Symbol, Argument]

    def __call__(self, args: Sequence[Any]) -> int:
        return self.at(*(read(args) for read in self.variables.values()))

    def at(self, *values: int) -> int:
        return _substitute(self.expression, tuple(self.variables), values)


# SymPy needs a fraction of a millisecond for each substitution.
@functools.lru_cache(maxsize=4096)
def _substitute(
    expression: sympy.Expr, variables: tuple[sympy.Symbol, ...], values: tuple[int, ...]
) -> int:
    return int(expression.xreplace(dict(zip(variables, map(sympy.Integer, values), strict=True))))


class Sizes:
    """Translates the sizes of one graph, given the fake values of its arguments."""

    def __init__(self, arguments: Iterable[object]) -> None:
        self.sources: dict[Symbol, Callable[[Sequence[Any]], int]] = {}
        """Each symbol in use, with the function that finds its value in a call's arguments."""
        self._translated: dict[sympy.Expr, Size] = {}
        self._arguments: dict[sympy.Symbol, Argument] = {}
        self._hints: dict[sympy.Symbol, int] = {}
        self._environment: Any = None
        for place, value in _integers(arguments):
            if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol:
                self._environment = value.node.shape_env
                self._arguments.setdefault(value.node.expr, place)
                hint = value.node.hint
                self._hints[value.node.expr] = _USUAL_SIZE if hint is None else int(hint)

    def size(self, value: int | torch.SymInt) -> Size:
        """Raises UnsupportedError for a size that depends on the contents of a tensor."""
        return self._translate(value.node.expr) if isinstance(value, torch.SymInt) else value

    def shape(self, values: Iterable[int | torch.SymInt]) -> Shape:
        return tuple(map(self.size, values))

    def _translate(self, expression: sympy.Expr) -> Size:
        if expression not in self._translated:
            if not expression.free_symbols <= self._arguments.keys():
                raise UnsupportedError("a size depends on data")
            spelt = self._spell(expression)
            self._translated[expression] = self._declare(expression) if spelt is None else spelt
        return self._translated[expression]

    def _spell(self, expression: sympy.Expr) -> Size | None:
        if expression.is_Integer:
            return int(expression)
        if not all(part.is_integer for part in expression.args):
            return None
        parts = [self._translate(part) for part in expression.args]
        match expression, parts:
            case sympy.Add(), _:
                return total(parts)
            case sympy.Mul(), _:
                return volume(parts)
            case sympy.Pow() | functions.PowByNatural(), [base, int(power)] if power >= 0:
                return volume([base] * power)
            case functions.FloorDiv(), [a, b] if at_most(1, b):
                return a // b
            case sympy.Mod() | functions.Mod() | functions.PythonMod(), [a, b] if at_most(1, b):
                return a % b
            case sympy.Max() | functions.Max(), _:
                return functools.reduce(larger, parts)
            case sympy.Min() | functions.Min(), _:
                return functools.reduce(smaller, parts)
        return None

    def _declare(self, expression: sympy.Expr) -> Symbol:
        """Symbols are numbered as they are met, since the cache is keyed by their names."""
        used = [variable for variable in self._arguments if variable in expression.free_symbols]
        formula = Formula(expression, {variable: self._arguments[variable] for variable in used})
        bounds = self._environment.bound_sympy(expression)
        divisors = (
            int(remainder.args[1])
            for remainder in self._environment.divisible
            if remainder.args[0] == expression and remainder.args[1].is_Integer
        )
        declared = symbol(
            f"s{len(self.sources)}",
            low=int(bounds.lower) if bounds.lower.is_Integer else -math.inf,
            high=int(bounds.upper) if bounds.upper.is_Integer else math.inf,
            multiple_of=math.lcm(*divisors),
            hint=formula.at(*(self._hints[variable] for variable in used)),
        )
        self.sources[declared] = self._arguments.get(expression, formula)
        return declared


def _integers(arguments: Iterable[object]) -> Iterator[tuple[Argument, object]]:
    """Every integer that a call shows, the cheapest to read first."""
    values = list(enumerate(arguments))
    yield from ((Argument(position), value) for position, value in values)
    for position, value in values:
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            for d in range(value.ndim):
                yield Argument(position, "size", (d,)), value.size(d)
                yield Argument(position, "stride", (d,)), value.stride(d)
            yield Argument(position, "storage_offset"), value.storage_offset()
