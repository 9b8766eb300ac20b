"""The loops and the accumulator of a stage, which is one reduction within a map."""

from __future__ import annotations

from docc.sdfg.dtypes import DType, float32, float64
from docc.sdfg.nodes import Map
from docc.sdfg.reindex import merged, reordered, stride
from docc.sdfg.scalar import TRUE, Expr, Memlet, Op, Reduce, memlets, op, stages
from docc.sdfg.symbolic import Axis, hint, span, volume
from docc.sdfg.terms import free


def has_contiguous_axis(stage: Reduce, length: int) -> bool:
    """Whether some axis of at least this length steps through adjacent elements."""
    return any(hint(axis.extent) >= length and _step(stage, axis) <= 1 for axis in stage.axes)


def loop_nest(stage: Reduce) -> Map:
    """The stage's loops as a map without a target, in the order of memory, merged if possible."""
    nest = Map(stage.axes, Memlet("", (), stage.dtype, TRUE), stage.body)
    nest = reordered(nest, sorted(stage.axes, key=lambda axis: -_step(stage, axis)))
    for d in reversed(range(0 if stages(nest.value) else len(nest.axes) - 1)):
        nest = merged(nest, d) or nest
    return nest


def accumulator_type(stage: Reduce, float32_terms: int) -> DType:
    """A sum of more than `float32_terms` is kept in float64, or its error would grow with it."""
    is_long = span(volume(axis.extent for axis in stage.axes))[1] > float32_terms
    return float64 if is_long and stage.name == "add" and stage.dtype is float32 else stage.dtype


def accumulated(name: str, total: Expr, term: Expr) -> Expr:
    """One step of a reduction. A sum of products takes a fused multiply-add."""
    if name == "add" and term.dtype.is_float and isinstance(term, Op) and term.name == "mul":
        return op("fma", *term.operands, total)
    return op(name, total, term)


def _step(stage: Reduce, axis: Axis) -> int:
    """The longest jump in memory that a step of `axis` causes."""
    offsets = (access.indices[0] for access in memlets(stage.body))
    return max((stride(x, axis) for x in offsets if axis in free(x)), default=0)
