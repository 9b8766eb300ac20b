"""A tile of a matrix product in one block: its sums, how they grow, and how they leave."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from docc.codegen.loops import Pointer, address_of, intrinsic
from docc.gpu.hardware import SHARED_BYTES, MatrixInstruction
from docc.gpu.kernels import wide
from docc.gpu.kernels.fragments import Fragments, LoadedFragments, Panel, sharers, steps_in_round
from docc.gpu.kernels.writer import Group, Writer
from docc.sdfg.dtypes import DType, uint32
from docc.sdfg.scalar import Expr, Memlet, cast, const, op
from docc.sdfg.symbolic import Axis, Size

_LONGEST_UNROLLED = 256
"""In instructions. More would not stay in the instruction cache."""
_ROW_GAP, _COLUMN_GAP = 8, 4
"""With these after each row of sums, or each column, a warp's stores meet in no bank. Lanes that
store whole vectors need a gap of one vector."""


class Arena:
    """A block's shared memory, which may hold other data after each barrier."""

    def __init__(self, writer: Writer, size: int) -> None:
        assert size <= SHARED_BYTES
        self._body = writer.body
        self._words = writer.body.array(uint32, size // uint32.bytes, "shared", "shared")

    def view(self, start: int, dtype: DType, name: str) -> Pointer:
        return self._body.pointer(self._words.moved(start // uint32.bytes), dtype, name)


@dataclass(frozen=True)
class BlockTile:
    """The results of one block, and how many warps share its rows and its columns."""

    rows: int
    columns: int
    warps: tuple[int, int]

    def passes(self, dtype: DType) -> int:
        """`Sums.drain` takes the rows of one warp at a time if all of them do not fit."""
        return 1 if self._padded(self.rows) * dtype.bytes <= SHARED_BYTES else self.warps[0]

    def drained_bytes(self, dtype: DType) -> int:
        return self._padded(self.rows // self.passes(dtype)) * dtype.bytes

    def _padded(self, rows: int) -> int:
        return max(rows * (self.columns + _ROW_GAP), (rows + _COLUMN_GAP) * self.columns)


class Sum(NamedTuple):
    row: Size
    column: Size
    value: Memlet
    own_row: Size
    """Which it is of the `own_rows` that this thread has sums of."""


class Sums:
    """A tile of sums, held in the registers of the block's warps."""

    def __init__(self, writer: Writer, instruction: MatrixInstruction, tile: BlockTile) -> None:
        self.writer, self.instruction, self.tile = writer, instruction, tile
        warp, self._lane = writer.thread // writer.gpu.warp, writer.thread % writer.gpu.warp
        height, width = tile.rows // tile.warps[0], tile.columns // tile.warps[1]
        self._band = warp // tile.warps[1]
        self._corner = self._band * height, warp % tile.warps[1] * width
        self._down, self._across = height // instruction.rows, width // instruction.columns
        self._places = instruction.c(self._lane)
        self._rows = list(dict.fromkeys(row for row, _ in self._places))
        runs = (n for n in (4, 2) if [*instruction.c(0)[:n]] == [(0, i) for i in range(n)])
        self._neighbours = next(runs, 1)
        self.dtype, self.own_rows = instruction.dtype.arithmetic, self._down * len(self._rows)
        count = self._down * self._across * len(self._places)
        self._sums = writer.body.array(self.dtype, count, "sums")
        with writer.body.loop(count, "unrolled") as n:
            writer.body.store(self._sums.at(n), const(0, self.dtype))

    def multiply(self, a: Panel | Sums, b: Panel) -> None:
        """Add a product. `a` may be the sums of another, if the instruction `takes_its_sums`."""
        body, instruction, lane = self.writer.body, self.instruction, self._lane
        kind = LoadedFragments if instruction.loads_fragments else Fragments
        rounds, steps = b.depth // b.chunk // sharers(instruction), steps_in_round(instruction)
        count = rounds * steps * self._down * self._across
        is_long = isinstance(a, Panel) and count > _LONGEST_UNROLLED

        with body.loop(rounds, "rolled" if is_long else "unrolled", "round") as turn:
            chunk = turn * sharers(instruction)
            columns = kind(body, b, instruction.b, lane, self._across)
            with body.loop(self._across, "unrolled", "across") as j:
                columns.read(j, self._corner[1] + j * instruction.columns, chunk)
            with body.loop(self._down, "unrolled", "down") as i:
                if isinstance(a, Panel):
                    rows = kind(body, a, instruction.a, lane, 1)
                    rows.read(0, self._corner[0] + i * instruction.rows, chunk)
                    registers = partial(rows.registers, 0)
                else:
                    registers = partial(a._as_operand, i, turn * steps)
                with body.loop(steps, "unrolled", "part") as step:
                    own = registers(step)
                    with body.loop(self._across, "unrolled", "across") as j:
                        self._issue(self._of(i, j), [*own, *columns.registers(j, step)])

    def each(self) -> Iterator[Sum]:
        """This thread's sums, within loops that are open while the caller writes code for them."""
        body, instruction = self.writer.body, self.instruction
        with (
            body.loop(self._down, "unrolled", "down") as i,
            body.loop(self._across, "unrolled", "across") as j,
        ):
            for n, (row, column) in enumerate(self._places):
                yield Sum(
                    self._corner[0] + i * instruction.rows + row,
                    self._corner[1] + j * instruction.columns + column,
                    self._of(i, j).at(n),
                    i * len(self._rows) + self._rows.index(row),
                )

    def along_row(self, combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
        """Combine the values of the lanes that share a row. No other warp may have sums of it."""
        assert self.tile.warps[1] == 1
        writer, layout = self.writer, self.instruction.c
        total = writer.body.variable(value, "total")
        for bit in range(writer.gpu.warp.bit_length() - 1):
            if layout(1 << bit)[0][0] == layout(0)[0][0]:
                writer.body.assign(total, combine(total, writer.shuffle(total, 1 << bit)))
        return total

    def drain(
        self,
        space: Pointer,
        corner: tuple[Size, Size],
        shape: Sequence[Size],
        store: Callable[[Size, Size, Expr, Axis], None],
        transposed: bool,
    ) -> None:
        """Hand on the sums that lie within `shape`, given that the tile starts at `corner`.

        They pass through `space`, which no thread may still be reading. Neighbouring threads can
        then write neighbouring results, and the epilogue's code is there only once.
        """
        writer, body, tile = self.writer, self.writer.body, self.tile
        passes = tile.passes(self.dtype)
        height = tile.rows // passes
        gap = wide.WIDTH if self._neighbours == wide.WIDTH else _ROW_GAP
        down, across = (1, height + _COLUMN_GAP) if transposed else (tile.columns + gap, 1)
        is_wide = not transposed and shape[1] % wide.WIDTH == 0
        lane = wide.lanes(wide.WIDTH if is_wide else 1)
        order = -1 if transposed else 1
        walk = (height, tile.columns // lane.extent)[::order]
        with body.loop(passes, "rolled", "pass") as turn:
            with body.when(op("eq", self._band if passes > 1 else 0, turn)):
                self._put(space.moved(-turn * height * down), down, across)
            writer.barrier()
            with writer.spread(walk, Group(writer.threads, writer.thread), "rolled") as at:
                r, c = at[::order]
                c = c * lane.extent
                row, column = corner[0] + turn * height + r, corner[1] + c
                with body.when(op("lt", row, shape[0]) & op("lt", column, shape[1])):
                    row = body.size(row, shape[0], "row")
                    column = body.size(column // lane.extent, shape[1] // lane.extent, "column")
                    within = wide.as_index(lane)
                    value = space.at(r * down + (c + within) * across)
                    store(row, column * lane.extent + within, value, lane)
            if passes > 1:
                writer.barrier()

    def _put(self, space: Pointer, down: int, across: int) -> None:
        """Several at once where a lane has neighbours."""
        width = self._neighbours if across == 1 else 1
        for n, each in enumerate(self.each()):
            if n % width == 0:
                target = space.at(each.row * down + each.column * across, width)
                self.writer.body.store(target, address_of(each.value).at(0, width))

    def _as_operand(self, i: Size, first: Size, step: Size) -> list[Expr]:
        count = len(self.instruction.a(0))
        if not self.instruction.dtype.is_half:
            return [self._of(i, 0).at((first + step) * count + n) for n in range(count)]
        sums = self._of(i, 0).moved((first + step) * 2 * count)
        halves = [cast(sums.at(n), self.instruction.dtype) for n in range(2 * count)]
        words = (
            intrinsic("docc_word_of", *halves[2 * n : 2 * n + 2], dtype=uint32)
            for n in range(count)
        )
        return [self.writer.body.let(word, "pair") for word in words]

    def _of(self, i: Size, j: Size) -> Pointer:
        return self._sums.moved((i * self._across + j) * len(self._places))

    def _issue(self, sums: Pointer, operands: Sequence[Expr]) -> None:
        if self.instruction.is_plain:
            self.writer.body.store(sums.at(0), op("fma", *operands, sums.at(0)))
        else:
            self.writer.body.call(f"docc_{self.instruction.name}", sums, *operands)
