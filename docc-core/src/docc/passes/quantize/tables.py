"""Let the lookups in an embedding table read a rounded copy of it.

    y[i, k] = table[ids[i], k]

becomes

    y[i, k] = integers[ids[i], k] * steps[ids[i], k // 32]

so that nothing needs the floats once `prepare` has run.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Call, Container, Field, Node, Role
from docc.sdfg.scalar import Expr, Lookup, Memlet, cast, guarded
from docc.sdfg.terms import Term, Visit, rewrite, walk

_FEWEST_ROWS, _FEWEST_COLUMNS = 256, 16
"""A smaller table weighs nothing beside a model's layers."""


def table_reader(graph: Graph, rounded: Callable[[Field], Field]) -> Callable[[Node], Node]:
    """A function that changes one node. `rounded` adds a table's copy, and gives a view of it."""
    copy_of = cache(rounded)

    def rule(term: Term, visit: Visit) -> Expr | None:
        if not isinstance(term, Memlet) or not _is_table(graph.containers[term.container]):
            return None
        row, column = term.indices
        if not _is_looked_up(row) or _is_looked_up(column):
            return None
        element = copy_of(graph.containers[term.container].field).at(visit(row), column)
        return guarded(cast(element, term.dtype), visit(term.guard))

    def changed(node: Node) -> Node:
        return node if isinstance(node, Call) else node.rewritten(lambda term: rewrite(term, rule))

    return changed


def _is_table(container: Container) -> bool:
    match container:
        case Container(role=Role.PARAMETER, shape=(int(rows), int(columns)), is_table=True):
            is_large = rows >= _FEWEST_ROWS and columns >= _FEWEST_COLUMNS
            return is_large and container.dtype.arithmetic.name == "float32"
    return False


def _is_looked_up(position: object) -> bool:
    return any(isinstance(term, Lookup) for term in walk(position))
