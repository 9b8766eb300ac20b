"""How sizes follow from the shapes of the inputs. native/tensors.c evaluates these."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from docc.sdfg.symbolic import Extreme, Poly, Quotient, Remainder, Size, Symbol

Value: TypeAlias = "int | float | Dimension | Formula"

_INFIX = {
    **{"or": ("or", 1), "and": ("and", 2)},
    **{"eq": ("==", 3), "ne": ("!=", 3), "lt": ("<", 3), "le": ("<=", 3)},
    **{"add": ("+", 4), "mul": ("*", 5), "div": ("/", 5), "floordiv": ("//", 5), "mod": ("%", 5)},
}
"""With their precedence. The other operations: pow, min, max, floor, ceil, trunc, round and not."""


@dataclass(frozen=True)
class Dimension:
    """A dynamic size. One input shows it: `shape[axis] == scale * size + offset`."""

    name: str
    input: int
    axis: int
    scale: int = 1
    offset: int = 0

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Formula:
    """One operation, with Python's meaning, on one or two values."""

    operation: str
    operands: tuple[Value, ...]

    @staticmethod
    def of(operation: str, *operands: Value) -> Value:
        """More than two operands are combined from the left."""
        if len(operands) == 1:
            return Formula(operation, operands)
        return reduce(lambda a, b: Formula(operation, (a, b)), operands)

    def __str__(self) -> str:
        if self.operation not in _INFIX:
            return f"{self.operation}({', '.join(map(str, self.operands))})"
        sign, precedence = _INFIX[self.operation]
        left, right = self.operands
        if sign == "+" and isinstance(right, int) and right < 0:
            sign, right = "-", -right
        return f"{_within(left, precedence)} {sign} {_within(right, precedence + 1)}"


def _within(value: Value, precedence: int) -> str:
    loose = isinstance(value, Formula) and _INFIX.get(value.operation, ("", 9))[1] < precedence
    return f"({value})" if loose else str(value)


def formula_of(size: Size, symbols: Mapping[Symbol, Value]) -> Value:
    def combined(operation: str, *parts: Size) -> Value:
        values = [formula_of(part, symbols) for part in parts]
        return Formula.of(operation, *values) if len(values) > 1 else values[0]

    match size:
        case int():
            return size
        case Symbol():
            return symbols[size]
        case Quotient() | Remainder():
            return combined("floordiv" if isinstance(size, Quotient) else "mod", *size.parts)
        case Extreme():
            return combined(size.kind, *size.parts)
    assert isinstance(size, Poly)
    products = [
        combined("mul", *([c] if c != 1 or not product else []), *product)
        for product, c in size.summands
    ]
    return Formula.of("add", *products) if len(products) > 1 else products[0]
