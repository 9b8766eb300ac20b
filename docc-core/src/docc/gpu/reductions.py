"""A stage of a map, computed by a group of threads.

Each member reduces every n-th term. Members in one warp then combine by shuffles, and the rest
through shared memory. All of them end with the whole result.
"""

from __future__ import annotations

from docc.gpu import wide
from docc.gpu.writer import Group, Writer, combined, wrapping
from docc.sdfg.dtypes import DType, float32, float64
from docc.sdfg.nodes import Map
from docc.sdfg.reindex import merged, reordered, stride
from docc.sdfg.scalar import TRUE, Expr, Memlet, Reduce, cast, const, memlets, stages
from docc.sdfg.symbolic import Axis, hint, span, volume
from docc.sdfg.terms import free

_LONGEST_FLOAT32_SUM = 2048
"""Terms per thread. A longer sum is kept in float64, or its error would grow with it."""


def is_contiguous(stage: Reduce) -> bool:
    """Whether neighbouring threads that take neighbouring terms read neighbouring memory."""
    return any(hint(axis.extent) >= 8 and _step(stage, axis) <= 1 for axis in stage.axes)


def reduce_in_group(writer: Writer, stage: Reduce, group: Group) -> Expr:
    body, nest, dtype = writer.body, _nest(stage), _accumulator(stage, group.size)
    *outer, inner = nest.axes
    lane = wide.lanes_along(inner.extent, inner, nest.value)
    total = body.variable(const(stage.identity.value, dtype), "total")
    shape = [*(axis.extent for axis in outer), inner.extent // lane.extent]
    with writer.spread(shape, group) as (*at, last):
        terms = nest.over((), [*at, last * lane.extent + wide.as_index(lane)]).value
        for term in wide.per_lane(body, terms, lane):
            body.assign(total, combined(stage.name, total, cast(term, dtype)))
    return body.let(cast(gather(writer, stage.name, total, group), stage.dtype), stage.name)


def reduce_in_lanes(writer: Writer, stage: Reduce, lane: Axis) -> Expr:
    """By one thread, for each of the lanes on which the stage depends."""
    body, nest, dtype = writer.body, _nest(stage), _accumulator(stage, 1)
    totals = body.array(dtype, wide.count_of(lane), "totals")
    for n in range(wide.count_of(lane)):
        body.store(totals.at(n), const(stage.identity.value, dtype))
    with body.loops(nest.shape) as at:
        for n, term in enumerate(wide.per_lane(body, nest.over((), at).value, lane)):
            body.store(totals.at(n), combined(stage.name, totals.at(n), cast(term, dtype)))
    return cast(totals.at(lane), stage.dtype)


def gather(writer: Writer, name: str, value: Expr, group: Group) -> Expr:
    """Combine the members' values. The whole block must call it."""
    body = writer.body
    shuffled = min(group.size, writer.gpu.warp) if group.step == 1 else 1
    total = body.variable(value, "total")
    for bit in range(shuffled.bit_length() - 1):
        body.assign(total, wrapping(name, total, writer.shuffle(total, 1 << bit)))
    if group.size > shuffled:
        of_thread, first = writer.publish(total), writer.thread - group.member * group.step
        body.assign(total, of_thread(first))
        with body.loop(group.size // shuffled, name="part", start=1) as part:
            other = of_thread(first + part * shuffled * group.step)
            body.assign(total, wrapping(name, total, other))
    return total


def _nest(stage: Reduce) -> Map:
    """The stage's loops as a map without a target, in memory's order and merged if possible."""
    nest = Map(stage.axes, Memlet("", (), stage.dtype, TRUE), stage.body)
    nest = reordered(nest, sorted(stage.axes, key=lambda axis: -_step(stage, axis)))
    for d in reversed(range(0 if stages(nest.value) else len(nest.axes) - 1)):
        nest = merged(nest, d) or nest
    return nest


def _step(stage: Reduce, axis: Axis) -> int:
    """The longest jump in memory that a step of `axis` causes."""
    offsets = (access.indices[0] for access in memlets(stage.body))
    return max((stride(x, axis) for x in offsets if axis in free(x)), default=0)


def _accumulator(stage: Reduce, threads: int) -> DType:
    terms = span(volume(axis.extent for axis in stage.axes))[1] / threads
    is_long = stage.name == "add" and stage.dtype is float32 and terms > _LONGEST_FLOAT32_SUM
    return float64 if is_long else stage.dtype
