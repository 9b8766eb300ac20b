"""Replace each library node by the target's best plan for it, or by its reference expansion.

    y = matmul(x, w)

may become

    t[panel, k, lane] = w[k, panel * 64 + lane]
    y = tiled_matmul(x, t)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from docc.passes.layout import choose_layouts
from docc.passes.usage import constants
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import REARRANGE, SDFG, Field, Library, Operation
from docc.sdfg.scalar import memlets
from docc.sdfg.symbolic import Size, Symbol
from docc.sdfg.terms import free


class Planned(Operation):
    """An operation that a plan has made for its target's scheduler. No pass replaces it."""


@dataclass(frozen=True)
class Plan:
    """One way to compute a library node."""

    name: str
    cost: float
    """Estimated cycles. They need only rank the plans of one node."""
    apply: Callable[[Graph], None]
    """Adds the nodes that stand for it: maps, and library nodes with `Planned` operations."""
    products: Size | None = None
    """How many multiply-adds it does, if fewer than the operation's definition."""


@dataclass(frozen=True)
class Site:
    """A library node, with what a plan may know about its surroundings."""

    node: Library
    sdfg: SDFG
    """Its containers have their layouts."""
    constants: frozenset[str]
    fast_math: bool

    def is_constant(self, operand: Field) -> bool:
        """Whether `prepare` will do any work on the operand, so that the work costs nothing."""
        sized = any(isinstance(v, Symbol) for x in (*operand.axes, operand.value) for v in free(x))
        return not sized and all(m.container in self.constants for m in memlets(operand.value))


Planner = Callable[[Site], Iterable[Plan]]
Chooser = Callable[[Site, Sequence[Plan]], Plan]


def cheapest(site: Site, plans: Sequence[Plan]) -> Plan:
    return min(plans, key=lambda plan: (plan.cost, plan.name))


def implement_library_nodes(sdfg: SDFG, planner: Planner, choose: Chooser, fast_math: bool) -> SDFG:
    """An expansion may hold simpler library nodes, which the next round takes."""
    while any(map(_is_open, sdfg.body)):
        sdfg = choose_layouts(sdfg)
        graph, constant = Graph.refilling(sdfg), frozenset(constants(sdfg))
        for node in sdfg.body:
            graph.origin = node.origin
            if not (isinstance(node, Library) and _is_open(node)):
                graph.add(node)
            elif plans := list(planner(site := Site(node, sdfg, constant, fast_math))):
                _follow(choose(site, plans), node, graph)
            else:
                graph.expand(node)
        sdfg = graph.finish()
    return sdfg


def _follow(plan: Plan, node: Library, graph: Graph) -> None:
    """Apply the plan, and note it on the planned nodes that it adds."""
    start = len(graph.body)
    graph.origin = tuple(replace(origin, operator=REARRANGE) for origin in node.origin[:1])
    plan.apply(graph)
    name = f"{type(node.operation).__name__.lower()}: {plan.name}"
    products = plan.products or node.operation.products(node.shape, *node.operands)
    for position, added in enumerate(graph.body[start:], start):
        if isinstance(added, Library) and not _is_open(added):
            graph.body[position] = replace(added, origin=node.origin, plan=name, products=products)
            products = 0


def _is_open(node: object) -> bool:
    return isinstance(node, Library) and not isinstance(node.operation, Planned)
