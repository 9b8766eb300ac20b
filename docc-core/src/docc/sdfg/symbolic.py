"""Symbolic integers: the sizes of containers and the indices into them.

    Size = int | Atom | Poly                     a static size is a plain int
    Poly = sum of coefficient * product of atoms
    Atom = Symbol | Axis | Quotient | Remainder | Extreme

They mean what Python's integers mean: nothing overflows, and `//` and `%` round down. Divisors
are positive. Arithmetic always yields a normal form, so `==` tells whether two sizes are written
alike; `at_most` tells what the bounds prove.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from docc.sdfg.terms import Term, Visit, free, remembered

Size: TypeAlias = "int | Sym"
Product: TypeAlias = "tuple[Atom, ...]"
Span: TypeAlias = tuple[float, float]


class Sym(Term):
    """An integer that is not known until run time."""

    @property
    def span(self) -> Span:
        """The least and the greatest value, which may be infinite."""
        raise NotImplementedError

    def compute(self, value_of: Callable[[Any], Any]) -> Any:
        """The value, given a function that evaluates parts (to integers or arrays of them)."""
        raise NotImplementedError

    def __add__(self, other: Size) -> Size:
        return _sum(self, other)

    @remembered
    def __mul__(self, other: Size) -> Size:
        result: dict[Product, int] = {}
        for left, a in terms(self).items():
            for right, b in terms(other).items():
                product = tuple(sorted(left + right, key=str)) if left and right else left + right
                result[product] = result.get(product, 0) + a * b
        return _from_terms(result)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return _divide(other, self)[1]

    def __repr__(self) -> str:
        return str(self)


class Atom(Sym):
    """A factor that arithmetic does not look into."""

    def limits(self) -> tuple[Size | None, Size | None]:
        """Inclusive bounds in terms of other sizes, where those say more than `span`."""
        return None, None

    @cached_property
    def varies(self) -> bool:
        """Whether the value can change within one call."""
        return any(isinstance(variable, Axis) for variable in self.free)


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Atom):
    """A size or an integer argument, fixed for one call. `hint` steers tuning, never legality."""

    name: str
    low: float
    high: float
    multiple_of: int
    hint: int

    @property
    def span(self) -> Span:
        return self.low, self.high

    @cached_property
    def free(self) -> frozenset[Term]:
        return frozenset([self])

    def __str__(self) -> str:
        return self.name


def symbol(
    name: str, low: float = 1, high: float = math.inf, multiple_of: int = 1, hint: int = 64
) -> Symbol:
    return Symbol(name, low, high, multiple_of, hint)


@dataclass(frozen=True, eq=False, repr=False)
class Axis(Atom):
    """A variable that takes the values 0 to `extent - 1`."""

    name: str
    extent: Size

    @property
    def parts(self) -> tuple[Size]:
        return (self.extent,)

    def rebuilt(self, visit: Visit) -> Axis:
        return Axis(self.name, visit(self.extent))

    @cached_property
    def span(self) -> Span:
        return 0, max(span(self.extent)[1] - 1, 0)

    def limits(self) -> tuple[Size, Size]:
        return 0, self.extent - 1

    @cached_property
    def free(self) -> frozenset[Term]:
        return free(self.extent) | {self}

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Division(Atom):
    dividend: Size
    divisor: Size

    @property
    def parts(self) -> tuple[Size, Size]:
        return self.dividend, self.divisor

    def rebuilt(self, visit: Visit) -> Any:
        return self.compute(visit)

    def _spelt(self, operator: str) -> str:
        left, right = (f"({part})" if isinstance(part, Poly) else part for part in self.parts)
        return f"({left} {operator} {right})"


class Quotient(Division):
    """`dividend // divisor`, rounded down."""

    def compute(self, value_of: Callable[[Any], Any]) -> Any:
        return value_of(self.dividend) // value_of(self.divisor)

    @cached_property
    def span(self) -> Span:
        low, high = span(self.dividend)
        least, most = (max(bound, 1) for bound in span(self.divisor))
        return _floor(low, most if low >= 0 else least), _floor(high, least if high >= 0 else most)

    def limits(self) -> tuple[Size | None, Size | None]:
        if _varies(self.divisor):
            return None, None
        low, high = (_extreme(self.dividend, upper) for upper in (False, True))
        return (
            None if low is None else low // self.divisor,
            None if high is None else high // self.divisor,
        )

    def __str__(self) -> str:
        return self._spelt("//")


class Remainder(Division):
    """`dividend % divisor`, which is never negative."""

    def compute(self, value_of: Callable[[Any], Any]) -> Any:
        return value_of(self.dividend) % value_of(self.divisor)

    @cached_property
    def span(self) -> Span:
        return 0, max(span(self.divisor)[1] - 1, 0)

    def limits(self) -> tuple[Size, Size]:
        return 0, self.divisor - 1

    def __str__(self) -> str:
        return self._spelt("%")


@dataclass(frozen=True, eq=False, repr=False)
class Extreme(Atom):
    """The smaller ("min") or the larger ("max") of two sizes."""

    kind: str
    left: Size
    right: Size

    @property
    def parts(self) -> tuple[Size, Size]:
        return self.left, self.right

    def rebuilt(self, visit: Visit) -> Size:
        return (smaller if self.kind == "min" else larger)(visit(self.left), visit(self.right))

    def compute(self, value_of: Callable[[Any], Any]) -> Any:
        left, right = value_of(self.left), value_of(self.right)
        return left + (right - left) * (right < left if self.kind == "min" else right > left)

    @cached_property
    def span(self) -> Span:
        pick = min if self.kind == "min" else max
        (a, b), (c, d) = span(self.left), span(self.right)
        return pick(a, c), pick(b, d)

    def limits(self) -> tuple[Size | None, Size | None]:
        steady = self.right if _varies(self.left) else self.left
        return (None, steady) if self.kind == "min" else (steady, None)

    def __str__(self) -> str:
        return f"{self.kind}({self.left}, {self.right})"


@dataclass(frozen=True, eq=False, repr=False)
class Poly(Sym):
    """A sum of products with their coefficients, in a fixed order."""

    summands: tuple[tuple[Product, int], ...]

    @cached_property
    def parts(self) -> tuple[Atom, ...]:
        return tuple(atom for product, _ in self.summands for atom in product)

    def rebuilt(self, visit: Visit) -> Size:
        return total(math.prod(map(visit, product), start=c) for product, c in self.summands)

    def compute(self, value_of: Callable[[Any], Any]) -> Any:
        return sum(math.prod(map(value_of, product), start=c) for product, c in self.summands)

    @cached_property
    def span(self) -> Span:
        spans = [_product_span(product, c) for product, c in self.summands]
        return sum(low for low, _ in spans), sum(high for _, high in spans)

    def spelt(self, spell: Callable[[Any], str]) -> str:
        text = ""
        for product, c in self.summands:
            factors = [
                *map(spell, product),
                *([spell(abs(c))] if abs(c) != 1 or not product else []),
            ]
            text += (" - " if c < 0 else " + ") + " * ".join(factors)
        return text[3:] if text.startswith(" + ") else "-" + text[3:]

    @remembered
    def __str__(self) -> str:
        return self.spelt(str)


def terms(size: Size) -> dict[Product, int]:
    """Each product of atoms with its coefficient. The constant belongs to the empty product."""
    if isinstance(size, Poly):
        return dict(size.summands)
    if isinstance(size, Atom):
        return {(size,): 1}
    assert isinstance(size, int), f"{size!r} is not a size"
    return {(): int(size)} if size else {}


def _from_terms(summands: Mapping[Product, int]) -> Size:
    kept = [(product, c) for product, c in summands.items() if c]
    if not kept:
        return 0
    if len(kept) == 1:
        product, c = kept[0]
        if not product or (len(product) == 1 and c == 1):
            return product[0] if product else c
    kept.sort(key=lambda item: (not item[0], item[1] < 0, -abs(item[1]), [*map(str, item[0])]))
    return Poly(tuple(kept))


def total(sizes: Iterable[Size]) -> Size:
    return _sum(*sizes)


@remembered
def _sum(*sizes: Size) -> Size:
    result: dict[Product, int] = {}
    for size in sizes:
        for product, c in terms(size).items():
            result[product] = result.get(product, 0) + c
    return _from_terms(result)


def volume(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


def smaller(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else Extreme("min", *sorted((a, b), key=str))


def larger(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else Extreme("max", *sorted((a, b), key=str))


def evaluate(size: Size, values: Mapping[Any, Any]) -> Any:
    """The value of `size`, given those of its variables."""
    if isinstance(size, int):
        return size
    if isinstance(size, Symbol | Axis):
        return values[size]
    return size.compute(lambda part: evaluate(part, values))


@remembered
def hint(size: Size) -> int:
    """A typical value, for cost models."""
    typical = {v: v.hint if isinstance(v, Symbol) else 0 for v in free(size)}
    return int(evaluate(size, typical))


@remembered
def coefficient(size: Size, axis: Axis) -> Size | None:
    """How much `size` grows with each step of `axis`; None if that is not one amount."""
    step: dict[Product, int] = {}
    for product, c in terms(size).items():
        others = tuple(atom for atom in product if atom is not axis)
        if len(others) < len(product) - 1 or any(axis in atom.free for atom in others):
            return None
        if len(others) < len(product):
            if any(atom.varies for atom in others):
                return None
            step[others] = c
    return _from_terms(step)


# Bounds


def span(size: Size) -> Span:
    return (size, size) if isinstance(size, int) else size.span


@remembered
def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` is certain. False means unknown."""
    gap = b - a
    low, high = span(gap)
    if low >= 0 or high < 0:
        return low >= 0
    least = _extreme(gap, upper=False)
    return least is not None and (span(least)[0] >= 0 or _grows_from_zero(least))


