"""Copies operands into the order in which kernels read them. For weights, `prepare` does it."""

from __future__ import annotations

from collections.abc import Sequence

from docc.sdfg.dtypes import DType, bfloat16
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.scalar import TRUE, Expr, Memlet, guarded, may_fault, op, widen
from docc.sdfg.symbolic import Size, ceil_div, coefficient
from docc_target_openmp.microkernel import Tile


def weight_type(dtype: DType) -> DType:
    """bfloat16 widens with a shift, so it stays narrow in memory, and halves the traffic."""
    return dtype if dtype is bfloat16 else dtype.arithmetic


def pack(graph: Graph, field: Field, order: Sequence[int] | None = None, kept: int = 0) -> Field:
    """A dense copy. Broadcast axes stay broadcast, unless they are among the last `kept`."""
    stored = [
        axis in field.value.free or d >= len(field.axes) - kept for d, axis in enumerate(field.axes)
    ]
    shape = [
        extent if is_stored else 1 for extent, is_stored in zip(field.shape, stored, strict=True)
    ]
    copy = graph.pack(Field.of(shape, field.at), order)
    return Field.of(
        field.shape, lambda *at: copy.at(*(i * s for i, s in zip(at, stored, strict=True)))
    )


def packed_panels(graph: Graph, matrix: Field, tile: Tile, depth_rank: int = 1) -> Field:
    """A dense copy of the `panels`. For a paired tile, two steps of the depth share each lane."""
    whole = panels(matrix, tile.width, depth_rank)
    if not tile.paired:
        return pack(graph, whole, kept=depth_rank + 2)
    *leading, depth, width = whole.shape
    pairs = Field.of(
        (*leading, depth // 2, width, 2),
        lambda *at: whole.at(*at[:-3], at[-3] * 2 + at[-1], at[-2]),
    )
    copy = pack(graph, pairs, kept=depth_rank + 3)
    return Field.of(whole.shape, lambda *at: copy.at(*at[:-2], at[-2] // 2, at[-1], at[-2] % 2))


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
    value = field.value
    plain = isinstance(value, Memlet) and value.guard is TRUE and not may_fault(value)
    if isinstance(value, Memlet) and plain and (narrow or not value.dtype.is_half):
        container = graph.containers[value.container]
        if container.strides is not None:
            offset = container.offset(value.indices)
            if inner.extent == 1 or coefficient(offset, inner) == 1:
                return field
    wide = field if narrow else Field(field.axes, widen(value))
    return pack(graph, wide, order, kept=1 if order is None else len(field.axes))


def steps(field: Field) -> list[Size | None]:
    """For a field of a task: how far each axis moves in memory, where that is one distance."""
    assert isinstance(field.value, Memlet)
    return [coefficient(field.value.indices[0], axis) for axis in field.axes]


def channels_last(image: Field) -> Field:
    n, channels, *pixels = image.shape
    return Field.of((n, *pixels, channels), lambda n, *at: image.at(n, at[-1], *at[:-1]))


def channels_first(image: Field) -> Field:
    n, *pixels, channels = image.shape
    return Field.of((n, channels, *pixels), lambda n, c, *at: image.at(n, *at, c))
