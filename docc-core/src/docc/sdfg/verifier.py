"""Checks that an SDFG keeps the rules of `nodes.py`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from docc.errors import GraphError
from docc.sdfg.dtypes import boolean
from docc.sdfg.nodes import SDFG, Call, Computation, Library, Map, Node, Role
from docc.sdfg.printer import print_node
from docc.sdfg.scalar import TRUE, Memlet, Var, may_fault
from docc.sdfg.symbolic import Axis, Size, at_most, span, total, volume
from docc.sdfg.terms import free, walk

_GIVEN = Role.INPUT, Role.PARAMETER, Role.PACKED


def verify(sdfg: SDFG) -> None:
    """Raise a GraphError that shows the first node to break a rule."""
    given = sdfg.having(*_GIVEN)
    written: dict[str, list[Size]] = {c.name: [volume(c.shape)] for c in given}
    read: set[str] = set()
    for node in sdfg.body:
        for problem in _problems(sdfg, node, written, read):
            raise GraphError(f"{sdfg.name}: {problem}, in\n{print_node(node)}")
        read.update(node.reads)
        for name in node.writes:
            if not (isinstance(node, Map) and node.update):
                shape = sdfg.containers[name].shape if isinstance(node, Call) else node.shape
                written.setdefault(name, []).append(volume(shape))
    for container in sdfg.containers.values():
        count, size = total(written.get(container.name, [])), volume(container.shape)
        if isinstance(count - size, int) and count != size:
            raise GraphError(
                f"{sdfg.name}: {count} writes to the {size} elements of {container.name}"
            )


def _problems(
    sdfg: SDFG, node: Node, written: dict[str, list[Size]], read: set[str]
) -> Iterator[str]:
    for name in (*node.reads, *node.writes):
        if name not in sdfg.containers:
            yield f"{name} is not declared"
    for name in node.reads:
        if name not in written:
            yield f"{name} is read before it is written"
    for name in node.writes:
        if name in read or name in node.reads:
            yield f"{name} is written after it is read"
        if sdfg.containers[name].role in _GIVEN:
            yield f"{name} is an input, but is written"
    if isinstance(node, Call):
        yield from _call_problems(sdfg, node)
    else:
        yield from _computation_problems(sdfg, node)


def _computation_problems(sdfg: SDFG, node: Computation) -> Iterator[str]:
    if node.value.dtype is not node.target.dtype:
        yield f"a {node.value.dtype} value is written to {node.target.dtype}"
    updates = isinstance(node, Map) and node.update
    if not updates and (node.target.guard is not TRUE or may_fault(node.target)):
        yield "only an update may write to places that depend on data"
    for access in (*node.memlets, node.target):
        yield from _memlet_problems(sdfg, access)
    yield from _unbound(sdfg, node.axes, node.target, node.value)
    results = [node.result] if isinstance(node, Library) else []
    for term in walk(*node.expressions):
        if isinstance(term, Var) and term not in results:
            yield f"{term} is not defined"
    for operand in node.operands if isinstance(node, Library) else ():
        yield from _unbound(sdfg, operand.axes, operand.value)


def _memlet_problems(sdfg: SDFG, access: Memlet) -> Iterator[str]:
    container = sdfg.containers[access.container]
    if access.dtype is not container.dtype or len(access.indices) != len(container.shape):
        yield f"{access} does not fit {container.dtype}{list(container.shape)}"
    if access.guard.dtype is not boolean:
        yield f"the guard of {access} is not a bool"
    if access.guard is TRUE and 0 not in container.shape:
        for position, extent in zip(access.indices, container.shape, strict=True):
            # Bounds are loose for anything but a lone axis, so only certain faults count.
            reach = position.extent - 1 if isinstance(position, Axis) else position
            if span(position)[1] < 0 or at_most(extent, reach):
                yield f"{access} lies outside {list(container.shape)}"


def _unbound(sdfg: SDFG, axes: Iterable[Axis], *terms: object) -> Iterator[str]:
    used = frozenset().union(*map(free, (*axes, *terms)))
    for variable in sorted(used.difference(axes, sdfg.symbols), key=str):
        yield f"{variable} is not bound"


def _call_problems(sdfg: SDFG, node: Call) -> Iterator[str]:
    for name in (*node.reads, *node.writes):
        if sdfg.containers[name].strides is None:
            yield f"{name} has no fixed layout"
    for inner, names in node.bindings:
        verify(inner)
        passed = [sdfg.containers[name] for name in names]
        wanted, given = (
            [(c.dtype, c.shape, c.strides) for c in containers]
            for containers in (inner.arguments, passed)
        )
        if wanted != given:
            yield f"{inner.name} takes {wanted}, but is given {given}"
