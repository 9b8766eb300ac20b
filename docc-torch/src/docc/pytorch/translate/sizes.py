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
from docc.sdfg.measured import Measured
from docc.sdfg.symbolic import (
    Poly,
    Size,
    Symbol,
    at_most,
    hint,
    larger,
    smaller,
    span,
    symbol,
    total,
    volume,
)

_USUAL_SIZE = 64
"""The hint for a size of which PyTorch saw no example."""

_LARGEST_SIZE = 2**48
"""No tensor has more elements, since no process has more addresses."""
_INT64 = range(-(2**63), 2**63)
_WITHIN_OPERANDS = (
    *(functions.FloorDiv, sympy.Mod, functions.Mod, functions.PythonMod),
    *(sympy.Max, functions.Max, sympy.Min, functions.Min),
)
"""No result of these is larger than its operands, but it is wrong if one of them has wrapped."""


def _fitting(value: int) -> int:
    if value not in _INT64:
        raise OverflowError(f"docc computes with 64-bit integers, which cannot hold {value}")
    return value


@dataclass(frozen=True)
class Argument:
    """Where a call shows a symbol: an integer argument, or a size, stride or offset of a tensor."""

    position: int
    method: str | None = None
    dimension: tuple[int, ...] = ()

    def __call__(self, args: Sequence[Any]) -> int:
        value = args[self.position]
        if self.method:
            return int(getattr(value, self.method)(*self.dimension))
        return _fitting(int(value))


@dataclass(frozen=True)
class Formula:
    """A symbol for what sizes cannot spell, such as `int(1.5 * n)`. The caller works it out."""

    expression: sympy.Expr
    variables: dict[sympy.Symbol, Argument]

    def __call__(self, args: Sequence[Any]) -> int:
        return _fitting(self.at(*(read(args) for read in self.variables.values())))

    def at(self, *values: int) -> int:
        return _substitute(self.expression, tuple(self.variables), values)


# SymPy needs a fraction of a millisecond for a substitution, so sums and products do without it.
@functools.lru_cache(maxsize=4096)
def _substitute(
    expression: sympy.Expr, variables: tuple[sympy.Symbol, ...], values: tuple[int, ...]
) -> int:
    known = dict(zip(variables, values, strict=True))

    def value(part: sympy.Expr) -> Any:
        if part.is_Symbol or part.is_Integer:
            return known[part] if part.is_Symbol else int(part)
        if (part.is_Add or part.is_Mul) and part.is_integer:
            return (sum if part.is_Add else math.prod)(map(value, part.args))
        return part.xreplace({symbol: sympy.Integer(n) for symbol, n in known.items()})

    return int(value(expression))


