"""Let an update of a changing input cost what it writes, instead of a copy of the whole.

    t = x; t[at[i]] := v[i]; y = f(t); new_x = t            where new_x may reuse x

becomes

    saved[i] = x[at[i]]; t[at[i]] := v[i]; y = f(t)         where t and new_x reuse x
    to undo, t[at[i]] := saved[i]

The copies stay in the SDFG, and give it its meaning. No code is written for them. Appending is
done in place too, and overwrites nothing that would have to be saved:

    t[i] = x[i]; t[n + j] = v[j]; new_x = t                 where t and new_x reuse x

`expose_updates` comes before fusion, which would move reads of the old values past the updates. It
marks the copies, and `Usage.defines_transient` then keeps their earlier readers where they are.
`update_in_place` comes after all other changes, and alone decides what is legal.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from docc.passes.usage import Usage
from docc.sdfg import SDFG, Call, Computation, Container, Field, Graph, Map, Node, Role
from docc.sdfg.measured import depends_on_data
from docc.sdfg.nodes import positions
from docc.sdfg.reindex import inverse, recombined
from docc.sdfg.scalar import TRUE, Expr, Memlet, may_fault, memlet, memlets
from docc.sdfg.symbolic import Axis, coefficient, hint, volume
from docc.sdfg.terms import Term, Visit, rewrite


def expose_updates(sdfg: SDFG) -> SDFG:
    if not any(output.reuses for output in sdfg.outputs):
        return sdfg
    sdfg = _with_versions_marked(_without_updated_views(sdfg))
    for output in sdfg.outputs:
        if output.reuses:
            sdfg = _with_early_reads(sdfg, output.reuses)
    return sdfg


def update_in_place(sdfg: SDFG) -> SDFG:
    if not any(container.reuses for container in sdfg.containers.values()):
        return sdfg
    sdfg = _with_versions_marked(sdfg)
    refused = {c.reuses for c in sdfg.outputs if c.reuses and any(_late_reads(sdfg, c.reuses))}
    containers = {
        name: replace(c, reuses="") if c.reuses in refused else c
        for name, c in sdfg.containers.items()
    }
    sdfg = replace(sdfg, containers=containers)
    may_fail = any(isinstance(node, Call) or may_fault(*node.expressions) for node in sdfg.body)
    return _with_undo(sdfg) if may_fail else sdfg


# The versions of an input: a chain of copies, each with its updates, that ends in the output.


def _copy_into(usage: Usage, name: str, may_append: bool = False) -> tuple[Map, Memlet] | None:
    """The map that first fills a container, and what it reads, if it only moves elements.

    The other writers must all be updates. If it `may_append`, they can all write new parts instead.
    """
    writers = [usage.nodes[position] for position in sorted(usage.writers[name])]
    match writers:
        case [Map(value=Memlet() as source, update=None) as copy, *later]:
            updates = [*map(_is_update, later)]
            fits = all(updates) or (may_append and not any(updates))
            is_plain = source.guard is TRUE and not may_fault(source)
            if fits and is_plain and copy.target.indices == positions(copy.axes):
                return copy, source
    return None


def _is_update(node: Node) -> bool:
    return isinstance(node, Map) and node.update is not None


def _with_versions_marked(sdfg: SDFG) -> SDFG:
    usage = Usage(sdfg)
    containers = {name: replace(c, reuses="") for name, c in sdfg.containers.items()}
    for output in sdfg.outputs:
        for version in _versions(usage, output.name, output.reuses) if output.reuses else ():
            containers[version.name] = replace(version, reuses=output.reuses)
    return replace(sdfg, containers=containers)


def _versions(usage: Usage, name: str, root: str) -> list[Container]:
    """From the first copy of `root` to `name`, laid out so that no copy moves an element.

    For `t[j, i] = x[i, j]; y[i, j] = t[j, i]` they are `t`, with the strides of `x` swapped, and
    `y`. There are none if a link is anything but a reshape or a permutation.
    """
    container = usage.sdfg.containers[name]
    if (found := _copy_into(usage, name, may_append=True)) is None:
        return []
    copy, source = found
    earlier = [] if source.container == root else _versions(usage, source.container, root)
    if not earlier and source.container != root:
        return []
    before = earlier[-1] if earlier else usage.sdfg.containers[root]
    offset = recombined(before.offset(source.indices))
    steps = [coefficient(offset, axis) for axis in copy.axes]
    if (
        before.role is Role.OUTPUT
        or inverse(copy.axes, source.indices, before.shape, source.indices) is None
    ):
        return []
    if container.strides is None:
        container = replace(container, strides=tuple(step or 1 for step in steps))
    return [*earlier, container] if container.offset(copy.target.indices) == offset else []


def _late_reads(sdfg: SDFG, root: str) -> Iterator[tuple[int, str, int]]:
    """Each node that reads an overwritten version, that version, and the update that ended it."""
    live, ended = [root], dict[str, int]()
    for position, node in enumerate(sdfg.body):
        if isinstance(node, Map) and sdfg.containers[name := node.target.container].reuses == root:
            if node.update is not None:
                ended |= dict.fromkeys(set(live) - {name}, position)
                live = [name]
            elif name not in live:
                live.append(name)
                continue
        yield from ((position, read, ended[read]) for read in node.reads if read in ended)


# Before fusion


def _without_updated_views(sdfg: SDFG) -> SDFG:
    """`x[0][at] = v` arrives as a copy of the row, which is updated and then written back."""
    graph, updates = Graph.refilling(sdfg), dict[str, list[Map]]()
    usage = Usage(sdfg)
    for node in sdfg.body:
        if not isinstance(node, Map) or not node.update:
            graph.add(node)
            continue
        earlier = updates.setdefault(node.target.container, [])
        parts = [node]
        if not earlier and (view := _written_back(usage, node)):
            place = Field(node.axes, node.target)
            parts = [_retargeted(part, place) for part in updates.get(view, [])]
        earlier += parts
        graph.body += parts
    return graph.finish()


def _written_back(usage: Usage, node: Map) -> str | None:
    """The container whose elements the update puts where they were copied from, if any.

    For the last map of `row[i] = x[0, i]; t = x; t[0, i] := row[i]` it is `row`.
    """
    part = node.value
    if node.update != "set" or not isinstance(part, Memlet) or may_fault(node.target):
        return None
    inner, outer = _copy_into(usage, part.container), _copy_into(usage, node.target.container)
    if inner is None or outer is None or node.target.guard is not TRUE:
        return None
    is_whole = inner[0].axes == node.axes and inner[0].target is part
    # Of two elements that went back to one place, the later would have to win.
    are_apart = all(axis.extent == 1 or axis in node.target.free for axis in node.axes) and all(
        sum(isinstance(v, Axis) for v in getattr(i, "free", ())) <= 1 for i in node.target.indices
    )
    came_from = Field(outer[0].axes, outer[1]).at(*node.target.indices)
    return part.container if is_whole and are_apart and came_from is inner[1] else None


def _retargeted(update: Map, place: Field) -> Map:
    target = place.at(*update.target.indices)
    assert isinstance(target, Memlet)
    return replace(
        update, target=Memlet(target.container, target.indices, target.dtype, update.target.guard)
    )


def _with_early_reads(sdfg: SDFG, root: str) -> SDFG:
    """What is read too late is copied before the update, if that is less than the whole."""
    usage, graph = Usage(sdfg), Graph.refilling(sdfg)
    early: dict[int, list[Node]] = {}
    body = list(sdfg.body)

    def read_early(name: str, before: int) -> Visit:
        def rule(term: Term, _: Visit) -> Expr | None:
            if not isinstance(term, Memlet) or term.container != name:
                return None
            axes = tuple(sorted((v for v in term.free if isinstance(v, Axis)), key=str))
            needs = {access.container for access in memlets(term)}
            is_ready = all(max(usage.writers[other], default=-1) < before for other in needs)
            is_ready = is_ready and not depends_on_data(term)
            if not is_ready or hint(volume(a.extent for a in axes)) >= hint(
                volume(graph.containers[name].shape)
            ):
                return None
            graph.body = early.setdefault(before, [])
            shape = [axis.extent for axis in axes]
            return graph.store(Field.of(shape, Field(axes, term).at)).at(*positions(axes))

        return lambda expression: rewrite(expression, rule)

    for position, name, before in _late_reads(sdfg, root):
        if isinstance(node := body[position], Computation):
            graph.origin = node.origin
            body[position] = node.rewritten(read_early(name, before))
    graph.body = [new for at, node in enumerate(body) for new in (*early.get(at, ()), node)]
    return graph.finish()


# After it


def _with_undo(sdfg: SDFG) -> SDFG:
    """A call that fails must leave its state as it was, so each update first saves its places."""
    graph, undo, twins = Graph.refilling(sdfg), [], dict[str, Container]()
    updated = {name for node in sdfg.body if _is_update(node) for name in node.writes}
    for node in sdfg.body:
        graph.origin = node.origin
        if isinstance(node, Map) and (version := sdfg.containers[node.target.container]).reuses:
            if node.update:
                place = node.target
                old = memlet(twins[version.name].name, place.indices, place.dtype, place.guard)
                saved = graph.pack(Field(node.axes, old))
                undo.append(replace(node, value=saved.at(*positions(node.axes)), update="set"))
            elif version.role is Role.TRANSIENT and version.name in updated:
                # The same memory under a name that may be read before the updates.
                twin = graph.store(Field(node.axes, node.value), strides=version.strides)
                graph.containers[twin.name] = twins[version.name] = replace(
                    twin, reuses=version.reuses
                )
        graph.add(node)
    return replace(graph.finish(), undo=tuple(undo))
