"""The tiled matrix product. It does convolution too: a window of the image is a row of `a`.

Each block computes one tile, in steps along the depth. Shared memory holds two steps:

    fetch step 0
    for each step:
      start to load the next step into registers
      multiply this one
      store the next one in the other half
      barrier
    drain the sums through the epilogue
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from docc.gpu.hardware import MatrixInstruction
from docc.gpu.kernels.fragments import Panels, panel_depth
from docc.gpu.kernels.tiles import Arena, BlockTile, Fetch, Sums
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
    panels: int
    """In one step."""

    @property
    def depth(self) -> int:
        return self.panels * panel_depth(self.instruction)

    @property
    def operands(self) -> list[Panels]:
        lines = self.tile.rows, self.tile.columns
        return [Panels(self.instruction, count, self.panels) for count in lines]

    @property
    def shared_bytes(self) -> int:
        staged = 2 * sum(panels.bytes for panels in self.operands)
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

        def fetch(matrix: Field, panels: Panels, first: Size) -> Fetch:
            plane = Field.of(matrix.shape[-2:], lambda *at: matrix.at(*batch, *at))
            return Fetch(writer, panels, plane, lambda step: (first, step * self.depth), steps)

        a_panels, b_panels = self.operands
        dtype, arena = self.instruction.dtype, Arena(writer, self.shared_bytes)
        staged = arena.view(0, dtype, "a"), arena.view(a_panels.bytes, dtype, "b")
        half = (a_panels.bytes + b_panels.bytes) // dtype.bytes
        fetches = fetch(a, a_panels, corner[0]), fetch(b, b_panels, corner[1])
        sums = Sums(writer, self.instruction, tile)

        def load(step: Size) -> None:
            for operand in fetches:
                operand.load(step)

        def stage(step: Size) -> None:
            for operand, target in zip(fetches, staged, strict=True):
                operand.store(target.moved(step % 2 * half))

        load(0)
        stage(0)
        writer.barrier()
        with body.loop(steps, "rolled", "step") as step:
            with body.when(op("lt", step + 1, steps)):
                load(body.size(step + 1, steps, "next"))
            a_now, b_now = (pointer.moved(step % 2 * half) for pointer in staged)
            sums.multiply(a_now, a_panels, b_now, b_panels)
            with body.when(op("lt", step + 1, steps)):
                stage(step + 1)
            writer.barrier()
        sums.drain(
            arena.view(0, sums.dtype, "results"),
            corner,
            (rows, columns),
            lambda row, column, value, lane: store((*batch, row, column), value, lane),
            transposed,
        )
