"""The innermost loop of a map, with the guards of padding taken out of its middle.

    for i < 226: y[i] = x[i - 1 if 0 <= i - 1 < 224]

becomes

    for 1 <= i < 225: y[i] = x[i - 1]
    for the i before and after those: y[i] = x[i - 1 if 0 <= i - 1 < 224]

Compilers turn a guarded load into a masked or a scalar one, which is several times slower.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from docc.codegen.body import Body
from docc.codegen.loops import Pointer
from docc.sdfg.scalar import TRUE, Expr, Memlet, Op, as_size, may_fault, memlets, op, select, stages
from docc.sdfg.symbolic import Axis, Size, coefficient, hint, larger, smaller
from docc.sdfg.terms import replace_terms, substitute
from docc_target_openmp.kernels.reductions import cycles_of
from docc_target_openmp.writer import Writer, either

Stores = Sequence[tuple[Memlet, Expr]]

_DEAR = 20
"""In cycles: about those of `exp`."""
_MOST_ZEROS = 4096


def write_innermost(writer: Writer, lane: Axis, count: Size, stores: Stores, lanes: int) -> None:
    """Do the stores for each value of `lane` below `count`."""
    body, values = writer.body, [value for _, value in stores]
    reductions = stages(*values)
    kind = "serial" if any(lane in stage.free for stage in reductions) else "simd"

    def loop(start: Size, stop: Size, replaced: Mapping[Expr, Expr]) -> None:
        with body.loop(lane.extent, kind, start=start, stop=stop) as position:
            for target, value in stores:
                known = replace_terms(value, replaced)
                here = {lane: position}
                body.store(substitute(target, here), substitute(known, here))

    guards = (part for access in memlets(*values) for part in _conjuncts(access.guard))
    slacks = {guard: slack for guard in guards if (slack := _slack(guard, lane)) is not None}
    if kind == "simd" and not slacks and _has_dear_remainder(count, values, lanes):
        loop(0, count // lanes * lanes, {})
        _write_remainder(body, lane, hint(count), stores, lanes)
        return
    if not slacks or reductions or may_fault(*values):
        loop(0, count, {})
        return

    holding: dict[Expr, Expr] = dict.fromkeys(slacks, TRUE)
    low: Size = 0
    high = count
    steady: Expr = TRUE
    for guard, (base, step) in slacks.items():
        if step > 0:
            low = larger(low, -(base // step))
        elif step < 0:
            high = smaller(high, base // -step + 1)
        else:
            steady = steady & guard
    if (low, high) == (0, count):
        with body.when(steady):
            loop(0, count, holding)
        if steady is not TRUE:
            with body.otherwise():
                loop(0, count, dict(_redirected(writer, lane, values)))
        return
    low = body.size(smaller(low, count), lane.extent + 1, "low")
    high = body.size(select(steady, larger(high, low), low), lane.extent + 1, "high")
    # The guards hold only if there is a middle, and a load that all lanes share leaves the loop.
    with body.when(op("lt", low, high)):
        loop(low, high, holding)
    with body.loop(2, "rolled", "side") as side:
        loop(side * high, low + side * (count - low), {})


def _redirected(writer: Writer, lane: Axis, values: Sequence[Expr]) -> Iterator[tuple[Expr, Expr]]:
    """Plain loads for those that are guarded alike in all lanes. They read zeros where it fails."""
    if not isinstance(extent := lane.extent, int) or extent > _MOST_ZEROS:
        return
    zeros = cache(lambda dtype: writer.zeros(dtype, extent))
    for access in memlets(*values):
        (offset,), guard = access.indices, access.guard
        if guard is not TRUE and lane not in guard.free and coefficient(offset, lane) == 1:
            start = Pointer(access.container, offset - lane, access.dtype)
            source = either(guard, start, zeros(access.dtype))
            yield access, writer.body.pointer(source, access.dtype, "source").at(lane)


def _has_dear_remainder(count: Size, values: Sequence[Expr], lanes: int) -> bool:
    if not isinstance(count, int) or count < lanes or may_fault(*values):
        return False
    return count % lanes > 1 and all(cycles_of(value) >= _DEAR for value in values)


def _write_remainder(body: Body, lane: Axis, count: int, stores: Stores, lanes: int) -> None:
    """Compilers finish a loop with scalars. This computes one more vector, and keeps its end."""
    for target, value in stores:
        last = body.array(value.dtype, lanes, "last")
        with body.loop(lanes, "simd", "lane") as i:
            body.store(last.at(i), substitute(value, {lane: count - lanes + i}))
        with body.loop(lanes, "unrolled", "lane", start=-count % lanes) as i:
            body.store(substitute(target, {lane: count - lanes + i}), last.at(i))


def _conjuncts(guard: Expr) -> Iterator[Expr]:
    if isinstance(guard, Op) and guard.name == "and":
        for operand in guard.operands:
            yield from _conjuncts(operand)
    else:
        yield guard


def _slack(guard: Expr, lane: Axis) -> tuple[Size, int] | None:
    """`base` and `step` such that the guard says `base + step * lane >= 0`."""
    if not isinstance(guard, Op) or guard.name not in ("lt", "le"):
        return None
    left, right = map(as_size, guard.operands)
    if left is None or right is None:
        return None
    slack = right - left - int(guard.name == "lt")
    step = coefficient(slack, lane)
    return (slack - step * lane, step) if isinstance(step, int) else None
