"""Rewrites that change rounding, and so belong to `math="fast"` alone."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from docc.passes.usage import constants
from docc.sdfg.nodes import SDFG, Computation, Field, Library
from docc.sdfg.scalar import Expr, Memlet, Op, Var
from docc.sdfg.terms import Term, Visit, replace_terms, rewrite, substitute, walk


def skip_rounding(sdfg: SDFG) -> SDFG:
    """Keep float32 between fused half-precision operators. Explicit casts stay.

        y = narrow(float32(narrow(a + b)) * c)

    becomes

        y = narrow((a + b) * c)
    """

    def rule(term: Term, visit: Visit) -> Expr | None:
        match term:
            case Op("cast", (Op("narrow", (wide,)),)) if wide.dtype is term.dtype:
                return visit(wide)  # type: ignore[no-any-return]
        return None

    return sdfg.with_body(
        node.rewritten(lambda term: rewrite(term, rule)) if isinstance(node, Computation) else node
        for node in sdfg.body
    )


def fold_scales(sdfg: SDFG) -> SDFG:
    """Move a constant factor per channel, such as batch norm's, into constant weights.

        y[o] = (conv(x, w[o]) + b[o]) * s[o]

    becomes

        y[o] = conv(x, w[o] * s[o]) + b[o] * s[o]
    """
    constant = constants(sdfg)
    return sdfg.with_body(
        _folded(node, constant) if isinstance(node, Library) else node for node in sdfg.body
    )


def _folded(node: Library, constant: set[str]) -> Library:
    scalable = node.operation.scalable(len(node.axes))
    if scalable is None:
        return node
    axis, which, its_axis = scalable
    weight = node.operands[which]
    if not isinstance(weight.value, Memlet) or weight.value.container not in constant:
        return node

    def is_per_channel(term: Expr) -> bool:
        fixed = isinstance(term, Memlet) and term.container in constant
        return fixed and term.free <= {node.axes[axis]} and term.dtype is weight.dtype

    uses = Counter(part for term in walk(node.value) for part in term.parts)
    for term in walk(node.value):
        match term:
            case Op("mul", (Var() as scaled, scale)):
                unscaled: Expr = scaled
            case Op("mul", (Op("add", (Var(), bias)) as scaled, scale)) if is_per_channel(bias):
                unscaled = node.result + bias * scale
            case _:
                continue
        if is_per_channel(scale) and uses[node.result] == uses[scaled] == 1:
            factor = substitute(scale, {node.axes[axis]: weight.axes[its_axis]})
            operands = list(node.operands)
            operands[which] = Field(weight.axes, weight.value * factor)
            value = replace_terms(node.value, {term: unscaled})
            return replace(node, operands=tuple(operands), value=value)
    return node