def _grows_from_zero(size: Size) -> bool:
    """Count each atom from its least value: `b * s - s` has no negative term once `b = 1 + b'`."""
    atoms = {atom for product in terms(size) for atom in product}
    if any(math.isinf(atom.span[0]) for atom in atoms):
        return False
    shifted = total(
        c * volume(atom + int(atom.span[0]) for atom in product)
        for product, c in terms(size).items()
    )
    return all(c >= 0 for c in terms(shifted).values())


def _extreme(size: Size, upper: bool) -> Size | None:
    """A bound of `size` that holds for all values of its axes."""
    summands = []
    for product, c in terms(size).items():
        if len(product) > 1 and any(atom.span[0] < 0 for atom in product):
            return None
        factors: list[Size] = [c]
        for atom in product:
            bound = _atom_extreme(atom, upper == (c > 0)) if atom.varies else atom
            if bound is None or (len(product) > 1 and span(bound)[0] < 0 and upper != (c > 0)):
                return None
            factors.append(bound)
        summands.append(volume(factors))
    return total(summands)


def _atom_extreme(atom: Atom, upper: bool) -> Size | None:
    limit = atom.limits()[upper]
    if limit is not None:
        return _extreme(limit, upper)
    return None if math.isinf(atom.span[upper]) else int(atom.span[upper])


