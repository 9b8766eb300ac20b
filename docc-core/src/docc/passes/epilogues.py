"""Let a library node or a reduction finish its elements itself, before it stores them.

    t[m, n] = matmul(x, w)
    y[b, l, n] = max(t[b * 8 + l, n], 0)

becomes

    y[m // 8, m % 8, n] = max(matmul(x, w), 0)

The reader's indices are inverted, so it may be any reshape and permutation of the whole result.
"""

from __future__ import annotations

from dataclasses import replace

from docc.passes.inline import LARGEST_TASKLET
from docc.passes.usage import Usage, constants, joined_origin
from docc.sdfg.nodes import SDFG, Library, Map, Shape
from docc.sdfg.reindex import inverse, recombined, without_divisions
from docc.sdfg.scalar import TRUE, Memlet, Op, stages
from docc.sdfg.terms import replace_terms, walk


def fuse_epilogues(sdfg: SDFG) -> SDFG:
    usage, constant = Usage(sdfg), constants(sdfg)
    # Last to first: of two results that one map combines, the later is the one still in registers.
    for position in reversed(range(len(sdfg.body))):
        while (moved := _absorb_reader(usage, position, constant)) is not None:
            position = moved
    return usage.finish()


def _absorb_reader(usage: Usage, position: int, constant: set[str]) -> int | None:
    """The fused node takes the reader's position, where all that the reader needs is ready."""
    producer = usage.nodes.get(position)
    if not isinstance(producer, Map | Library) or not usage.defines_transient(producer):
        return None
    name = producer.target.container
    if len(usage.readers[name]) != 1 or not (
        isinstance(producer, Library) or stages(producer.value)
    ):
        return None
    (at,) = usage.readers[name]
    reader = usage.nodes[at]
    if not isinstance(reader, Map) or reader.update or stages(reader.value):
        return None
    if name in constant and reader.target.container not in constant:
        return None
    fused = absorbed(producer, reader, usage.sdfg.containers[name].shape)
    if fused is None:
        return None
    usage.remove(position)
    usage.put(at, fused)
    return at


def absorbed(producer: Map | Library, reader: Map, shape: Shape) -> Map | Library | None:
    """The producer, doing also the reader's work on its elements of a container of `shape`."""
    name = producer.target.container
    for candidate in (reader, without_divisions(reader)):
        access, *others = [m for m in candidate.memlets if m.container == name]
        if others or access.guard is not TRUE:
            return None
        indices = inverse(candidate.axes, access.indices, shape, producer.target.indices)
        if indices is not None:
            # A stand-in keeps the producer's value, which has axes of its own, out of the renaming.
            hole = Memlet(name, (), access.dtype, TRUE)
            emptied = replace(candidate, value=replace_terms(candidate.value, {access: hole}))
            moved = emptied.over(producer.axes, indices).rewritten(recombined)
            value = replace_terms(moved.value, {hole: producer.value})
            origin = joined_origin(producer, reader)
            if sum(isinstance(term, Op | Memlet) for term in walk(value)) <= LARGEST_TASKLET:
                return replace(producer, target=moved.target, value=value, origin=origin)
    return None
