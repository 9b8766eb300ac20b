"""Move the work on a loop's parameters out of its step, to where `prepare` can take it.

    loop(h, w):  t = panels(w); h' = tiled_matmul(h, t)

becomes

    t = panels(w)
    loop(h, t):  h' = tiled_matmul(h, t)
"""

from __future__ import annotations

from dataclasses import replace

from docc.passes.simplify import remove_dead_nodes, renamed
from docc.passes.usage import constants
from docc.sdfg import SDFG, Container, Graph, Loop, Role


def hoist_from_loops(sdfg: SDFG) -> SDFG:
    if not any(map(_has_parameters, sdfg.body)):
        return sdfg
    graph = Graph.refilling(sdfg)
    for node in sdfg.body:
        graph.add(
            _hoisted(graph, node) if isinstance(node, Loop) and _has_parameters(node) else node
        )
    return remove_dead_nodes(graph.finish())


def _has_parameters(node: object) -> bool:
    return isinstance(node, Loop) and bool(node.step.having(Role.PARAMETER))


def _hoisted(graph: Graph, loop: Loop) -> Loop:
    """Adds the hoisted nodes to `graph`. The loop then takes their results, if it reads them."""
    step, steady = loop.step, constants(loop.step)
    outside = dict(zip((c.name for c in step.inputs), loop.reads, strict=True))
    made = [c for c in step.having(Role.TRANSIENT) if c.name in steady]
    outside |= {c.name: graph.declare(c.dtype, c.shape, strides=c.strides).name for c in made}
    body = []
    for node in step.body:
        if node.writes and steady.issuperset(node.writes):
            graph.add(renamed(node, outside))
        else:
            body.append(node)

    read = {name for node in body for name in node.reads}
    tested = {name for node in loop.condition.body for name in node.reads}
    kept = [
        (own, other)
        for own, other in zip(step.inputs, loop.condition.inputs, strict=True)
        if own.role is Role.INPUT or own.name in read or other.name in tested
    ]
    passed = [replace(c, role=Role.PARAMETER) for c in made if c.name in read]
    unused = [replace(c, name=f"unused_{c.name}") for c in passed]
    inputs = [*(own for own, _ in kept), *passed]
    return replace(
        loop,
        reads=tuple(outside[c.name] for c in inputs),
        step=_taking(step, inputs).with_body(body),
        condition=_taking(loop.condition, [*(other for _, other in kept), *unused]),
    )


def _taking(sdfg: SDFG, inputs: list[Container]) -> SDFG:
    first = {c.name: c for c in inputs}
    others = sdfg.having(Role.TRANSIENT, Role.OUTPUT)
    return replace(sdfg, containers=first | {c.name: c for c in others if c.name not in first})
