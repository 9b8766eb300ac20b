"""How a kernel's finished elements reach memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from docc.sdfg.nodes import Library
from docc.sdfg.reindex import recombined
from docc.sdfg.scalar import Expr, Memlet
from docc.sdfg.symbolic import Size
from docc.sdfg.terms import replace_terms


def after_epilogue(node: Library, at: Sequence[Size], result: Expr) -> tuple[Memlet, Expr]:
    """Where one element of the operation's result goes, and what the epilogue makes of it."""
    placed = replace(node, operands=()).over((), at).rewritten(recombined)
    return placed.target, replace_terms(placed.value, {node.result: result})
