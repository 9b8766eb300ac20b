"""The register tile for weights of 4 or 8 bits whose groups each have a step.

    for each group:
      sums = a @ (b + bias) - excess            in integers and in registers
      c += sums * a's step * b's step

Each lane of `b` is a word that holds the weights of several steps of the depth. The bias makes them
unsigned, as x86's instructions want one factor, and a shift and a mask then unpack them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from docc.codegen.body import Body
from docc.codegen.loops import Function, Pointer, intrinsic, splat
from docc.sdfg.dtypes import DType, bfloat16, boolean, float32, int8, int32, int64, uint8
from docc.sdfg.operations import GroupedMatmul
from docc.sdfg.scalar import Expr, Op, Var, const, index, op
from docc.sdfg.symbolic import Size, symbol
from docc_target_openmp.isa.dots import Dot
from docc_target_openmp.isa.microkernel import Tile, Walk, added, broadcast, operand_rows, prefetch

STEPS_AT_ONCE = 8
"""Of the depth. They fill one word of each lane with weights of four bits, or two with eight."""


@dataclass(frozen=True, repr=False)
class GroupedTile(Tile):
    dot: Dot
    group: int = 0
    bits: int = 0
    steps: DType = bfloat16

    @staticmethod
    def like(tile: Tile, product: GroupedMatmul, steps: DType) -> GroupedTile:
        assert tile.dot
        # Words that wait to be unpacked take registers too.
        rows = tile.rows - (tile.dot.words == 1 and product.bits < 8 * tile.dot.a.bytes)
        shape = tile.dtype, rows, tile.vectors, tile.lanes
        return GroupedTile(*shape, tile.dot, group=product.group, bits=product.bits, steps=steps)

    @property
    def bias(self) -> int:
        return 0 if self.dot.a is int8 and self.bits == 8 else 1 << self.bits - 1

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    def first_bit(self, k: Size) -> Size:
        """Of a word's `k`th weight. Those that are multiplied at once lie an element apart."""
        return k % self.dot.depth * 8 * self.dot.a.bytes + k // self.dot.depth * self.bits

    @property
    def step(self) -> int:
        return self.group

    @property
    def longest_turn(self) -> int:
        return self.group

    @property
    def line_bytes(self) -> int:
        return self.width * self.bits // 8

    @property
    def prefetch_interval(self) -> int:
        return STEPS_AT_ONCE

    def place(self, steps: Size) -> Size:
        return steps // self.per_word * self.width

    @property
    def row_type(self) -> DType:
        return int8 if self.dot.a is uint8 else self.dot.a

    @property
    def sum_type(self) -> DType:
        return float32

    def routine(self, height: int, walk: Walk) -> Function:
        return _routine(self, height)

    def __repr__(self) -> str:
        return f"{super().__repr__()}_int{self.bits}_by_{self.group}_{self.steps}"


@cache
def _routine(tile: GroupedTile, height: int) -> Function:
    """For one segment of one panel. The rows of `a_steps` and `excesses` have a stride each."""
    a, b, c = Pointer("a", 0, tile.row_type), Pointer("b", 0, int32), Pointer("c", 0, float32)
    offsets, ahead = Pointer("offsets", 0, int64), Pointer("ahead", 0, int32)
    a_steps, b_steps = Pointer("a_steps", 0, float32), Pointer("b_steps", 0, tile.steps)
    excesses, accumulate = Pointer("excesses", 0, int32), Var("accumulate", boolean)
    names = "segments", "gap", "depth", "stride", "pace", "panels", "pitch"
    segments, gap, depth, c_stride, pace, panels, pitch = map(symbol, names)
    steps_stride, excess_stride = symbol("steps_stride"), symbol("excess_stride")
    lanes, floats = tile.lanes, float32.vector(tile.lanes)
    places = [(r, v) for r in range(height) for v in range(tile.vectors)]
    totals = {(r, v): c.at(r * c_stride + v * lanes, lanes) for r, v in places}

    body = Body()
    with body.when(~accumulate):
        for total in totals.values():
            body.store(total, const(0, floats))
    starts = [body.size(offsets.at(r), symbol("any"), "start") for r in range(height)]
    rows = operand_rows(body, tile, starts, a, b)
    # Each row's place among the steps of `a`, and its first group among those of `b`.
    own = [(0, x // tile.group) if tile.is_turned else (r, 0) for r, x in enumerate(starts)]
    with body.loop(depth // tile.group, "rolled", "group") as g:
        lacking = [splat(-excesses.at(row * excess_stride + g), lanes) for row, _ in own]
        sums = {(r, v): body.variable(lacking[r], "sum") for r, v in places}
        with body.loop(tile.group // STEPS_AT_ONCE, "rolled", "part") as part:
            k = g * tile.group + part * STEPS_AT_ONCE
            prefetch(body, tile, ahead, index(k * pace), depth)
            here = [(row.moved(k), panel.moved(tile.place(k))) for row, panel in rows]
            _add_products(body, tile, here, sums)
        for (r, v), total in totals.items():
            row, first = own[r]
            stored = b_steps.at((first + g) * tile.width + v * lanes, lanes)
            of_b = Op("cast", (stored,), floats) if tile.steps is bfloat16 else stored
            factor = splat(a_steps.at(row * steps_stride + g), lanes) * of_b
            exact = intrinsic("docc_to_floats", sums[r, v], dtype=floats)
            body.store(total, op("fma", exact, factor, total))
    usual = a, offsets, segments, gap, depth, b, c, c_stride, accumulate, ahead, pace, panels, pitch
    parameters = *usual, a_steps, steps_stride, excesses, excess_stride, b_steps
    return body.function(f"multiply_{replace(tile, rows=height)}", parameters, "routine")


def _add_products(
    body: Body,
    tile: GroupedTile,
    rows: list[tuple[Pointer, Pointer]],
    sums: dict[tuple[int, int], Var],
) -> None:
    """For `STEPS_AT_ONCE` steps."""
    dot, lanes = tile.dot, tile.lanes
    # A weight's bits in each element of a word.
    mask = sum((1 << tile.bits) - 1 << 8 * dot.a.bytes * k for k in range(dot.depth))

    @cache
    def weights(b: Pointer, k: int, v: int) -> Expr:
        words: Expr = b.at(tile.place(k) + v * lanes, lanes)
        if tile.per_word > dot.depth:
            shift = tile.first_bit(k % tile.per_word)
            words = intrinsic("docc_bits_of", words, shift, mask, dtype=words.dtype)
        return body.let(words, "b")

    element = cache(lambda a: body.let(broadcast(tile, a), "a"))
    for first in range(0, STEPS_AT_ONCE, dot.depth * dot.words):
        steps = range(first, first + dot.depth * dot.words, dot.depth)
        for r, (row, panel) in enumerate(rows):
            elements = [element(row.moved(k)) for k in steps]
            for v in range(tile.vectors):
                line = [weights(panel, k, v) for k in steps]
                body.assign(sums[r, v], added(tile, line, elements, sums[r, v]))
