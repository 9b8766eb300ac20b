"""The tiled product for weights of four bits, and the order in which those are packed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from docc.codegen.loops import address_of
from docc.sdfg.dtypes import int32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.operations import GroupedMatmul
from docc.sdfg.scalar import Expr, cast, op
from docc.sdfg.symbolic import Size, coefficient
from docc_target_openmp.isa.microkernel import NIBBLES, Factors, Tile
from docc_target_openmp.kernels.gemm import TiledMatmul


@dataclass(frozen=True)
class TiledInt4Matmul(TiledMatmul):
    """`GroupedMatmul`, with `b` as `packed_nibbles` gives it and with its steps in panels."""

    def expand(self, graph: Graph, *operands: Field) -> Field:
        (a, words, a_steps, b_steps), width = operands, self.tile.width

        def weight(k: Size, n: Size) -> Expr:
            word = words.at(n // width, k // NIBBLES, n % width)
            return op("shr", op("shl", word, 28 - _first_bit(k % NIBBLES, self.tile)), 28)

        def step(g: Size, n: Size) -> Expr:
            return b_steps.at(n // width, g, n % width)

        b = Field.of((a.shape[1], self.columns), weight)
        steps = Field.of((a_steps.shape[1], self.columns), step)
        return GroupedMatmul(self.tile.group).expand(graph, a, b, a_steps, steps)

    def _factors(self, operands: Sequence[Field], row: Size, panel: Size, start: Size) -> Factors:
        (_, _, a, b), g = operands, start // self.tile.group
        stride = coefficient(address_of(a.value).offset, a.axes[0])
        assert stride is not None, "the plan gives the steps as plain rows"
        return Factors(address_of(a.at(row, g)), stride, address_of(b.at(panel, g, 0)))


def packed_nibbles(panels: Field, tile: Tile) -> Field:
    """[panel, depth, lane] as [panel, depth / 8, lane] of int32."""

    def word(panel: Size, w: Size, lane: Size) -> Expr:
        nibbles = (
            cast(panels.at(panel, w * NIBBLES + k, lane), int32) & 15 for k in range(NIBBLES)
        )
        placed = (op("shl", x, _first_bit(k, tile)) for k, x in enumerate(nibbles))
        return functools.reduce(operator.or_, placed)

    count, depth, width = panels.shape
    return Field.of((count, depth // NIBBLES, width), word)


def _first_bit(k: Size, tile: Tile) -> Size:
    """The weights that the dot instruction takes at once lie one in each element of its lane.

    So the same two shifts of every element unpack them all.
    """
    assert tile.dot
    return k % tile.dot.depth * 8 * tile.dot.a.bytes + k // tile.dot.depth * 4
