"""Cut a long reduction that has few results into parts, which threads can share.

    y[c] = sum(x[r, c] for r < 1000)

becomes

    t[p, c] = sum(x[p * 15 + r, c] for r < 15)
    y[c] = sum(t[p, c] for p < 64) + sum(x[960 + r, c] for r < 40)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from docc.passes.usage import constants
from docc.sdfg import SDFG, Field, Graph, Map
from docc.sdfg.scalar import Expr, Reduce, fresh_axes, memlets, op, reduce
from docc.sdfg.symbolic import Axis, Size, coefficient, hint, volume
from docc.sdfg.terms import Term, Visit, rewrite, substitute

_PARTS = 64


def split_long_reductions(sdfg: SDFG) -> SDFG:
    """It needs the layouts, and leaves those of the parts open."""
    graph, constant = Graph.refilling(sdfg), constants(sdfg)
    for node in sdfg.body:
        graph.origin = node.origin
        is_open = isinstance(node, Map) and not node.update and node.writes[0] not in constant
        graph.add(_split(graph, node) if isinstance(node, Map) and is_open else node)
    return graph.finish()


def _split(graph: Graph, node: Map) -> Map:
    def rule(term: Term, visit: Visit) -> Expr | None:
        if not isinstance(term, Reduce):
            return None
        outer = {variable for variable in term.free if isinstance(variable, Axis)}
        if not outer.issubset(node.axes) or not _is_long(graph, term, outer):
            return None
        stage = Reduce(term.name, term.axes, visit(term.body), term.dtype)
        return _in_parts(graph, stage, [axis for axis in node.axes if axis in outer])

    return replace(node, value=rewrite(node.value, rule))


def _is_long(graph: Graph, stage: Reduce, outer: set[Axis]) -> bool:
    results, terms = (hint(volume(axis.extent for axis in axes)) for axes in (outer, stage.axes))
    if results * terms < 1 << 16:
        return False
    offsets = [graph.containers[m.container].offset(m.indices) for m in memlets(stage.body)]
    # Results that lie side by side are vectorised, so it takes more of them to occupy a team.
    side_by_side = any(coefficient(offset, axis) == 1 for offset in offsets for axis in outer)
    along = any(coefficient(offset, axis) == 1 for offset in offsets for axis in stage.axes)
    return results <= 256 and terms >= 512 if side_by_side and not along else results <= 4


def _in_parts(graph: Graph, stage: Reduce, outer: Sequence[Axis]) -> Expr:
    cut = next((axis for axis in stage.axes if hint(axis.extent) >= 16), stage.axes[0])
    others = [axis for axis in stage.axes if axis is not cut]
    parts = cut.extent if others and hint(cut.extent) <= 4 * _PARTS else _PARTS
    length = cut.extent // parts

    def stretch(start: Size, count: Size) -> Expr:
        (step,) = fresh_axes([count], stage.body, *stage.axes)
        return reduce(stage.name, [step, *others], substitute(stage.body, {cut: start + step}))

    part = Axis("part", parts)
    each = Field((part, *outer), stretch(part * length, length))
    partial = graph.store(Field.of(each.shape, each.at))
    (which,) = fresh_axes([parts], stage)
    total = reduce(stage.name, [which], partial.at(which, *outer))
    left = cut.extent - parts * length
    return (
        total if left == 0 else op(stage.name, total, stretch(parts * length, cut.extent % parts))
    )
