"""Three ways to vectorise a reduction.

unrolled    a small window is written out, and the map's inner axis is vectorised
along       the reduced axis is contiguous: each lane keeps a partial result
across      it is not: each lane reduces for its own element of the map
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from docc.codegen.body import Body
from docc.codegen.loops import Pointer
from docc.schedule.reductions import accumulated, accumulator_type, has_contiguous_axis, loop_nest
from docc.sdfg.dtypes import float32
from docc.sdfg.nodes import Map
from docc.sdfg.primitives import cost_of
from docc.sdfg.scalar import Expr, Memlet, Op, Reduce, Var, cast, const, memlets, op, select, stages
from docc.sdfg.symbolic import Axis, Size, hint, span, volume
from docc.sdfg.terms import Term, Visit, replace_terms, rewrite, substitute, walk
from docc_target_openmp.isa.cpu import Cpu

_LARGEST_WINDOW = 27
_MOST_REPEATS = 4
_LONGEST_FLOAT32_SUM = 512
"""Terms per lane."""
_ROWS_AT_ONCE = 8
"""Totals across lanes lie in memory, where each step waits for the last one's store."""
_CHEAP_TERM = 8
"""In cycles. A dearer term hides that wait."""


def cycles_of(value: Expr) -> int:
    """For one vector, roughly."""
    return 2 + sum(cost_of(term.name) for term in walk(value) if isinstance(term, Op))


def is_contiguous(stage: Reduce) -> bool:
    """Whether some axis of the stage is long enough for a vector, and steps through memory."""
    return has_contiguous_axis(stage, 16)


def unroll_windows(node: Map) -> Expr:
    """The map's value. Its last axis is the one that is vectorised."""
    inner = node.axes[-1]

    def uses(stage: Reduce) -> int:
        """How often each of its results is needed. Written out, it is computed that often."""
        return hint(volume(axis.extent for axis in node.axes if axis not in stage.free))

    def rule(term: Term, visit: Visit) -> Expr | None:
        if not isinstance(term, Reduce) or inner not in term.free or is_contiguous(term):
            return None
        if uses(term) > _MOST_REPEATS:
            return None
        extents = [axis.extent for axis in term.axes]
        body = visit(term.body)
        size = volume(extents) * sum(isinstance(part, Op | Memlet) for part in walk(body))
        if span(volume(extents))[1] > _LARGEST_WINDOW or not isinstance(size, int) or size > 600:
            return None
        places = itertools.product(*(range(hint(extent)) for extent in extents))
        first, *others = (substitute(body, dict(zip(term.axes, at, strict=True))) for at in places)
        # A sum starts from +0.0, which a first term of -0.0 does not change.
        total: Expr = accumulated(term.name, term.identity, first) if term.name == "add" else first
        for other in others:
            total = accumulated(term.name, total, other)
        return total

    return rewrite(node.value, rule)


