"""A stage of a map, computed by a group of threads.

Each member reduces every n-th term. Members in one warp then combine by shuffles, and the rest
through shared memory. All of them end with the whole result.
"""

from __future__ import annotations

from docc.gpu.kernels import wide
from docc.gpu.kernels.writer import Group, Writer, combined, wrapping
from docc.schedule.reductions import accumulator_type, has_contiguous_axis, loop_nest
from docc.sdfg.scalar import Expr, Reduce, cast, const
from docc.sdfg.symbolic import Axis

_LONGEST_FLOAT32_SUM = 2048
"""Terms per thread."""


def is_contiguous(stage: Reduce) -> bool:
    """Whether neighbouring threads that take neighbouring terms read neighbouring memory."""
    return has_contiguous_axis(stage, 8)


def reduce_in_group(writer: Writer, stage: Reduce, group: Group) -> Expr:
    body, nest = writer.body, loop_nest(stage)
    dtype = accumulator_type(stage, _LONGEST_FLOAT32_SUM * group.size)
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
    body, nest, dtype = writer.body, loop_nest(stage), accumulator_type(stage, _LONGEST_FLOAT32_SUM)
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
