"""The three steps of a matrix product in one block: fetch, multiply and drain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from docc.codegen.loops import Pointer
from docc.gpu.hardware import SHARED_BYTES, MatrixInstruction
from docc.gpu.kernels import wide
from docc.gpu.kernels.fragments import (
    CHUNKS,
    Fragments,
    LoadedFragments,
    Panels,
    sharers,
    steps_in_round,
)
from docc.gpu.kernels.writer import Group, Writer
from docc.sdfg.dtypes import DType, uint32
from docc.sdfg.nodes import Field
from docc.sdfg.reindex import recombined, stride
from docc.sdfg.scalar import Expr, Op, cast, const, guarded, memlets, op
from docc.sdfg.symbolic import Axis, Division, Extreme, Size, smaller, span
from docc.sdfg.terms import Term, Visit, free, rewrite, substitute

_LONGEST_UNROLLED = 256
"""In instructions. More would not stay in the instruction cache."""


class Arena:
    """A block's shared memory, which may hold other data after each barrier."""

    def __init__(self, writer: Writer, size: int) -> None:
        assert size <= SHARED_BYTES
        self._body = writer.body
        self._words = writer.body.array(uint32, size // uint32.bytes, "shared", "shared")

    def view(self, start: int, dtype: DType, name: str) -> Pointer:
        return self._body.pointer(self._words.moved(start // uint32.bytes), dtype, name)


class Fetch:
    """Moves windows of a matrix [line, depth] through registers into panels.

    The window of a step starts at `corner(step)`. Past the matrix's depth it holds zeros. Past the
    last line it repeats that one, for results that nobody will store.
    """

    def __init__(
        self,
        writer: Writer,
        panels: Panels,
        matrix: Field,
        corner: Callable[[Size], tuple[Size, Size]],
        steps: Size,
    ) -> None:
        self.writer, self.panels, self._step = writer, panels, Axis("step", steps)
        self._lane, chunks = wide.lanes(panels.chunk), panels.count * CHUNKS
        (lines, depth), (first, start) = matrix.shape, corner(self._step)
        along = _is_along_depth(matrix)
        self._parts: list[tuple[Expr, Size, Expr]] = []
        for base in range(0, panels.lines * chunks, writer.threads):
            item = base + writer.thread
            inner = chunks if along else panels.lines
            line, chunk = (item // inner, item % inner)[:: 1 if along else -1]
            k = start + chunk * panels.chunk
            inside = op("lt", k if depth % panels.chunk == 0 else k + self._lane, depth)
            value = recombined(matrix.at(smaller(first + line, lines - 1), k + self._lane))
            value = cast(guarded(self._with_steady_parts(value), inside), panels.instruction.dtype)
            wanted = op("lt", item, panels.lines * chunks)
            self._parts.append((wanted, panels.offset(line, chunk), value))
        self._held = writer.body.array(
            panels.instruction.dtype, len(self._parts) * panels.chunk, "held"
        )

    def load(self, step: Size) -> None:
        body, chunk = self.writer.body, self.panels.chunk
        for n, (wanted, _, value) in enumerate(self._parts):
            with body.when(wanted):
                vector = wide.as_vector(body, substitute(value, {self._step: step}), self._lane)
                body.store(self._held.at(n * chunk, chunk), vector)

    def store(self, target: Pointer) -> None:
        """Separate from `load`, so that other work can run while the loads are under way."""
        body, lane = self.writer.body, self._lane
        for n, (wanted, offset, _) in enumerate(self._parts):
            value = rounded(self.panels.instruction, self._held.at(n * lane.extent + lane))
            with body.when(wanted):
                wide.store(body, target.at(offset + lane), value, lane)

    def _with_steady_parts(self, value: Expr) -> Expr:
        """Do the divisions that are the same for every step now, and once."""
        moving = self._step, self._lane

        def rule(term: Term, visit: Visit) -> Size | None:
            if isinstance(term, Division | Extreme) and term.free.isdisjoint(moving):
                highest = term.limits()[1]
                if highest is not None and span(term)[0] >= 0 and term.varies:
                    return self.writer.body.size(term, highest + 1, "at")
            return None

        return rewrite(value, rule)


def rounded(instruction: MatrixInstruction, value: Expr) -> Expr:
    return Op(instruction.rounding, (value,), value.dtype) if instruction.rounding else value


def _is_along_depth(matrix: Field) -> bool:
    """Whether neighbouring chunks of a line lie closer in memory than neighbouring lines."""
    for access in memlets(matrix.value):
        (offset,) = access.indices
        if all(axis in free(offset) for axis in matrix.axes):
            across, along = (stride(offset, axis) for axis in matrix.axes)
            return along <= across
    return True


@dataclass(frozen=True)
class BlockTile:
    """The results of one block, and how many warps share its rows and its columns."""

    rows: int
    columns: int
    warps: tuple[int, int]

    def passes(self, dtype: DType) -> int:
        """`Sums.drain` takes the rows of one warp at a time if all of them do not fit."""
        return 1 if self.rows * (self.columns + 8) * dtype.bytes <= SHARED_BYTES else self.warps[0]

    def drained_bytes(self, dtype: DType) -> int:
        return self.rows // self.passes(dtype) * (self.columns + 8) * dtype.bytes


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
        self.dtype = instruction.dtype.arithmetic
        count = self._down * self._across * len(self._places)
        self._sums = writer.body.array(self.dtype, count, "sums")
        with writer.body.loop(count, "unrolled") as n:
            writer.body.store(self._sums.at(n), const(0, self.dtype))

    def multiply(self, a: Pointer, a_panels: Panels, b: Pointer, b_panels: Panels) -> None:
        """Add the product of two operands in shared memory."""
        body, instruction, lane = self.writer.body, self.instruction, self._lane
        kind = LoadedFragments if instruction.loads_fragments else Fragments
        rounds, steps = a_panels.count * CHUNKS // sharers(instruction), steps_in_round(instruction)
        is_long = rounds * steps * self._down * self._across > _LONGEST_UNROLLED

        with body.loop(rounds, "rolled" if is_long else "unrolled", "round") as turn:
            chunk = turn * sharers(instruction)
            columns = kind(body, b_panels, instruction.b, lane, self._across)
            with body.loop(self._across, "unrolled", "across") as j:
                columns.read(j, b, self._corner[1] + j * instruction.columns, chunk)
            with body.loop(self._down, "unrolled", "down") as i:
                rows = kind(body, a_panels, instruction.a, lane, 1)
                rows.read(0, a, self._corner[0] + i * instruction.rows, chunk)
                with (
                    body.loop(steps, "unrolled", "part") as step,
                    body.loop(self._across, "unrolled", "across") as j,
                ):
                    operands = [*rows.registers(0, step), *columns.registers(j, step)]
                    self._issue(self._of(i, j), operands)

    def update(self, change: Callable[[Size, Size, Expr], Expr | None]) -> None:
        """Call `change(row, column, sum)` for this thread's sums. What it gives replaces them."""
        body, instruction = self.writer.body, self.instruction
        with (
            body.loop(self._down, "unrolled", "down") as i,
            body.loop(self._across, "unrolled", "across") as j,
        ):
            for n, (row, column) in enumerate(self._places):
                row = self._corner[0] + i * instruction.rows + row
                column = self._corner[1] + j * instruction.columns + column
                if (changed := change(row, column, self._of(i, j).at(n))) is not None:
                    body.store(self._of(i, j).at(n), changed)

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
        height, pitch = tile.rows // passes, tile.columns + (1 if transposed else 8)
        is_wide = not transposed and shape[1] % wide.WIDTH == 0
        lane = wide.lanes(wide.WIDTH if is_wide else 1)
        order = -1 if transposed else 1
        walk = (height, tile.columns // lane.extent)[::order]
        with body.loop(passes, "rolled", "pass") as turn:
            with body.when(op("eq", self._band if passes > 1 else 0, turn)):
                self.update(
                    lambda r, c, x: body.store(space.at((r - turn * height) * pitch + c), x)
                )
            writer.barrier()
            with writer.spread(walk, Group(writer.threads, writer.thread), "rolled") as at:
                r, c = at[::order]
                c = c * lane.extent
                row, column = corner[0] + turn * height + r, corner[1] + c
                with body.when(op("lt", row, shape[0]) & op("lt", column, shape[1])):
                    row = body.size(row, shape[0], "row")
                    column = body.size(column // lane.extent, shape[1] // lane.extent, "column")
                    within = wide.as_index(lane)
                    store(
                        row, column * lane.extent + within, space.at(r * pitch + c + within), lane
                    )
            if passes > 1:
                writer.barrier()

    def _of(self, i: Size, j: Size) -> Pointer:
        return self._sums.moved((i * self._across + j) * len(self._places))

    def _issue(self, sums: Pointer, operands: Sequence[Expr]) -> None:
        if self.instruction.is_plain:
            self.writer.body.store(sums.at(0), op("fma", *operands, sums.at(0)))
        else:
            self.writer.body.call(f"docc_{self.instruction.name}", sums, *operands)
