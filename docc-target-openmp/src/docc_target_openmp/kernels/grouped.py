"""The tiled product for weights in groups, and the order in which those are packed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from docc.codegen.loops import Pointer, address_of
from docc.sdfg.dtypes import int8, int32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.operations import GroupedMatmul
from docc.sdfg.scalar import Expr, cast, op
from docc.sdfg.symbolic import Size, coefficient
from docc_target_openmp.isa.grouped import GroupedTile
from docc_target_openmp.kernels.depth import Depth
from docc_target_openmp.kernels.gemm import TiledMatmul
from docc_target_openmp.writer import Writer


@dataclass(frozen=True)
class TiledGroupedMatmul(TiledMatmul):
    """`GroupedMatmul`, with `b` as `packed_words` gives it and with its steps in panels.

    A last operand has the shape of `a`'s steps: the sum of each group, times the tile's bias.
    """

    tile: GroupedTile

    def expand(self, graph: Graph, *operands: Field) -> Field:
        (a, words, a_steps, b_steps, _), tile = operands, self.tile

        def weight(k: Size, n: Size) -> Expr:
            word = words.at(n // tile.width, k // tile.per_word, n % tile.width)
            biased = op("shr", word, tile.first_bit(k % tile.per_word)) & (1 << tile.bits) - 1
            return cast(biased - tile.bias, int8)

        def step(g: Size, n: Size) -> Expr:
            return b_steps.at(n // tile.width, g, n % tile.width)

        b = Field.of((a.shape[1], self.columns), weight)
        steps = Field.of((a_steps.shape[1], self.columns), step)
        return GroupedMatmul(tile.group, tile.bits).expand(graph, a, b, a_steps, steps)

    def _band(self, writer: Writer, depth: Depth, panels: Size, cycles: Size) -> int:
        return 1

    def _extras(
        self, operands: Sequence[Field], row: Size, panel: Size, start: Size
    ) -> tuple[Pointer | Size, ...]:
        (_, _, a_steps, b_steps, excesses), g = operands, start // self.tile.group

        def rows_of(x: Field) -> tuple[Pointer, Size]:
            stride = coefficient(address_of(x.value).offset, x.axes[0])
            assert stride is not None, "the plan gives plain rows"
            return address_of(x.at(row, g)), stride

        return *rows_of(a_steps), *rows_of(excesses), address_of(b_steps.at(panel, g, 0))


def packed_words(panels: Field, tile: GroupedTile) -> Field:
    """[panel, depth, lane] as [panel, word, lane] of int32."""

    def word(panel: Size, w: Size, lane: Size) -> Expr:
        def placed(k: int) -> Expr:
            biased = cast(panels.at(panel, w * tile.per_word + k, lane), int32) + tile.bias
            return op("shl", biased & (1 << tile.bits) - 1, tile.first_bit(k))

        return functools.reduce(operator.or_, map(placed, range(tile.per_word)))

    count, depth, width = panels.shape
    return Field.of((count, depth // tile.per_word, width), word)
