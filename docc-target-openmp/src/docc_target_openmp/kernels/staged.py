"""The tiled product on the matrix unit, which can only load rows that lie evenly apart.

The windows of a convolution do not. So a tile first copies its rows side by side, which also keeps
them aligned and in the first-level cache for all the panels of its band.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from docc.codegen.loops import intrinsic
from docc.sdfg.dtypes import boolean
from docc.sdfg.nodes import Field
from docc.sdfg.symbolic import Size, round_up
from docc_target_openmp.isa.amx import ROW_BYTES, MatrixTile, matrix_routine
from docc_target_openmp.isa.microkernel import Product, Rows, Tile, multiply
from docc_target_openmp.kernels.depth import Depth
from docc_target_openmp.kernels.gemm import TiledMatmul
from docc_target_openmp.writer import StoreCallback, Writer

_HAS_UNIT = intrinsic("docc_has_amx", dtype=boolean)


def tiled_matmul(batch_rank: int, row_rank: int, columns: Size, tile: Tile) -> TiledMatmul:
    """The operation that suits the tile."""
    if isinstance(tile, MatrixTile):
        return StagedTiledMatmul(batch_rank, row_rank, columns, tile)
    return TiledMatmul(batch_rank, row_rank, columns, tile)


@dataclass(frozen=True)
class StagedTiledMatmul(TiledMatmul):
    tile: MatrixTile

    _narrowest_band: ClassVar[int] = 4
    """So many panels share the cost of the copy."""

    def _write_tiles(
        self,
        writer: Writer,
        operands: Sequence[Field],
        store: StoreCallback,
        depth: Depth,
        cycles: Size,
    ) -> None:
        with writer.body.when(_HAS_UNIT):
            writer.body.call("docc_amx_begin")
        super()._write_tiles(writer, operands, store, depth, cycles)
        with writer.body.when(_HAS_UNIT):
            writer.body.call("docc_amx_end")

    def _multiply(
        self, writer: Writer, depth: Depth, rows: Rows, height: Size, product: Product
    ) -> None:
        body, tile, p = writer.body, self.tile, product
        size, turn, total = tile.row_type.bytes, tile.longest_turn, p.segments * p.depth
        # An odd number of cache lines spreads the rows over the cache's sets.
        stride = round_up(depth.longest_chunk(turn), 2 * turn) + turn
        staged = writer.scratch(tile.row_type, tile.rows * stride, "staged")
        with body.loop(tile.rows, "rolled", "row", stop=height) as row:
            source = body.pointer(p.a.moved(p.offset(row)), tile.row_type, "source")
            with body.loop(p.segments, "rolled", "segment") as s:
                target = staged.moved(row * stride + s * p.depth)
                body.call("docc_copy_words", target, source.moved(s * p.gap), p.depth * size)
            if total % turn != 0:
                body.call("docc_clear", staged.moved(row * stride + total), ROW_BYTES)
        with body.when(_HAS_UNIT):
            assert p.ahead is not None
            arguments = p.b, p.c, p.c_stride, p.accumulate, p.ahead, p.pace, p.panels, p.pitch
            body.call(matrix_routine(tile), staged, height, stride, total, *arguments)
        with body.otherwise():
            few = tile.in_vectors
            with body.loop(tile.rows, "rolled", "first", stop=height, step=few.rows) as first:
                part = replace(
                    p,
                    a=staged.moved(first * stride),
                    offset=lambda row: row * stride,
                    c=p.c.moved(first * p.c_stride),
                    depth=total,
                    segments=1,
                )
                multiply(body, few, Rows(few.rows, few.rows), few.rows, part)