class Sizes:
    """Translates the sizes of one graph, given the fake values of its arguments."""

    def __init__(
        self, arguments: Sequence[object], standalone: bool = False, prefix: str = "s"
    ) -> None:
        self.standalone, self._prefix = standalone, prefix
        self.sources: dict[Symbol, Callable[[Sequence[Any]], int]] = {}
        """Each symbol in use, with the function that finds its value in a call's arguments."""
        self.counts: list[Measured] = []
        """The symbols that get their values during a call."""
        self._translated: dict[sympy.Expr, Size] = {}
        self._arguments: dict[sympy.Symbol, Argument] = {}
        self._hints: dict[sympy.Symbol, int] = {}
        self._environment: Any = None
        self._checked: set[sympy.Expr] = set()
        self._products = _products_of_sizes(arguments)
        for place, value in _integers(arguments):
            if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol:
                self._environment = value.node.shape_env
                self._arguments.setdefault(value.node.expr, place)
                example = value.node.hint
                self._hints[value.node.expr] = _USUAL_SIZE if example is None else int(example)

    def size(self, value: int | torch.SymInt) -> Size:
        """Raises UnsupportedError for a size that depends on the contents of a tensor."""
        return self.translate(value.node.expr) if isinstance(value, torch.SymInt) else value

    def shape(self, values: Iterable[int | torch.SymInt]) -> Shape:
        return tuple(map(self.size, values))

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return *self.sources, *self.counts

    def knows(self, expression: sympy.Expr) -> bool:
        return all(s in self._arguments or s in self._translated for s in expression.free_symbols)

    def is_new(self, value: int | torch.SymInt) -> bool:
        """Whether it is a symbol for a size that depends on data, and has no value yet."""
        expression = value.node.expr if isinstance(value, torch.SymInt) else None
        return expression is not None and expression.is_Symbol and not self.knows(expression)

    def define(self, value: torch.SymInt, size: Size) -> None:
        self._environment, self._translated[value.node.expr] = value.node.shape_env, size

    def measured(self, value: torch.SymInt | None, most: Size | None) -> Measured:
        """A new symbol, which stands for `value` from now on."""
        low, high = 0, _LARGEST_SIZE
        if value is not None:
            environment: Any = value.node.shape_env
            bounds = environment.bound_sympy(value.node.expr)
            low, high = int(max(bounds.lower, -high)), int(min(bounds.upper, high))
        high = high if most is None else int(min(high, span(most)[1]))
        typical = min(max(_USUAL_SIZE if most is None else hint(most) // 2, low, 1), high)
        name = f"{self._prefix}_count{len(self.counts)}"
        self.counts.append(Measured(name, low, high, 1, typical, most))
        if value is not None:
            self.define(value, self.counts[-1])
        return self.counts[-1]

    def check_fit(self, value: torch.SymInt) -> None:
        """Have each call raise unless `value` fits in 64 bits. Python's integers do not wrap."""
        self._check_fit(value.node.expr)

    def _check_fit(self, expression: sympy.Expr) -> None:
        """A sum or a product that fits is right even if its parts wrap, so those need no check."""
        if not expression.free_symbols <= self._arguments.keys():
            return  # A size that depends on data is limited when it is measured.
        if expression not in self._checked and self._largest(expression) not in _INT64:
            self._checked.add(expression)
            if isinstance(self.translate(expression), Poly):
                self._declare(expression)

    def _largest(self, expression: sympy.Expr) -> int:
        """A bound on the magnitude. It spares ordinary sizes the check."""
        if expression.is_Integer:
            return abs(int(expression))
        factor, rest = expression.as_coeff_Mul()
        if factor.is_Integer and factor != 1:
            return abs(int(factor)) * self._largest(rest)
        bounds = self._environment.bound_sympy(expression)
        limits = [_LARGEST_SIZE] if expression in self._products else []
        if bounds.lower.is_Integer and bounds.upper.is_Integer:
            limits.append(max(-int(bounds.lower), int(bounds.upper)))
        if isinstance(expression, sympy.Add | sympy.Mul):
            combine = sum if expression.is_Add else math.prod
            limits.append(combine(map(self._largest, expression.args)))
        elif isinstance(expression, _WITHIN_OPERANDS):
            limits.append(max(map(self._largest, expression.args)))
        return min(limits, default=2**63)

    def translate(self, expression: sympy.Expr) -> Size:
        if expression not in self._translated:
            if not self.knows(expression):
                raise UnsupportedError("a size depends on data")
            spelt = self._spell(expression)
            self._translated[expression] = self._declare(expression) if spelt is None else spelt
        return self._translated[expression]

    def _spell(self, expression: sympy.Expr) -> Size | None:
        if expression.is_Integer:
            return int(expression)
        if not all(part.is_integer for part in expression.args):
            return None
        parts = [self.translate(part) for part in expression.args]
        if isinstance(expression, _WITHIN_OPERANDS):
            # An example that is too large tells that Python had better work out the whole, as
            # for a hash. An export has no Python.
            examples = (self._formula(x).at(*self._examples(x)) for x in expression.args)
            if not self.standalone and any(abs(x) > _LARGEST_SIZE for x in examples):
                return None
            for operand in expression.args:
                self._check_fit(operand)
        return combined(expression, parts)

    def _declare(self, expression: sympy.Expr) -> Symbol:
        """Symbols are numbered as they are met, since the cache is keyed by their names."""
        if not expression.free_symbols <= self._arguments.keys():
            raise UnsupportedError("a size depends on data, by more than integer arithmetic")
        formula, bounds = self._formula(expression), self._environment.bound_sympy(expression)
        divisors = (
            int(remainder.args[1])
            for remainder in self._environment.divisible
            if remainder.args[0] == expression and remainder.args[1].is_Integer
        )
        declared = symbol(
            f"{self._prefix}{len(self.sources)}",
            low=int(bounds.lower) if bounds.lower.is_Integer else -math.inf,
            high=int(bounds.upper) if bounds.upper.is_Integer else math.inf,
            multiple_of=math.lcm(*divisors),
            hint=formula.at(*self._examples(expression)),
        )
        self.sources[declared] = self._arguments.get(expression, formula)
        return declared

    def _formula(self, expression: sympy.Expr) -> Formula:
        used = expression.free_symbols
        return Formula(expression, {s: place for s, place in self._arguments.items() if s in used})

    def _examples(self, expression: sympy.Expr) -> list[int]:
        return [self._hints[variable] for variable in self._formula(expression).variables]


def combined(expression: sympy.Basic, parts: Sequence[Size]) -> Size | None:
    """The size that the expression is, given those that its operands are. None if it is none."""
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


def _products_of_sizes(arguments: Iterable[object]) -> set[sympy.Expr]:
    """Each product of dimensions of one tensor, and each stride and offset."""
    products: set[sympy.Expr] = set()
    for x in arguments:
        if isinstance(x, torch.Tensor) and x.layout is torch.strided:
            sizes, places = list[Any](x.shape), list[Any]([*x.stride(), x.storage_offset()])
            own = {sympy.S.One}
            for size in (n.node.expr for n in sizes if isinstance(n, torch.SymInt)):
                own |= {product * size for product in own}
            products |= own | {n.node.expr for n in places if isinstance(n, torch.SymInt)}
    return products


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
