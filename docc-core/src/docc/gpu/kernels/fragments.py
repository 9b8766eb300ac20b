"""The operands of a matrix instruction, in shared memory and in a lane's registers.

Both operands lie in shared memory as lines along the depth, cut into chunks of 16 bytes. In one
round, a warp reads as many chunks of a line as it has lanes that share the line. That feeds a few
instructions, one step each.
"""

from __future__ import annotations

from dataclasses import dataclass

from docc.codegen.body import Body
from docc.codegen.loops import Pointer
from docc.gpu.hardware import VECTOR_BYTES, Layout, MatrixInstruction
from docc.sdfg.scalar import Expr
from docc.sdfg.symbolic import Size, hint

CHUNKS = 4
"""In a panel's line: the most lanes that share one."""


def _depths(instruction: MatrixInstruction) -> list[int]:
    """Those of the registers of the first lane. Others have them shifted."""
    return sorted({hint(k) for _, k in instruction.a(0)})


def sharers(instruction: MatrixInstruction) -> int:
    return instruction.depth // len(_depths(instruction))


def steps_in_round(instruction: MatrixInstruction) -> int:
    return VECTOR_BYTES // instruction.register.bytes // len(_depths(instruction))


def panel_depth(instruction: MatrixInstruction) -> int:
    return CHUNKS * VECTOR_BYTES // instruction.dtype.bytes


@dataclass(frozen=True)
class Panels:
    """An operand in shared memory: [panel, line, chunk, element]."""

    instruction: MatrixInstruction
    lines: int
    count: int

    @property
    def chunk(self) -> int:
        return VECTOR_BYTES // self.instruction.dtype.bytes

    @property
    def pitch(self) -> int:
        """In chunks. Eight lanes are served together, and should meet in no bank.

        They do not if they read two whole lines. If they read eight, an odd pitch keeps them apart.
        """
        lines = {self.instruction.b(lane)[0][0] for lane in range(8)}
        return CHUNKS + (len(lines) > 2 or self.instruction.loads_fragments)

    @property
    def bytes(self) -> int:
        return self.count * self._panel * VECTOR_BYTES

    @property
    def _panel(self) -> int:
        # The gap does the same for lanes that write one line of two panels.
        return self.lines * self.pitch + CHUNKS

    def offset(self, line: Size, chunk: Size) -> Size:
        return (chunk // CHUNKS * self._panel + line * self.pitch + chunk % CHUNKS) * self.chunk


class Fragments:
    """A lane's registers of one operand for one round, for `count` instructions side by side.

    The lane reads a whole chunk of each of its lines. It thereby meets the depth in another order
    than the layout says, but in the same order for both operands, which is all that a sum needs.
    """

    def __init__(self, body: Body, panels: Panels, layout: Layout, lane: Size, count: int) -> None:
        self.body, self.panels, self.layout, self.lane = body, panels, layout, lane
        instruction = panels.instruction
        self.width = VECTOR_BYTES // instruction.register.bytes
        self.size = len(layout(0)) * steps_in_round(instruction)
        self.held = body.array(instruction.register, count * self.size, "fragments")

    def read(self, n: Size, source: Pointer, line: Size, chunk: Size) -> None:
        """Those of instruction `n`, which starts at this line and this chunk."""
        instruction = self.panels.instruction
        if sharers(instruction) > 1:
            chunk = chunk + self.layout(self.lane)[0][1] // len(_depths(instruction))
        for m, own in enumerate(self._lines):
            value = source.at(self.panels.offset(line + own, chunk), self.panels.chunk)
            self.body.store(self.held.at(n * self.size + m * self.width, self.width), value)

    def registers(self, n: Size, step: Size) -> list[Expr]:
        depths = _depths(self.panels.instruction)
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

    def read(self, n: Size, source: Pointer, line: Size, chunk: Size) -> None:
        instruction = self.panels.instruction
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
            address = source.moved(self.panels.offset(line + down + self.lane % 8, chunk + along))
            self.body.call("docc_load_fragments", self.held.moved(n * self.size + at), address)

    def registers(self, n: Size, step: Size) -> list[Expr]:
        count = len(self.layout(0))
        return [self.held.at(n * self.size + step * count + i) for i in range(count)]
