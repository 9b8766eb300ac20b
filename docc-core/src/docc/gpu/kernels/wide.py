"""Wide accesses: one thread reads or writes several neighbouring elements at once.

An expression that has a free axis from `lanes` stands for that many values. Each of its memlets
that provably walks an aligned run of elements becomes one vector access:

    x[4 * i + lane] + y[lane * 7]        v = x[4 * i : 4 * i + 4];  v[0] + y[0], v[1] + y[7], ...
"""

from __future__ import annotations

from collections.abc import Sequence

from docc.codegen.body import Body
from docc.codegen.loops import intrinsic
from docc.gpu.hardware import VECTOR_BYTES
from docc.sdfg.dtypes import DType, int8, uint8
from docc.sdfg.nodes import Field
from docc.sdfg.reindex import recombined
from docc.sdfg.scalar import TRUE, Expr, Memlet, Op, Reduce, guarded, index, memlets, op, widen
from docc.sdfg.symbolic import Axis, Size, coefficient
from docc.sdfg.terms import Term, Visit, rewrite, substitute

WIDTH = 4
"""The lanes of a whole vector of float32."""


def lanes(count: int) -> Axis:
    return Axis("lane", count)


def as_index(lane: Axis) -> Size:
    return 0 if lane.extent == 1 else lane


def count_of(lane: Axis) -> int:
    assert isinstance(lane.extent, int)
    return lane.extent


def lanes_along(extent: Size, axis: Axis, *roots: Expr) -> Axis:
    """As many as fill a vector of the contiguous accesses and divide the extent, or else one."""
    types = {x.dtype for x in memlets(*roots) if coefficient(x.indices[0], axis) == 1}
    are_narrow = any(x.is_half for x in types) and all(x.bytes <= 2 for x in types)
    widths = [2 * WIDTH, WIDTH] if are_narrow else [WIDTH] if types else []
    return lanes(next((width for width in widths if extent % width == 0), 1))


def per_lane(body: Body, value: Expr, lane: Axis) -> list[Expr]:
    """Write the vector loads that `value` needs, and give its value in each lane."""

    def rule(term: Term, visit: Visit) -> Term | None:
        if lane not in term.free or isinstance(term, Reduce):
            return term
        if isinstance(term, Memlet) and (vector := widened(term, lane)) is not None:
            return Op("lane", (body.let(vector, "vector"), index(lane)), term.dtype)
        return None

    loaded = rewrite(value, rule)
    return [substitute(loaded, {lane: n}) for n in range(count_of(lane))]


def run_of(
    body: Body, x: Field, line: Sequence[Size], n: Size, count: int, wanted: Expr = TRUE
) -> list[Expr]:
    """Load the n-th `count` elements of a line, and widen them. Past its end they are zeros."""
    lane, length = lanes(count), x.shape[-1]
    inside = op("lt", n * count + (0 if length % count == 0 else lane), length)
    value = guarded(recombined(x.at(*line, n * count + lane)), wanted & inside)
    return per_lane(body, widen(value), lane)


def as_vector(body: Body, value: Expr, lane: Axis) -> Expr:
    if (vector := widened(value, lane)) is not None:
        return vector
    if (operation := _half_arithmetic(value)) is not None:
        name, *operands = operation
        vectors = (body.let(as_vector(body, x, lane), "vector") for x in operands)
        return intrinsic(
            f"docc_{name}_{value.dtype}s", *vectors, dtype=value.dtype.vector(count_of(lane))
        )
    return packed(per_lane(body, value, lane))


def packed(values: Sequence[Expr]) -> Expr:
    dtype = values[0].dtype
    return intrinsic(f"docc_pack_{dtype}", *values, dtype=dtype.vector(len(values)))


def store(body: Body, target: Memlet, value: Expr, lane: Axis) -> None:
    if (vector := widened(target, lane)) is not None:
        body.store(vector, as_vector(body, value, lane))
        return
    for n, element in enumerate(per_lane(body, value, lane)):
        body.store(substitute(target, {lane: n}), element)


def widened(access: Expr, lane: Axis) -> Memlet | None:
    """The one vector access that does it for all lanes, if there is one."""
    if not isinstance(access, Memlet):
        return None
    (offset,), count = access.indices, count_of(lane)
    if not _has_vector(access.dtype, count) or lane in access.guard.free:
        return None
    if coefficient(offset, lane) != 1 or (offset - lane) % count != 0:
        return None
    return Memlet(access.container, (offset - lane,), access.dtype.vector(count), access.guard)


def _half_arithmetic(value: Expr) -> tuple[str, Expr, Expr] | None:
    """One operation on half-precision values rounds the same with or without float32 between."""
    match value:
        case Op("narrow" | "cast", (Op(name, (Op("cast", (a,)), Op("cast", (b,)))),)):
            if name in _IN_PAIRS and value.dtype.is_half and a.dtype is b.dtype is value.dtype:
                return name, a, b
    return None


def _has_vector(dtype: DType, count: int) -> bool:
    """Whether `docc_gpu.h` has the type."""
    if dtype in (int8, uint8):
        return count == VECTOR_BYTES
    return (dtype.is_float or dtype.bytes >= 4) and count > 1 and count * dtype.bytes in _SIZES


_IN_PAIRS = "add", "sub", "mul"
_SIZES = (VECTOR_BYTES // 2, VECTOR_BYTES)
