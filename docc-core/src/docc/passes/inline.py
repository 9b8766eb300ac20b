"""Compute a map's elements where they are read, and never store them.

    t[i, j] = x[i, j] + b[j]
    y[j, i] = max(t[i, j], 0)

becomes

    y[j, i] = max(x[i, j] + b[j], 0)

Maps are visited last to first, so that the arms of a diamond have met before its top is judged.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from docc.passes.usage import Usage, constants, joined_origin
from docc.sdfg.nodes import SDFG, Field, Library, Map
from docc.sdfg.primitives import cost_of
from docc.sdfg.scalar import (
    TRUE,
    Const,
    Expr,
    Lookup,
    Memlet,
    Op,
    guarded,
    may_fault,
    memlets,
    stages,
)
from docc.sdfg.symbolic import Axis, hint, volume
from docc.sdfg.terms import Term, Visit, replace_terms, rewrite, walk

LARGEST_TASKLET = 160
"""In operators and loads. Past this, registers run out and compile time grows for no gain."""
_CHEAP = 4
"""The cost below which computing a value again beats a trip through memory."""


@dataclass(frozen=True)
class _Use:
    """One way in which a node reads the map's container."""

    reader: Map | Library
    access: Memlet
    count: int
    """How many times it is evaluated."""
    is_operand: bool
    is_in_stage: bool


def fuse_pointwise(sdfg: SDFG) -> SDFG:
    """Only what costs no extra arithmetic, and leaves reductions as they are."""

    def wanted(producer: Map, uses: list[_Use]) -> bool:
        simple = not stages(producer.value, *(use.reader.value for use in uses))
        return simple and len(uses) == 1 and _computed_once(producer, uses)

    return _inline(sdfg, wanted)


def fuse_reductions(sdfg: SDFG) -> SDFG:
    """Feed maps into reductions, repeat cheap ones, and let row statistics join their users."""

    def wanted(producer: Map, uses: list[_Use]) -> bool:
        if stages(producer.value):
            return len({id(use.reader) for use in uses}) == 1 and all(map(_is_per_row, uses))
        reads = [access for access in memlets(producer.value) if _is_large(access, producer)]
        cheap = _cost(producer.value) <= (_CHEAP if reads else 4 * _CHEAP) and len(reads) <= 1
        few = sum(use.count for use in uses) <= 4 * producer.work or not _cost(producer.value)
        return _computed_once(producer, uses) or (cheap and (few or not reads))

    return _inline(sdfg, wanted)


def _inline(sdfg: SDFG, wanted: Callable[[Map, list[_Use]], bool]) -> SDFG:
    usage, constant = Usage(sdfg), constants(sdfg)
    for position in reversed(range(len(sdfg.body))):
        producer = usage.nodes[position]
        if not isinstance(producer, Map) or not usage.defines_in_order(producer):
            continue
        name = producer.target.container
        readers = {at: usage.nodes[at] for at in sorted(usage.readers[name])}
        computing = {at: node for at, node in readers.items() if isinstance(node, Map | Library)}
        uses = [use for reader in computing.values() for use in _uses(reader, name)]
        if len(computing) < len(readers) or not _is_legal(producer, uses):
            continue
        # A layout chosen for its readers must stay, and so must work that `prepare` can do.
        placed = sdfg.containers[name].strides is not None
        ahead = name in constant and any(u.reader.target.container not in constant for u in uses)
        if _is_view(producer.value) and not placed:
            if any(use.is_operand and not isinstance(producer.value, Memlet) for use in uses):
                continue
        elif (
            any(use.is_operand for use in uses)
            or (ahead and (placed or producer.reads))
            or (placed and not _computed_once(producer, uses))
            or not wanted(producer, uses)
        ):
            continue
        fused = {at: _inlined(producer, reader) for at, reader in computing.items()}
        if all(_length(node.value) <= LARGEST_TASKLET for node in fused.values()):
            usage.remove(position)
            for at, node in fused.items():
                usage.put(at, node)
    return usage.finish()


def _inlined(producer: Map, reader: Map | Library) -> Map | Library:
    field = Field(producer.axes, producer.value)

    def rule(term: Term, visit: Visit) -> Expr | None:
        if isinstance(term, Memlet) and term.container == producer.target.container:
            return guarded(field.at(*map(visit, term.indices)), visit(term.guard))
        return None

    fused = reader.rewritten(lambda term: rewrite(term, rule))
    return replace(fused, origin=joined_origin(producer, reader))


def _uses(reader: Map | Library, name: str) -> Iterator[_Use]:
    def found(root: object, axes: tuple[Axis, ...], is_operand: bool) -> Iterator[_Use]:
        reductions = stages(root)
        for access in memlets(root):
            if access.container != name:
                continue
            around = [stage for stage in reductions if access in memlets(stage.body)]
            for stage in around:
                loops = {v for v in stage.free | set(stage.axes) if isinstance(v, Axis)}
                yield _Use(reader, access, _points(loops), is_operand, True)
            outside = replace_terms(root, {stage: stage.identity for stage in around})
            if access in memlets(outside):
                yield _Use(reader, access, _points(set(axes)), is_operand, False)

    yield from found(reader.value, reader.axes, False)
    yield from found(reader.target, reader.axes, False)
    for operand in reader.operands if isinstance(reader, Library) else ():
        yield from found(operand.value, operand.axes, True)


def _is_legal(producer: Map, uses: list[_Use]) -> bool:
    """Fusion must neither hide a fault nor cause one."""
    field = Field(producer.axes, producer.value)
    for use in uses:
        lookups = {term for term in walk(*use.access.indices) if isinstance(term, Lookup)}
        if lookups and not lookups.issubset(walk(field.at(*use.access.indices))):
            return False
    if may_fault(producer.value):
        whole = all(u.access.guard is TRUE and u.count == producer.work for u in uses)
        return whole and all(isinstance(use.reader, Map) for use in uses)
    return True


def _computed_once(producer: Map, uses: list[_Use]) -> bool:
    """A guarded read may add a border of padding."""
    allowed = producer.work * (1 if all(use.access.guard is TRUE for use in uses) else 2)
    return sum(use.count for use in uses) <= allowed


def _is_per_row(use: _Use) -> bool:
    """Whether the access picks a value by the reader's leading axes, of which there are several."""
    picked = [i for i in use.access.indices if i != 0]
    axes = [axis for axis in use.reader.axes if axis.extent != 1]
    if not isinstance(use.reader, Map) or use.reader.update or use.access.guard is not TRUE:
        return False
    shared = _points(set(axes[: len(picked)])) >= 8 or use.reader.work <= 16_384
    return picked == axes[: len(picked)] and len(axes) - len(picked) <= 1 and shared


def _is_view(value: Expr) -> bool:
    plain = isinstance(value, Memlet) and value.guard is TRUE and not may_fault(value)
    return plain or isinstance(value, Const)


def _is_large(access: Memlet, node: Map) -> bool:
    return _points({v for v in access.free if isinstance(v, Axis)}) * 4 > node.work


def _points(axes: set[Axis]) -> int:
    return hint(volume(axis.extent for axis in axes))


def _cost(value: Expr) -> int:
    return sum(cost_of(term.name) for term in walk(value) if isinstance(term, Op))


def _length(value: Expr) -> int:
    return sum(isinstance(term, Op | Memlet) for term in walk(value))