def _varies(size: Size) -> bool:
    return any(atom.varies for product in terms(size) for atom in product)


def _product_span(product: Product, c: int) -> Span:
    low: float = c
    high: float = c
    for atom in product:
        corners = [a * b if a and b else 0 for a in (low, high) for b in atom.span]
        low, high = min(corners), max(corners)
    return low, high


def _floor(a: float, b: float) -> float:
    if math.isinf(a):
        return a
    return (0 if a >= 0 else -1) if math.isinf(b) else a // b


# Division


@remembered
def _divide(a: Size, b: Size) -> tuple[Size, Size]:
    """`a // b` and `a % b`, with as little as possible left under the operators."""
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    whole, rest = _split_multiples(a, b)
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, b)):
        return whole, rest
    if isinstance(b, int):
        low, high = span(rest)
        if math.isfinite(high - low) and low // b == high // b:
            return whole + int(low // b), rest - int(low // b) * b
        if isinstance(rest, Symbol) and rest.multiple_of % b == 0:
            return whole + Quotient(rest, b), 0
    # (4 * i + j) // 8 is i // 2 when 0 <= j < 4.
    for factor in _shared_factors(rest, b):
        coarse, fine = _split_multiples(rest, factor)
        if at_most(0, fine) and at_most(fine + 1, factor):
            quotient, remainder = _divide(coarse, _split_multiples(b, factor)[0])
            return whole + quotient, remainder * factor + fine
    if isinstance(rest, Quotient):
        return whole + rest.dividend // (rest.divisor * b), Remainder(rest, b)
    if isinstance(rest, Remainder):
        times, left_over = _split_multiples(rest.divisor, b)
        if left_over == 0:
            return whole + rest.dividend // b % times, rest.dividend % b
    return whole + Quotient(rest, b), Remainder(rest, b)


def _split_multiples(a: Size, b: Size) -> tuple[Size, Size]:
    """`whole` and `rest` such that `a == whole * b + rest`, by long division."""
    divisor = terms(b)
    if not divisor:
        return 0, a
    lead = max(divisor, key=lambda product: (len(product), [*map(str, product)]))
    whole: dict[Product, int] = {}
    for product, c in terms(a).items():
        cofactor = _without(product, lead)
        if cofactor is not None and (c % divisor[lead] == 0 or not product):
            whole[cofactor] = c // divisor[lead]
    quotient = _from_terms(whole)
    rest = a - quotient * b
    simpler = len(divisor) == 1 or len(terms(rest)) < len(terms(a))
    return (quotient, rest) if simpler else (0, a)


def _without(product: Product, factors: Product) -> Product | None:
    left = list(product)
    for atom in factors:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def _shared_factors(a: Size, b: Size) -> list[Size]:
    """The positive factors of `b` that some term of `a` has too, largest first."""
    divisor = terms(b)
    content = math.gcd(*divisor.values())
    atoms = next(iter(divisor)) if len(divisor) == 1 else ()
    factors = {
        math.gcd(c, content) * volume({x for x in product if x in atoms and x.span[0] >= 1})
        for product, c in terms(a).items()
        if product
    }
    return sorted(factors - {1, b}, key=lambda factor: (-hint(factor), str(factor)))
