"""The loops of a map.

The axis along which the target is contiguous goes innermost, and is vectorised:

    for outer axes, and blocks of the inner axis:       shared among the threads
      the stages, for the whole block
      for the axes on which no stage depends:
        simd for the inner axis within the block
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

from docc.codegen.serial import write_serial_map
from docc.schedule.maps import in_memory_order
from docc.sdfg.nodes import Map
from docc.sdfg.reindex import reordered, stride
from docc.sdfg.scalar import Reduce, stages
from docc.sdfg.symbolic import Axis, Size, ceil_div, hint, smaller, span, volume
from docc.sdfg.terms import free, substitute
from docc_target_openmp.kernels.interior import write_innermost
from docc_target_openmp.kernels.reductions import (
    cycles_of,
    is_contiguous,
    reduce_across,
    reduce_along,
    unroll_windows,
)
from docc_target_openmp.writer import Writer

_ENOUGH_ITEMS = 48
"""With this many items to share, further loops stay inside, where they need no division."""
_SHORT = 4
"""An axis up to this long is not worth a vector."""
_STREAMED_BLOCK = 1024
"""Elements of a long inner axis that make one item."""


def write_map(writer: Writer, node: Map) -> None:
    writer.body.reduce = partial(reduce_along, writer.cpu)
    if node.update:
        # Updates may meet, so they run in order on one thread.
        write_serial_map(writer.body, node)
        return
    node = _with_long_inner_axis(in_memory_order(node))
    *others, inner = node.axes
    node = Map(node.axes, node.target, unroll_windows(node))
    reductions = stages(node.value)
    varying = [stage for stage in reductions if inner in stage.free]
    across = not all(is_contiguous(stage) for stage in varying)

    def rows(axis: Axis) -> int:
        return sum(axis in stage.free for stage in reductions)

    block: Size = inner.extent
    if varying and not across:
        # Each element has a vectorised reduction of its own, so no loop of the map is innermost.
        ordered = sorted(node.axes, key=lambda axis: -rows(axis))
        outer, rest = [a for a in ordered if rows(a)], [a for a in ordered if not rows(a)]
        _write_nest(writer, node, outer, rest, None, 1)
        return
    if reductions:
        outer = sorted((a for a in others if rows(a)), key=lambda axis: -rows(axis))
        if across:
            block = _block_across(inner, outer, writer.cpu.lanes(varying[0].dtype))
    elif (turned := _read_contiguously(node, others, inner)) is not None:
        # A transposition. In blocks, each cache line that is read stays until it is used up.
        outer, block = [a for a in others if a is not turned], _at_most(inner.extent, 64)
    else:
        outer = _leading([a for a in others if not _is_interleaved(node, a)])
        if not _is_plenty(outer):
            block = _at_most(inner.extent, _STREAMED_BLOCK)
    _write_nest(writer, node, outer, [a for a in others if a not in outer], inner, block)


def _write_nest(
    writer: Writer,
    node: Map,
    outer: Sequence[Axis],
    rest: Sequence[Axis],
    inner: Axis | None,
    block: Size,
) -> None:
    body = writer.body
    whole = inner is None or block == inner.extent
    blocks = 1 if inner is None or whole else ceil_div(inner.extent, block)
    cycles = _cycles(node, writer.cpu.lanes(node.value.dtype))
    with writer.shared_loops([*(axis.extent for axis in outer), blocks], cycles) as (*at, b):
        values: dict[Axis, Size] = dict(zip(outer, at, strict=True))
        value, lane, count = substitute(node.value, values), Axis("lane", block), block
        if inner is not None:
            if not whole and inner.extent % block != 0:
                count = body.size(smaller(block, inner.extent - b * block), block + 1, "count")
            values[inner] = b * block + lane
            value = substitute(value, {inner: values[inner]})
            value = reduce_across(body, value, lane, count, set(rest))
        # Written out inside the vector loop, a short axis costs shuffles and no scattered stores.
        target = substitute(node.target, values)
        short = [a for a in rest if _is_interleaved(node, a)]
        looped = [axis for axis in rest if axis not in short]
        with body.loops(axis.extent for axis in looped) as at_looped:
            places = [
                dict(zip([*looped, *short], [*at_looped, *at_short], strict=True))
                for at_short in itertools.product(*(range(hint(axis.extent)) for axis in short))
            ]
            stores = [(substitute(target, place), substitute(value, place)) for place in places]
            write_innermost(writer, lane, count, stores, writer.cpu.lanes(node.value.dtype))


def _with_long_inner_axis(node: Map) -> Map:
    if len(node.axes) > 1 and _is_short(node.axes[-1]) and hint(node.shape[-2]) > _SHORT:
        return reordered(node, [*node.axes[:-2], node.axes[-1], node.axes[-2]])
    return node


def _is_short(axis: Axis) -> bool:
    return isinstance(axis.extent, int) and axis.extent <= _SHORT


def _is_interleaved(node: Map, axis: Axis) -> bool:
    return _is_short(axis) and stride(node.target.indices[0], axis) == 1


def _leading(axes: Sequence[Axis]) -> list[Axis]:
    counts = range(len(axes))
    return next((list(axes[:count]) for count in counts if _is_plenty(axes[:count])), list(axes))


def _is_plenty(axes: Sequence[Axis]) -> bool:
    return span(volume(axis.extent for axis in axes))[0] >= _ENOUGH_ITEMS


def _block_across(inner: Axis, outer: Sequence[Axis], lanes: int) -> int:
    """Longer runs suit the prefetcher, as long as they leave enough items to share."""
    others = volume(axis.extent for axis in outer)
    block = 4 * lanes
    while (
        block < _STREAMED_BLOCK and span(others * (inner.extent // (2 * block)))[0] >= _ENOUGH_ITEMS
    ):
        block *= 2
    return _at_most(inner.extent, block)


def _at_most(extent: Size, limit: int) -> int:
    return min(extent, limit) if isinstance(extent, int) else limit


def _read_contiguously(node: Map, others: Sequence[Axis], inner: Axis) -> Axis | None:
    """An outer axis along which a read is contiguous, while `inner` jumps between cache lines."""
    for access in node.memlets:
        (offset,) = access.indices
        if inner in free(offset) and stride(offset, inner) >= 16:
            for axis in others:
                if axis in free(offset) and stride(offset, axis) == 1:
                    return axis
    return None


def _cycles(node: Map, lanes: int) -> Size:
    """For the whole map, roughly."""

    def points(stage: Reduce) -> Size:
        return volume(v.extent for v in {*stage.free, *stage.axes} if isinstance(v, Axis))

    work = volume(node.shape) * cycles_of(node.value)
    for stage in stages(node.value):
        work = work + points(stage) * cycles_of(stage.body)
    return work * 2 // lanes
