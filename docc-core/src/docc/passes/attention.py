"""Recognise attention that a model spells out, so that its scores need never be stored.

    s[l, k] = matmul(q, keys) / 8 + mask[l, k]
    p[l, k] = softmax(s[l, :])[k]
    y = matmul(p, v)

becomes

    y = attention(q, keys', v, mask)
"""

from __future__ import annotations

import math
from dataclasses import replace

from docc.passes.usage import Usage
from docc.sdfg.nodes import SDFG, Field, Library, Map, Node, positions
from docc.sdfg.operations import Attention, Matmul
from docc.sdfg.reindex import recombined
from docc.sdfg.scalar import (
    TRUE,
    Const,
    Expr,
    Memlet,
    Op,
    Reduce,
    equal,
    may_fault,
    op,
    select,
)
from docc.sdfg.terms import substitute, walk


def recognise_attention(sdfg: SDFG) -> SDFG:
    usage = Usage(sdfg)
    for position, node in enumerate(sdfg.body):
        if isinstance(node, Library) and isinstance(node.operation, Matmul):
            _recognise(usage, position, node)
    return usage.finish()


def _recognise(usage: Usage, position: int, second: Library) -> None:
    weights, v = second.operands
    if not weights.dtype.is_float or weights.dtype.is_half:
        return
    softmax = _sole_producer(usage, weights.value)
    if not isinstance(softmax, Map) or not usage.defines_in_order(softmax):
        return
    assert isinstance(weights.value, Memlet)
    element = recombined(Field(softmax.axes, softmax.value).at(*weights.value.indices))
    if (found := _softmax_of(Field(weights.axes, element))) is None:
        return
    scores, safe = found
    first = _sole_producer(usage, scores)
    if not isinstance(first, Library) or not isinstance(first.operation, Matmul):
        return
    if first.shape != weights.shape or first.operands[0].dtype is not weights.dtype:
        return
    placed = first.over(weights.axes, positions(weights.axes)).rewritten(recombined)
    if placed.target is not scores or (affine := _affine(placed.value, first.result)) is None:
        return

    (q, turned), (scale, bias) = first.operands, affine
    *batch, depth, keys = turned.shape
    k = Field.of((*batch, keys, depth), lambda *at: turned.at(*at[:-2], at[-1], at[-2]))
    operands = (q, k, v) if bias is None else (q, k, v, Field(weights.axes, bias))
    origin = tuple(dict.fromkeys(first.origin + softmax.origin + second.origin))
    operation = Attention(scale, causal=False, safe=safe)
    usage.put(position, replace(second, operation=operation, operands=operands, origin=origin))


def _sole_producer(usage: Usage, access: Expr) -> Node | None:
    """The node that computes what `access` reads, if it does so for one reader alone."""
    if not isinstance(access, Memlet) or access.guard is not TRUE or may_fault(access):
        return None
    writers, readers = usage.writers[access.container], usage.readers[access.container]
    if len(writers) != 1 or len(readers) != 1:
        return None
    producer = usage.nodes[min(writers)]
    is_whole = isinstance(producer, Map | Library) and usage.defines_transient(producer)
    return producer if is_whole else None


def _softmax_of(weights: Field) -> tuple[Expr, bool] | None:
    """The scores whose softmax along the last axis this is, and whether it is a safe one."""
    key, reductions = weights.axes[-1], [t for t in walk(weights.value) if isinstance(t, Reduce)]
    if len(reductions) != 2:
        return None
    peak, total = reductions
    kinds = [(stage.name, [axis.extent for axis in stage.axes]) for stage in reductions]
    if kinds != [("max", [key.extent]), ("add", [key.extent])] or key in peak.free:
        return None
    scores = substitute(peak.body, {peak.axes[0]: key})
    power = op("exp", scores - peak)
    if key in total.free or substitute(total.body, {total.axes[0]: key}) is not power:
        return None
    plain = power * (1 / total)
    forms = {plain: False, select(equal(peak, -math.inf), 0, plain): True}
    return (scores, forms[weights.value]) if weights.value in forms else None


def _affine(value: Expr, result: Expr) -> tuple[float, Expr | None] | None:
    """`scale` and `bias`, if the value is `result * scale + bias` with a finite, constant scale."""
    if value is result:
        return 1.0, None
    if not isinstance(value, Op) or len(value.operands) != 2 or may_fault(value):
        return None
    inner, other = value.operands
    if value.name in ("add", "mul") and result in walk(other):
        inner, other = other, inner
    if result in walk(other) or (found := _affine(inner, result)) is None:
        return None
    scale, bias = found
    if value.name == "add":
        return scale, other if bias is None else bias + other
    if value.name in ("mul", "div") and bias is None and isinstance(other, Const) and other.value:
        scale = scale * other.value if value.name == "mul" else scale / other.value
        return (scale, None) if 1e-30 < abs(scale) < 1e30 else None
    return None
