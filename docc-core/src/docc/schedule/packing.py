"""Views and copies that put an operand into the order in which a kernel reads it."""

from __future__ import annotations

from collections.abc import Sequence

from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.reindex import recombined
from docc.sdfg.scalar import TRUE, Memlet, may_fault
from docc.sdfg.symbolic import Size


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


def plain_offset(graph: Graph, field: Field) -> Size | None:
    """Where each element lies in its container, or None if the field is more than plain loads."""
    value = field.value
    if not isinstance(value, Memlet) or value.guard is not TRUE or may_fault(value):
        return None
    container = graph.containers[value.container]
    return None if container.strides is None else recombined(container.offset(value.indices))


def transposed(matrix: Field) -> Field:
    *batch, rows, columns = matrix.shape
    return Field.of((*batch, columns, rows), lambda *at: matrix.at(*at[:-2], at[-1], at[-2]))


def channels_last(image: Field) -> Field:
    n, channels, *pixels = image.shape
    return Field.of((n, *pixels, channels), lambda n, *at: image.at(n, at[-1], *at[:-1]))


def channels_first(image: Field) -> Field:
    n, *pixels, channels = image.shape
    return Field.of((n, channels, *pixels), lambda n, c, *at: image.at(n, *at, c))
