"""The tiled matrix product. It does convolution too: a window of the image is a row of `a`.

Each block computes one tile, in steps along the depth. Shared memory holds a ring of a few stages:

    fetch the first steps, into all stages but one
    for each step:
      wait for its stage, and for the block to be done with the one before
      start to fetch a later step into that one
      multiply
    drain the sums through the epilogue
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from docc.gpu.hardware import MatrixInstruction
from docc.gpu.kernels.fetching import Fetch, arrive, end_group
from docc.gpu.kernels.fragments import Panel
from docc.gpu.kernels.tiles import Arena, BlockTile, Sums
from docc.gpu.kernels.writer import MatrixOperation, Result, WideStore, Writer
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.scalar import Expr, fresh_axes, op, reduce, widen
from docc.sdfg.symbolic import Size, ceil_div, larger, volume


@dataclass(frozen=True)
class TiledMatmul(MatrixOperation):
    """a [*batch, m, k] and b [*batch, n, k] give [*batch, m, n]. Both may be any formula."""

    instruction: MatrixInstruction
    tile: BlockTile
    depth: int
    """Of one step: a multiple of `panel_depth`."""
    stages: int = 2

    @property
    def shared_bytes(self) -> int:
        lines = self.stages * (self.tile.rows + self.tile.columns)
        staged = lines * self.depth * self.instruction.dtype.bytes
        return max(staged, self.tile.drained_bytes(self.instruction.dtype.arithmetic))

    def formula(self, *operands: Field) -> Field:
        a, b = operands

        def element(*at: Size) -> Expr:
            *batch, m, n = at
            (k,) = fresh_axes(a.shape[-1:])
            return reduce("add", [k], widen(a.at(*batch, m, k)) * widen(b.at(*batch, n, k)))

        return Field.of((*a.shape[:-1], b.shape[-2]), element)

    def expand(self, graph: Graph, *operands: Field) -> Field:
        return self.formula(*operands)

    def write(self, writer: Writer, operands: Sequence[Field], store: Result) -> None:
        self.multiply(writer, operands, store, store.is_transposed())

    def multiply(
        self, writer: Writer, operands: Sequence[Field], store: WideStore, transposed: bool
    ) -> None:
        (a, b), body, tile = operands, writer.body, self.tile
        *batch_shape, rows, depth = a.shape
        columns, steps = b.shape[-2], larger(ceil_div(depth, self.depth), 1)
        # Blocks that run together differ in their columns, and so share rows of `a` in the cache.
        grid = [*batch_shape, ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)]
        block = writer.launch(volume(grid), tile.warps[0] * tile.warps[1] * writer.gpu.warp)
        *batch, down, across = writer.indices(block, grid)
        corner = down * tile.rows, across * tile.columns

        arena, stage = Arena(writer, self.shared_bytes), (tile.rows + tile.columns) * self.depth
        ring = arena.view(0, self.instruction.dtype, "ring")

        def fetch(matrix: Field, first: Size, lines: int, start: int) -> Fetch:
            plane = Field.of(matrix.shape[-2:], lambda *at: matrix.at(*batch, *at))
            panel = Panel(self.instruction, ring.moved(start * self.depth), lines, self.depth)
            return Fetch(writer, panel, plane, lambda step: (first, step * self.depth), steps)

        fetches = fetch(a, corner[0], tile.rows, 0), fetch(b, corner[1], tile.columns, tile.rows)
        sums = Sums(writer, self.instruction, tile)

        @contextmanager
        def fetching(step: Size) -> Iterator[None]:
            shift = step % self.stages * stage
            with body.when(op("lt", step, steps)):
                known = body.size(step, steps, "next")
                for operand in fetches:
                    operand.start(known, shift)
            end_group(writer)
            yield
            with body.when(op("lt", step, steps)):
                for operand in fetches:
                    operand.finish(shift)

        with body.loop(self.stages - 1, "unrolled", "first") as step, fetching(step):
            pass
        with body.loop(steps, "rolled", "step") as step:
            arrive(writer, but=self.stages - 2)
            with fetching(step + self.stages - 1):
                sums.multiply(*(x.panel.moved(step % self.stages * stage) for x in fetches))
        writer.barrier()
        sums.drain(
            arena.view(0, sums.dtype, "results"),
            corner,
            (rows, columns),
            lambda row, column, value, lane: store((*batch, row, column), value, lane),
            transposed,
        )
