"""The operands of a matrix instruction, in shared memory and in a lane's registers.

An operand is lines along the depth, cut into chunks of 16 bytes. In one round, a warp reads as many
chunks of a line as it has lanes that share the line. That feeds a few instructions, one step each.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from docc.codegen.body import Body
from docc.codegen.loops import Pointer
from docc.gpu.hardware import VECTOR_BYTES, Layout, MatrixInstruction
from docc.sdfg.scalar import Expr
from docc.sdfg.symbolic import Size, hint

CHUNKS = 4
"""The most lanes that share a line. A row of a panel has a multiple of this many chunks."""


def _depths(instruction: MatrixInstruction) -> list[int]:
    """Those of the registers of the first lane. Others have them shifted."""
    return sorted({hint(k) for _, k in instruction.a(0)})


def sharers(instruction: MatrixInstruction) -> int:
    return instruction.depth // len(_depths(instruction))


def steps_in_round(instruction: MatrixInstruction) -> int:
    return VECTOR_BYTES // instruction.register.bytes // len(_depths(instruction))


def panel_depth(instruction: MatrixInstruction) -> int:
    return CHUNKS * VECTOR_BYTES // instruction.dtype.bytes


def depth_of_sum(instruction: MatrixInstruction, column: Size) -> Size:
    """Where along the depth the sums of a column count, when the instruction takes them as `a`.

    A lane has four sums of each instruction. They stand in for the chunk that it would have read.
    """
    if instruction.loads_fragments or not (
        instruction.takes_its_sums and instruction.dtype.is_half
    ):
        return column
    product, within = column // instruction.columns, column % instruction.columns
    return product // 2 * 2 * instruction.columns + within // 4 * 8 + product % 2 * 4 + within % 4


@dataclass(frozen=True)
class Panel:
    """An operand in shared memory. Its rows are its lines, or if it `is_turned`, its depths."""

    instruction: MatrixInstruction
    start: Pointer
    lines: int
    depth: int
    is_turned: bool = False

    @property
    def chunk(self) -> int:
        return VECTOR_BYTES // self.instruction.dtype.bytes

    @property
    def shape(self) -> tuple[int, int]:
        """The rows, and the chunks of each."""
        rows, length = (self.depth, self.lines) if self.is_turned else (self.lines, self.depth)
        return rows, length // self.chunk

    def moved(self, elements: Size) -> Panel:
        return replace(self, start=self.start.moved(elements))

    def address(self, row: Size, chunk: Size) -> Pointer:
        """Eight chunks cover all banks once, and eight lanes are served together.

        Those take either neighbouring chunks, or the same chunk of eight rows. So each row rotates
        its chunks by another amount, which keeps the lanes apart without any padding.
        """
        chunks = self.shape[1]
        ring = CHUNKS if chunks % 8 else 8
        rotated = chunk // ring * ring + (chunk + row // (8 // ring)) % ring
        return self.start.moved((row * chunks + rotated) * self.chunk)


class Fragments:
    """A lane's registers of one operand for one round, for `count` instructions side by side.

    The lane reads a whole chunk of each of its lines. It thereby meets the depth in another order
    than the layout says, but in the same order for both operands, which is all that a sum needs.
    """

    def __init__(self, body: Body, panel: Panel, layout: Layout, lane: Size, count: int) -> None:
        self.body, self.panel, self.layout, self.lane = body, panel, layout, lane
        instruction = panel.instruction
        self.width = VECTOR_BYTES // instruction.register.bytes
        self.size = len(layout(0)) * steps_in_round(instruction)
        self.held = body.array(instruction.register, count * self.size, "fragments")

    def read(self, n: Size, line: Size, chunk: Size) -> None:
        """Those of instruction `n`, which starts at this line and this chunk."""
        instruction = self.panel.instruction
        if sharers(instruction) > 1:
            chunk = chunk + self.layout(self.lane)[0][1] // len(_depths(instruction))
        for m, own in enumerate(self._lines):
            value = self.panel.address(line + own, chunk).at(0, self.panel.chunk)
            self.body.store(self.held.at(n * self.size + m * self.width, self.width), value)

    def registers(self, n: Size, step: Size) -> list[Expr]:
        depths = _depths(self.panel.instruction)
        start = n * self.size + step * len(depths)
        return [
            self.held.at(start + self._lines.index(line) * self.width + depths.index(hint(k)))
            for (line, _), (_, k) in zip(self.layout(self.lane), self.layout(0), strict=True)
        ]

    @property
    def _lines(self) -> list[Size]:
        return list(dict.fromkeys(line for line, _ in self.layout(self.lane)))


class LoadedFragments(Fragments):
    """For hardware that deals chunks out to the lanes itself, four registers at a time."""

    def read(self, n: Size, line: Size, chunk: Size) -> None:
        instruction = self.panel.instruction
        corners = [
            (first, (step * instruction.depth + k) // self.width)
            for step in range(steps_in_round(instruction))
            for first, k in self.layout(0)
        ]
        # Each eight lanes point at the chunks for one register. The corners form a parallelogram.
        low, high = self.lane // 8 % 2, self.lane // 16
        for at in range(0, self.size, 4):
            down, along = (
                a + low * (b - a) + high * (c - a)
                for a, b, c in zip(*corners[at : at + 3], strict=True)
            )
            if self.panel.is_turned:
                name, row, column = (
                    "docc_load_turned_fragments",
                    (chunk + along) * 8,
                    (line + down) // 8,
                )
            else:
                name, row, column = "docc_load_fragments", line + down, chunk + along
            address = self.panel.address(row + self.lane % 8, column)
            self.body.call(name, self.held.moved(n * self.size + at), address)

    def registers(self, n: Size, step: Size) -> list[Expr]:
        count = len(self.layout(0))
        return [self.held.at(n * self.size + step * count + i) for i in range(count)]