def reduce_along(cpu: Cpu, body: Body, stage: Reduce) -> Expr:
    nest = loop_nest(stage)
    *outer, inner = nest.axes
    lanes = cpu.lanes(stage.dtype if stage.dtype.bytes >= 4 or _is_plain(stage) else float32)
    lanes = 1 if hint(inner.extent) < lanes else lanes
    nested = any(inner in part.free for part in stages(nest.value))
    # Several vectors of partial results hide the latency of an addition, as a dear term does.
    is_cheap = lanes > 1 and not nested and _is_cheap(nest.value)
    vectors = min(max(hint(inner.extent) // (4 * lanes), 1), 4) if is_cheap else 1
    dtype = accumulator_type(stage, _LONGEST_FLOAT32_SUM * lanes * vectors)
    # Compilers keep an array in a register only if each loop over it is one vector long.
    partials = [body.array(dtype, lanes, "partial") for _ in range(vectors)]
    first, *others = partials
    for partial in partials:
        with body.loop(lanes, "simd", "lane") as lane:
            body.store(partial.at(lane), const(stage.identity.value, dtype))

    def accumulate(
        partial: Pointer, at: Sequence[Size], start: Size, count: Size = lanes, skipped: Size = 0
    ) -> None:
        with body.loop(lanes, "serial" if nested else "simd", "lane", stop=count) as lane:
            term = cast(nest.over((), [*at, start + lane]).value, dtype)
            total = accumulated(stage.name, partial.at(lane), term)
            body.store(partial.at(lane), select(op("le", skipped, lane), total, partial.at(lane)))

    with body.loops(axis.extent for axis in outer) as at:
        whole, left = inner.extent // lanes, inner.extent % lanes
        if (blocks := whole // vectors) != 0:
            with body.loop(blocks, "rolled", "block") as block:
                for n, partial in enumerate(partials):
                    accumulate(partial, at, (block * vectors + n) * lanes)
        if whole % vectors != 0:
            with body.loop(whole, "rolled", "vector", start=blocks * vectors) as vector:
                accumulate(first, at, vector * lanes)
        if isinstance(inner.extent, int) and hint(left) > 1 and not nested:
            # A whole vector that ends with the row costs less than scalars for what is left.
            accumulate(first, at, inner.extent - lanes, skipped=lanes - left)
        elif left != 0:
            accumulate(first, at, whole * lanes, left)
    for other in others:
        with body.loop(lanes, "simd", "lane") as lane:
            body.store(first.at(lane), op(stage.name, first.at(lane), other.at(lane)))
    return cast(fold_lanes(body, stage.name, first, lanes), stage.dtype)


def _is_cheap(term: Expr) -> bool:
    """The stages within it count as known, since they are computed outside the loop."""
    known = {stage: Var("known", stage.dtype) for stage in stages(term)}
    parts = (part for part in walk(replace_terms(term, known)) if isinstance(part, Op))
    return 2 + sum(cost_of(part.name) for part in parts if memlets(part)) <= _CHEAP_TERM


def _is_plain(stage: Reduce) -> bool:
    return isinstance(stage.body, Memlet)


def fold_lanes(body: Body, name: str, partial: Pointer, lanes: int) -> Expr:
    """Combine partial results, one half with the other until one is left."""
    while (lanes := lanes // 2) > 0:
        with body.loop(lanes, "simd", "lane") as lane:
            body.store(partial.at(lane), op(name, partial.at(lane), partial.at(lanes + lane)))
    return partial.at(0)


def reduce_across(body: Body, value: Expr, lane: Axis, count: Size, later: set[Axis]) -> Expr:
    """Compute into arrays the stages that differ by lane, but not by a `later` axis.

    Gives `value` with those stages read from the arrays.
    """
    while True:
        bound = later.union(*(stage.axes for stage in stages(value)))
        ready = [
            s for s in stages(value) if lane in s.free and s.free.isdisjoint(bound - set(s.axes))
        ]
        if not ready:
            return value
        value = replace_terms(value, {ready[0]: _across(body, ready[0], lane, count)})


def _across(body: Body, stage: Reduce, lane: Axis, count: Size) -> Expr:
    dtype, nest = accumulator_type(stage, _LONGEST_FLOAT32_SUM), loop_nest(stage)
    totals = body.array(dtype, hint(lane.extent), "totals")
    with body.loop(lane.extent, "simd", "lane") as position:
        body.store(totals.at(position), const(stage.identity.value, dtype))

    def accumulate(at: Sequence[Size], rows: Sequence[Size]) -> None:
        values = [nest.over((), [*at, row]).value for row in rows]
        term, *others = (reduce_across(body, value, lane, count, set()) for value in values)
        for other in others:
            term = accumulated(stage.name, term, other)
        with body.loop(lane.extent, "simd", "lane", stop=count) as position:
            term = cast(substitute(term, {lane: position}), dtype)
            body.store(totals.at(position), accumulated(stage.name, totals.at(position), term))

    *outer, rows = nest.shape
    is_cheap = not stages(nest.value) and cycles_of(nest.value) <= _CHEAP_TERM
    step = _ROWS_AT_ONCE if is_cheap and hint(rows) >= _ROWS_AT_ONCE else 1
    with body.loops(outer) as at:
        with body.loop(rows // step, "serial", "rows") as n:
            accumulate(at, [n * step + row for row in range(step)])
        if rows % step != 0:
            with body.loop(rows, "serial", "row", start=rows // step * step) as row:
                accumulate(at, [row])
    return cast(totals.at(lane), stage.dtype)
