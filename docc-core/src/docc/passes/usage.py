"""Who reads and writes each container, for passes that move work between nodes."""

from __future__ import annotations

from collections import defaultdict

from docc.sdfg.nodes import (
    REARRANGE,
    SDFG,
    Call,
    Computation,
    Library,
    Map,
    Node,
    Origin,
    Role,
    positions,
)
from docc.sdfg.symbolic import Symbol
from docc.sdfg.terms import free


class Usage:
    """The nodes of an SDFG by position, with indexes that follow each change."""

    def __init__(self, sdfg: SDFG) -> None:
        self.sdfg = sdfg
        self.nodes: dict[int, Node] = {}
        self.readers: dict[str, set[int]] = defaultdict(set)
        self.writers: dict[str, set[int]] = defaultdict(set)
        for position, node in enumerate(sdfg.body):
            self.put(position, node)
        # For each container in memory that is updated in place, the position of the last update.
        inputs = {c.name: c.reuses for c in sdfg.containers.values() if c.reuses}
        last = {
            inputs[node.target.container]: position
            for position, node in enumerate(sdfg.body)
            if isinstance(node, Map) and node.update and node.target.container in inputs
        }
        self._overwritten = last | {name: last.get(root, 0) for name, root in inputs.items()}

    def put(self, position: int, node: Node) -> None:
        if position in self.nodes:
            self.remove(position)
        self.nodes[position] = node
        for name in node.reads:
            self.readers[name].add(position)
        for name in node.writes:
            self.writers[name].add(position)

    def remove(self, position: int) -> None:
        node = self.nodes.pop(position)
        for name in node.reads:
            self.readers[name].discard(position)
        for name in node.writes:
            self.writers[name].discard(position)

    def finish(self) -> SDFG:
        return self.sdfg.with_body(node for _, node in sorted(self.nodes.items()))

    def defines_transient(self, node: Computation) -> bool:
        """Whether the node alone writes the whole of a transient, and so may join its readers.

        One that reads what is about to be updated in place must stay where it is.
        """
        container = self.sdfg.containers[node.target.container]
        writers = self.writers[container.name]
        if len(writers) != 1 or container.role is not Role.TRANSIENT:
            return False
        stays = any(min(writers) < self._overwritten.get(name, 0) for name in node.reads)
        return not stays and not getattr(node, "update", None)

    def defines_in_order(self, node: Computation) -> bool:
        """Whether, besides that, its axes are the container's own."""
        return self.defines_transient(node) and node.target.indices == positions(node.axes)


def symbols_of(node: Computation) -> tuple[Symbol, ...]:
    axes = [axis for x in node.operands for axis in x.axes] if isinstance(node, Library) else []
    used = frozenset().union(*map(free, (*node.axes, *axes, *node.expressions)))
    return tuple(sorted((v for v in used if isinstance(v, Symbol)), key=str))


def constants(sdfg: SDFG) -> set[str]:
    """The parameters, and the transients that follow from them alone, whatever the sizes."""
    found = {c.name for c in sdfg.having(Role.PARAMETER) if _is_static(*c.shape, *c.layout)}
    found.update(c.name for c in sdfg.having(Role.TRANSIENT) if _is_static(*c.shape))
    for node in sdfg.body:
        if isinstance(node, Call) or not found.issuperset(node.reads) or symbols_of(node):
            found.difference_update(node.writes)
    return found


def _is_static(*sizes: object) -> bool:
    return all(isinstance(size, int) for size in sizes)


def joined_origin(first: Map | Library, second: Map | Library) -> tuple[Origin, ...]:
    origins = (
        second.origin + first.origin
        if isinstance(second, Library)
        else first.origin + second.origin
    )
    return tuple(dict.fromkeys([o for o in origins if o.operator != REARRANGE] or origins))
