"""Finds declared sizes that satisfy some facts, by trying many at once.

It may miss some. Those are then refused when they come, since every call's conditions are checked.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import sympy

from docc.pytorch.exporting.declared import Declared, Point
from docc.runtime.tensors import Array

_BUDGETS = 1 << 12, 1 << 22
"""How many combinations are tried at first, and then: all of two sides up to 2048 pixels."""
_MOST_VALUES = 1 << 16

Facts = Collection[sympy.Basic]


def find_sizes(
    declared: Declared, wanted: sympy.Basic, given: Facts, excluded: Sequence[Facts], near: Point
) -> Point | None:
    """The nearest point where `wanted` and `given` hold, outside each of the `excluded` regions."""
    symbols = set(wanted.free_symbols)
    for fact in given:
        if isinstance(fact, sympy.Eq) and fact.free_symbols & symbols:
            symbols |= fact.free_symbols
    varied = [symbol for symbol in declared.variables if symbol in symbols]
    numbers = {abs(int(n)) for fact in (wanted, *given) for n in fact.atoms(sympy.Integer)}
    for budget in _BUDGETS if varied else ():
        count = min(round(budget ** (1 / len(varied))), _MOST_VALUES)
        axes = {s: _candidates(declared, s, count, {near[s], *numbers}) for s in varied}
        found = _satisfying(declared, wanted, given, excluded, near, axes)
        # A size of 0 or 1 is traced as a number, and so stands for no other.
        distance = sum(
            abs(np.log((x + 1) / (near[s] + 1))) + 100 * (x < 2) for s, x in found.items()
        )
        if np.size(distance):
            return {**near, **{s: int(x[np.argmin(distance)]) for s, x in found.items()}}
    return None


def _candidates(declared: Declared, symbol: sympy.Symbol, count: int, numbers: set[int]) -> Array:
    """The least values, and those around `numbers` and the powers of two."""
    low, high = declared.variables[symbol].low, min(declared.variables[symbol].high, 1 << 24)
    marks = [n for n in (*numbers, *(2**n for n in range(21)), int(high)) if n <= high + 1]
    values = np.union1d(np.arange(low, low + count), np.add.outer(marks, [-1, 0, 1]))
    return values[(low <= values) & (values <= high)]


def _satisfying(
    declared: Declared,
    wanted: sympy.Basic,
    given: Facts,
    excluded: Sequence[Facts],
    near: Point,
    axes: dict[sympy.Symbol, Array],
) -> dict[sympy.Symbol, Array]:
    points = dict(zip(axes, np.ix_(*axes.values()), strict=True))
    outside = [~sympy.And(*region, evaluate=False) for region in excluded]
    for fact in (wanted, *given, *outside):
        holds, *values = np.broadcast_arrays(
            declared.formulas.holds(fact, {**near, **points}), *points.values()
        )
        points = {symbol: x[holds] for symbol, x in zip(points, values, strict=True)}
    return points
