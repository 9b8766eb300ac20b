"""Finds the patches that Winograd's method must leave to a direct convolution.

The method mixes all pixels of a patch, and relies on those outside an output's window to cancel.
They do so only up to rounding. A NaN or an infinity never cancels, and a value such as -9999 among
ordinary ones leaves an error that is large beside the outputs which do not read it.

So the patch's energy, the sum of its squares, is compared with that of each window. Measuring
every window would take too long, but the windows of 2 x 2 outputs have 2 x 2 pixels in common,
their core. A patch of F(4 x 4) has four cores, and one of F(2 x 2) has one:

    . . . . . .
    . 0 0 1 1 .
    . 0 0 1 1 .
    . 2 2 3 3 .
    . 2 2 3 3 .
    . . . . . .
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from functools import reduce as fold

from docc.codegen.body import Body
from docc.codegen.loops import Pointer
from docc.sdfg.dtypes import float32
from docc.sdfg.nodes import Field
from docc.sdfg.scalar import Expr, all_of, const, fresh_axes, op, reduce
from docc.sdfg.symbolic import Size
from docc_target_openmp.kernels.reductions import fold_lanes

_LARGEST_RATIO = 1024
"""Of a patch's energy to a core's. On even data it is 4 or 9, and errors grow with its root."""


def channel_gains(weights: Field) -> Field:
    """The energy of each input channel's weights, which tells how much its pixels matter."""
    groups, *window, channels, columns = weights.shape

    def element(g: Size, c: Size) -> Expr:
        o, *tap = axes = fresh_axes([columns, *window])
        return reduce("add", axes, weights.at(g, *tap, c, o) * weights.at(g, *tap, c, o))

    return Field.of([groups, channels], element)


def parts(m: int) -> int:
    """A patch consists of its cores, and then the rim around them."""
    return (m // 2) ** 2 + 1


class Energies:
    """Adds up the energy of each part of a patch, one vector of channels after another."""

    def __init__(self, body: Body, m: int, lanes: int) -> None:
        self._body, self._m, self._lanes = body, m, lanes
        zero = const(0, float32.vector(lanes))
        self._totals = [body.variable(zero, "energy") for _ in range(parts(m))]

    def include(self, x: int, column: Sequence[Expr], gains: Expr) -> None:
        """One vector of channels, of each pixel in a column of the patch."""
        m, squares = self._m, dict[int, Expr]()
        for y, pixel in enumerate(column):
            part = (y - 1) // 2 * (m // 2) + (x - 1) // 2 if 0 < y <= m and 0 < x <= m else -1
            squares[part] = (
                op("fma", pixel, pixel, squares[part]) if part in squares else pixel * pixel
            )
        for part, total in squares.items():
            self._body.assign(self._totals[part], op("fma", total, gains, self._totals[part]))

    def store(self, target: Pointer) -> None:
        body, lanes = self._body, self._lanes
        for part, total in enumerate(self._totals):
            partial = body.array(float32, lanes, "partial")
            body.store(partial.at(0, lanes), total)
            body.store(target.at(part), fold_lanes(body, "add", partial, lanes))


def has_outlier(m: int, energies: Pointer, tall: Size, wide: Size) -> Expr:
    """For a patch of which `tall` x `wide` outputs lie within the result."""
    least = fold(operator.add, map(energies.at, range(parts(m)))) * (1 / _LARGEST_RATIO)
    corners = itertools.product(range(0, m, 2), repeat=2)
    # The difference fails the test for an energy that is NaN or infinite, too.
    return ~all_of(
        (energies.at(core) - least >= 0) | op("le", tall, y) | op("le", wide, x)
        for core, (y, x) in enumerate(corners)
    )
