"""Copies operands into the order in which kernels read them. For weights, `prepare` does it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from docc.passes.implement import Site
from docc.schedule.packing import pack, plain_offset
from docc.sdfg.dtypes import DType, bfloat16
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.scalar import Expr, guarded, op, widen
from docc.sdfg.symbolic import Size, ceil_div, coefficient
from docc_target_openmp.isa.amx import matrix_tiles
from docc_target_openmp.isa.cpu import Cpu
from docc_target_openmp.isa.dots import BFLOAT16_PAIRS
from docc_target_openmp.isa.microkernel import Tile, tiles_for


def weight_type(dtype: DType) -> DType:
    """bfloat16 widens with a shift, so it stays narrow in memory, and halves the traffic."""
    return dtype if dtype is bfloat16 else dtype.arithmetic


def tile_choices(site: Site, cpu: Cpu, columns: Size, run: Size) -> list[Tile]:
    """For a product whose depth is contiguous in stretches of `run`. Vector tiles come first."""
    weight = site.node.operands[1]
    dtype = weight.dtype
    # The instruction for pairs takes subnormal numbers for zero.
    paired = dtype is bfloat16 and cpu.multiplies_pairs and site.fast_math and run % 2 == 0
    dot = BFLOAT16_PAIRS if paired else None
    tiles = tiles_for(cpu, weight_type(dtype), columns, dot) + matrix_tiles(cpu, dtype, dot, run)
    weaves = dtype is bfloat16 and cpu.vector_bytes == 32 and site.is_constant(weight)
    return [replace(tile, is_woven=weaves and tile.vectors == 2) for tile in tiles]


def packed_panels(graph: Graph, matrix: Field, tile: Tile, depth_rank: int = 1) -> Field:
    """A dense copy of the `panels`. The steps that a dot instruction takes at once share a lane."""
    whole = panels(matrix, tile.width, depth_rank)
    if tile.is_woven:
        return _woven(pack(graph, _woven(whole), kept=depth_rank + 2))
    if not tile.dot:
        return pack(graph, whole, kept=depth_rank + 2)
    (*leading, depth, width), n = whole.shape, tile.dot.depth
    lanes = Field.of(
        (*leading, depth // n, width, n),
        lambda *at: whole.at(*at[:-3], at[-3] * n + at[-1], at[-2]),
    )
    copy = pack(graph, lanes, kept=depth_rank + 3)
    return Field.of(whole.shape, lambda *at: copy.at(*at[:-2], at[-2] // n, at[-1], at[-2] % n))


def _woven(lines: Field) -> Field:
    """With the middle two quarters of each line of 16 swapped. Doing that twice undoes it."""

    def element(*at: Size) -> Expr:
        quarter = at[-1] // 4
        return lines.at(*at[:-1], quarter % 2 * 8 + quarter // 2 * 4 + at[-1] % 4)

    return Field.of(lines.shape, element)


def panels(matrix: Field, width: int, depth_rank: int) -> Field:
    """[*batch, *depth, n] as [*batch, panel, *depth, lane], with zeros past the last column."""
    split, columns = len(matrix.shape) - 1 - depth_rank, matrix.shape[-1]

    def element(*at: Size) -> Expr:
        column = at[split] * width + at[-1]
        value = matrix.at(*at[:split], *at[split + 1 : -1], column)
        value = value if value.dtype is weight_type(value.dtype) else widen(value)
        return value if columns % width == 0 else guarded(value, op("lt", column, columns))

    batch, depth = matrix.shape[:split], matrix.shape[split:-1]
    return Field.of((*batch, ceil_div(columns, width), *depth, width), element)


def with_contiguous_rows(
    graph: Graph, field: Field, order: Sequence[int] | None = None, narrow: bool = False
) -> Field:
    """The field as plain memory, contiguous along `order[-1]`, and widened unless `narrow`."""
    inner = field.axes[-1 if order is None else order[-1]]
    offset, fits = plain_offset(graph, field), narrow or not field.dtype.is_half
    if offset is not None and fits and (inner.extent == 1 or coefficient(offset, inner) == 1):
        return field
    wide = field if narrow else Field(field.axes, widen(field.value))
    return pack(graph, wide, order, kept=1 if order is None else len(field.axes))
