"""Sizes that depend on data, such as how many elements a mask picks.

A `Measure` node gives such a symbol its value in the middle of a call. Memory is set aside before
the call, for the most that the size can be.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from docc.errors import UnsupportedError
from docc.sdfg.symbolic import (
    Atom,
    Extreme,
    Quotient,
    Remainder,
    Size,
    Symbol,
    larger,
    smaller,
    span,
    terms,
    total,
    volume,
)
from docc.sdfg.terms import free

UNLIMITED = "a size depends on data, and nothing says how large it can be"
STATE_A_LIMIT = "State that in the model, as in torch._check(n <= 100)."


@dataclass(frozen=True, eq=False, repr=False)
class Measured(Symbol):
    most: Size | None
    """In the symbols that a call is given. None if nothing but `high` limits it."""


def depends_on_data(*sizes: object) -> bool:
    return any(isinstance(variable, Measured) for size in sizes for variable in free(size))


def upper_bound(size: Size) -> Size:
    """A size that is known before the call, and is never less."""
    if (found := _bound(size, upper=True)) is None:
        raise UnsupportedError(f"{UNLIMITED}. {STATE_A_LIMIT}")
    return found


def _bound(size: Size, upper: bool) -> Size | None:
    if not depends_on_data(size):
        return size
    summands = []
    for product, c in terms(size).items():
        if len(product) > 1 and any(span(atom)[0] < 0 for atom in product):
            return None
        factors = [_atom_bound(atom, upper == (c > 0)) for atom in product]
        if None in factors:
            return None
        summands.append(c * volume(factor for factor in factors if factor is not None))
    return total(summands)


def _atom_bound(atom: Atom, upper: bool) -> Size | None:
    match atom:
        case _ if not depends_on_data(atom):
            return atom
        case Measured():
            return atom.most if upper else int(atom.low) if math.isfinite(atom.low) else None
        case Quotient(dividend, divisor) if not depends_on_data(divisor):
            return None if (end := _bound(dividend, upper)) is None else end // divisor
        case Quotient(dividend) if span(dividend)[0] >= 0:
            return _bound(dividend, upper) if upper else 0
        case Remainder(_, divisor):
            return _bound(divisor - 1, upper) if upper else 0
        case Extreme(kind, left, right):
            ends = [end for end in (_bound(left, upper), _bound(right, upper)) if end is not None]
            if len(ends) == 2:
                return (smaller if kind == "min" else larger)(*ends)
            # Either side limits a minimum from above, and a maximum from below.
            return ends[0] if ends and upper == (kind == "min") else None
    return None
