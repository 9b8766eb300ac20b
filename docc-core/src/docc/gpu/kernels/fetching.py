"""Brings the operands of a product into shared memory, while the block works on earlier ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from docc.codegen.loops import Pointer
from docc.gpu.hardware import Gpu, MatrixInstruction
from docc.gpu.kernels import wide
from docc.gpu.kernels.fragments import CHUNKS, Panel
from docc.gpu.kernels.writer import Writer
from docc.sdfg.nodes import Field
from docc.sdfg.reindex import recombined, stride
from docc.sdfg.scalar import Expr, Op, cast, guarded, may_fault, memlets, op
from docc.sdfg.symbolic import Axis, Division, Extreme, Size, smaller, span
from docc.sdfg.terms import Term, Visit, free, rewrite, substitute


class Fetch:
    """Moves windows of a matrix [line, depth] into a panel, which it turns where that helps.

    The window of a step starts at `corner(step)`. Past the matrix's depth it holds zeros. Past the
    last line it repeats earlier ones, for results that nobody will store.

    Chunks that lie in memory as they are wanted are copied asynchronously, if the GPU can. Others
    pass through registers: all at once, or one by one in a kernel that `is_short_of_registers`.
    In each case the block can read them after `start`, `finish` and `arrive`.
    """

    def __init__(
        self,
        writer: Writer,
        panel: Panel,
        matrix: Field,
        corner: Callable[[Size], tuple[Size, Size]],
        steps: Size,
        is_short_of_registers: bool = False,
    ) -> None:
        self.writer, self._step, self._lane = writer, Axis("step", steps), wide.lanes(panel.chunk)
        self.panel = panel = replace(panel, is_turned=_is_better_turned(matrix, panel))
        self._matrix, self._corner = matrix, corner
        turns = range(-(-math.prod(panel.shape) // writer.threads))
        self._parts = [self._part(turn) for turn in turns]
        self._is_direct = copies_ahead(writer.gpu, panel.instruction) and all(
            wide.widened(value, self._lane) is not None and not may_fault(value)
            for *_, value in self._parts
        )
        self._holds = not (self._is_direct or is_short_of_registers)
        if self._holds:
            count = len(self._parts) * panel.chunk
            self._held = writer.body.array(panel.instruction.dtype, count, "held")

    def start(self, step: Size, shift: Size = 0) -> None:
        """For the panel that lies `shift` elements further on, which nobody may be reading."""
        body, chunk, now = self.writer.body, self.panel.chunk, {self._step: step}
        if not (self._is_direct or self._holds):
            with body.loop(len(self._parts), "rolled", "turn") as turn:
                wanted, target, value = self._part(turn)
                with body.when(wanted):
                    self._put(target.moved(shift), substitute(value, now))
            return
        for n, (wanted, target, value) in enumerate(self._parts):
            with body.when(wanted):
                if self._is_direct and (source := wide.widened(value, self._lane)) is not None:
                    address = Pointer(source.container, source.indices[0], value.dtype)
                    read = (substitute(x, now) for x in (address, source.guard))
                    body.call("docc_copy_ahead", target.moved(shift), *read)
                else:
                    vector = wide.as_vector(body, substitute(value, now), self._lane)
                    body.store(self._held.at(n * chunk, chunk), vector)

    def finish(self, shift: Size = 0) -> None:
        """Separate from `start`, so that other work can run while the loads are under way."""
        for n, (wanted, target, _) in enumerate(self._parts if self._holds else []):
            with self.writer.body.when(wanted):
                self._put(target.moved(shift), self._held.at(n * self.panel.chunk + self._lane))

    def _put(self, target: Pointer, value: Expr) -> None:
        value = rounded(self.panel.instruction, value)
        wide.store(self.writer.body, target.at(self._lane), value, self._lane)

    def _part(self, turn: Size) -> tuple[Expr, Pointer, Expr]:
        """Whether this thread has a chunk in this turn, where that goes, and its value."""
        (rows, chunks), item = self.panel.shape, turn * self.writer.threads + self.writer.thread
        along = self.panel.is_turned or _is_along_depth(self._matrix)
        row, chunk = (item // chunks, item % chunks) if along else (item % rows, item // rows)
        return (
            op("lt", item, rows * chunks),
            self.panel.address(row, chunk),
            self._chunk(row, chunk),
        )

    def _chunk(self, row: Size, chunk: Size) -> Expr:
        matrix, (first, start), size = self._matrix, self._corner(self._step), self.panel.chunk
        lines, depth = matrix.shape
        if self.panel.is_turned:
            line = smaller(first // size + chunk, lines // size - 1) * size + self._lane
            k = last = start + row
        else:
            line, k = smaller(first + row, lines - 1), start + chunk * size + self._lane
            last = k - self._lane if depth % size == 0 else k
        value = self._with_steady_parts(recombined(matrix.at(line, k)))
        return cast(guarded(value, op("lt", last, depth)), self.panel.instruction.dtype)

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


def copies_ahead(gpu: Gpu, instruction: MatrixInstruction) -> bool:
    """Operands that need rounding get it on their way through registers."""
    return gpu.copies_ahead and instruction.rounding is None


def end_group(writer: Writer) -> None:
    """The fetches that were started since the last call are one group, even if there are none."""
    if writer.gpu.copies_ahead:
        writer.body.call("docc_group_copies")


def arrive(writer: Writer, but: int = 0) -> None:
    """A barrier, after which the block sees all groups of fetches `but` this many latest ones."""
    if writer.gpu.copies_ahead:
        writer.body.call("docc_await_copies", but)
    writer.barrier()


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


def _is_better_turned(matrix: Field, panel: Panel) -> bool:
    """Whether a wide access gets neighbouring lines, and the hardware can sort those out."""
    (lines, depth), lane = matrix.shape, wide.lanes(panel.chunk)
    fits = panel.lines % (CHUNKS * panel.chunk) == 0 and lines % panel.chunk == 0
    if not (panel.instruction.loads_turned and fits) or _is_along_depth(matrix):
        return False
    line = Axis("chunk", lines // panel.chunk) * panel.chunk + lane
    accesses = memlets(recombined(matrix.at(line, Axis("depth", depth))))
    return all(wide.widened(x, lane) is not None for x in accesses if lane in x.free)
