"""The kernel of a map.

The axes on which the stages depend are its rows. Each row gets a group of threads:

    the stages, by the whole group
    for the other axes, spread over the group: the tasklet

A map without stages, or with short ones, has groups of one thread, and all its axes are rows.
Neighbouring threads take neighbouring elements of the target, several each where that is aligned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from docc.gpu.kernels import wide
from docc.gpu.kernels.reductions import is_contiguous, reduce_in_group, reduce_in_lanes
from docc.gpu.kernels.writer import Group, Writer, power_of_two_below
from docc.schedule.maps import in_memory_order
from docc.sdfg.nodes import Map
from docc.sdfg.scalar import Expr, Reduce, stages
from docc.sdfg.symbolic import Axis, hint, volume
from docc.sdfg.terms import replace_terms, substitute

THREADS = 256
_MOST_THREADS = 1024
RESIDENT_THREADS = 1024
"""With this many on each processor, the latency of memory is hidden."""
_SHORT_STAGE = 32
_TERMS_PER_MEMBER = 8


def write_map(writer: Writer, node: Map) -> None:
    node = in_memory_order(node)
    reductions = _outermost(node.value)
    rows = [axis for axis in node.axes if any(axis in stage.free for stage in reductions)]
    rest = [axis for axis in node.axes if axis not in rows]
    size, adjacent = _grouping(writer, reductions, rows, rest)
    if not reductions or (size == 1 and not rest):
        _write_elements(writer, node)
    else:
        _write_rows(writer, node, rows, rest, size, adjacent)


def _write_elements(writer: Writer, node: Map) -> None:
    *outer, inner = node.axes
    lane = wide.lanes_along(inner.extent, inner, node.target, node.value)
    shape = [*(axis.extent for axis in outer), inner.extent // lane.extent]
    (*at, last), group = writer.launch_groups(shape, 1, THREADS)
    placed = node.over((), [*at, last * lane.extent + wide.as_index(lane)])

    def reduced(stage: Reduce) -> Expr:
        if lane in stage.free:
            return reduce_in_lanes(writer, stage, lane)
        return reduce_in_group(writer, stage, Group())

    with writer.body.when(group.active):
        wide.store(writer.body, placed.target, without_stages(placed.value, reduced), lane)


def _write_rows(
    writer: Writer, node: Map, rows: Sequence[Axis], rest: Sequence[Axis], size: int, adjacent: bool
) -> None:
    threads = max(size, THREADS // 2) if adjacent else THREADS
    at, group = writer.launch_groups([axis.extent for axis in rows], size, threads, adjacent)
    row = dict(zip(rows, at, strict=True))
    target, value = substitute(node.target, row), substitute(node.value, row)
    value = without_stages(value, lambda stage: reduce_in_group(writer, stage, group))
    *outer, inner = rest or [Axis("only", 1)]
    lane = wide.lanes_along(inner.extent, inner, target, value)
    shape = [*(axis.extent for axis in outer), inner.extent // lane.extent]
    with writer.body.when(group.active), writer.spread(shape, group) as (*place, last):
        values = dict(zip(outer, place, strict=True))
        values[inner] = last * lane.extent + wide.as_index(lane)
        wide.store(writer.body, substitute(target, values), substitute(value, values), lane)


def _grouping(
    writer: Writer, reductions: Sequence[Reduce], rows: Sequence[Axis], rest: Sequence[Axis]
) -> tuple[int, bool]:
    """How many threads share a row, and whether they are adjacent."""
    count = max(_points(rows), 1)
    work = max([_points(rest), *(_points(stage.axes) for stage in reductions)])
    if work <= _SHORT_STAGE and not rest:
        return 1, True
    useful = power_of_two_below(work // _TERMS_PER_MEMBER)
    idle = power_of_two_below(writer.gpu.processors * RESIDENT_THREADS // count)
    if count < 16 or all(map(is_contiguous, reductions)):
        return min(useful, max(idle, writer.gpu.warp), _MOST_THREADS), True
    # Sixteen adjacent rows still fill the sectors that they read.
    return min(useful, idle, THREADS // 16), False


def without_stages(value: Expr, reduced: Callable[[Reduce], Expr]) -> Expr:
    """Stages that depend on the axes of another are left to that one's threads."""
    while ready := _outermost(value):
        value = replace_terms(value, {ready[0]: reduced(ready[0])})
    return value


def _outermost(value: Expr) -> list[Reduce]:
    """The stages that can be computed outside all others, each after those that it needs."""
    found = stages(value)
    bound = {axis for stage in found for axis in stage.axes}
    return [stage for stage in found if stage.free.isdisjoint(bound)]


def _points(axes: Sequence[Axis]) -> int:
    return hint(volume(axis.extent for axis in axes))
