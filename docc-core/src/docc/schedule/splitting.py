"""Cut a long reduction that has few results into parts, which can run at the same time.

    y[c] = sum(x[r, c] for r < 1024)

becomes

    t[p, c] = sum(x[p * 16 + r, c] for r < 16)
    y[c] = sum(t[p, c] for p < 64)

A target says which reductions to cut, and where.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from docc.sdfg import SDFG, Field, Graph, Map
from docc.sdfg.scalar import Expr, Reduce, fresh_axes, reduce
from docc.sdfg.symbolic import Axis, Size
from docc.sdfg.terms import Term, Visit, rewrite


def split_stages(
    sdfg: SDFG,
    is_long: Callable[[Reduce, Sequence[Axis]], bool],
    in_parts: Callable[[Graph, Reduce, Sequence[Axis]], Expr],
    skipped: Collection[str] = (),
) -> SDFG:
    """Replace each stage that `is_long` by its value `in_parts`.

    Both get the stage, and the axes of the map on which it depends.
    """

    def with_parts(graph: Graph, node: Map) -> Map:
        def rule(term: Term, visit: Visit) -> Expr | None:
            if not isinstance(term, Reduce):
                return None
            # A stage that depends on the axes of another is computed within that one's loops.
            is_nested = any(isinstance(v, Axis) and v not in node.axes for v in term.free)
            outer = [axis for axis in node.axes if axis in term.free]
            if is_nested or not is_long(term, outer):
                return None
            stage = Reduce(term.name, term.axes, visit(term.body), term.dtype)
            return in_parts(graph, stage, outer)

        return replace(node, value=rewrite(node.value, rule))

    return split_maps(sdfg, with_parts, skipped)


def split_maps(sdfg: SDFG, split: Callable[[Graph, Map], Map], skipped: Collection[str]) -> SDFG:
    """Replace each map by the nodes that `split` adds to the graph, and the map that it gives.

    Updates stay as they are, and so do the maps that write one of the `skipped` containers.
    """
    graph = Graph.refilling(sdfg)
    for node in sdfg.body:
        graph.origin = node.origin
        if isinstance(node, Map) and not node.update and node.writes[0] not in skipped:
            node = split(graph, node)
        graph.add(node)
    return graph.finish()


def reduce_parts(name: str, parts: Field, at: Sequence[Size], axis: int = 0) -> Expr:
    """Combine the partial results along `axis` of `parts`. `at` indexes its other axes."""
    (part,) = fresh_axes([parts.shape[axis]], *at)
    return reduce(name, [part], parts.at(*at[:axis], part, *at[axis:]))
