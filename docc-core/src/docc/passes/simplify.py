"""Remove work that is never used, or done twice.

    t0 = exp(x); t1 = exp(x); t2 = sin(x); y = t0 + t1

becomes

    t0 = exp(x); y = t0 + t0
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from docc.passes.usage import Usage
from docc.sdfg.nodes import SDFG, Call, Computation, Extern, Measure, Node
from docc.sdfg.scalar import Expr, Memlet, memlet
from docc.sdfg.terms import Term, Visit, rewrite


def remove_dead_nodes(sdfg: SDFG) -> SDFG:
    needed = {container.name for container in sdfg.outputs}
    kept = []
    for node in reversed(sdfg.body):
        if _has_effects(node) or needed.intersection(node.writes):
            needed.update(node.reads)
            kept.append(node)
    return sdfg.with_body(reversed(kept))


def share_equal_nodes(sdfg: SDFG) -> SDFG:
    usage = Usage(sdfg)
    first: dict[object, str] = {}
    names: dict[str, str] = {}
    body = []
    for original in sdfg.body:
        node = renamed(original, names)
        if isinstance(node, Computation) and usage.defines_transient(node):
            container = sdfg.containers[node.target.container]
            key = (renamed(node, {container.name: ""}), container.shape, container.strides)
            if first.setdefault(key, container.name) != container.name:
                names[container.name] = first[key]
                continue
        body.append(node)
    return sdfg.with_body(body)


def renamed(node: Node, names: Mapping[str, str]) -> Node:
    """With other names for some containers."""
    if not any(name in names for name in (*node.reads, *node.writes)):
        return node
    if isinstance(node, Call):
        reads, writes = (tuple(names.get(n, n) for n in ns) for ns in (node.reads, node.writes))
        return replace(node, reads=reads, writes=writes)

    def rename(term: Term, visit: Visit) -> Expr | None:
        if isinstance(term, Memlet) and term.container in names:
            indices = map(visit, term.indices)
            return memlet(names[term.container], indices, term.dtype, visit(term.guard))
        return None

    return node.rewritten(lambda term: rewrite(term, rename))


def _has_effects(node: Node) -> bool:
    nested = node.bindings if isinstance(node, Call) else []
    inner = (part for sdfg, _ in nested for part in sdfg.body)
    return isinstance(node, Extern | Measure) or any(map(_has_effects, inner))
