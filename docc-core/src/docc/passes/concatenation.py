"""Apply a map to each part of a concatenation, which then need not be stored by itself.

    t[i] = a[i]; t[i + 4] = b[i]
    y[i] = max(t[i] * s[i], 0)

becomes

    y[i] = max(a[i] * s[i], 0); y[i + 4] = max(b[i] * s[i + 4], 0)
"""

from __future__ import annotations

from collections.abc import Sequence

from docc.passes.epilogues import absorbed
from docc.passes.usage import Usage, constants
from docc.sdfg.nodes import SDFG, Container, Map, Node, Role
from docc.sdfg.scalar import stages


def fuse_concatenations(sdfg: SDFG) -> SDFG:
    usage, constant = Usage(sdfg), constants(sdfg)
    changed: dict[int, Sequence[Node]] = {}
    for container in sdfg.having(Role.TRANSIENT):
        writers, readers = sorted(usage.writers[container.name]), usage.readers[container.name]
        if len(writers) < 2 or len(readers) != 1 or container.name in constant:
            continue
        (reader,) = readers
        if changed.keys().isdisjoint([*writers, reader]):
            parts = _fused_parts(container, [sdfg.body[at] for at in writers], sdfg.body[reader])
            if parts:
                changed |= {at: [] for at in writers} | {reader: parts}
    return sdfg.with_body(
        new for at, node in enumerate(sdfg.body) for new in changed.get(at, [node])
    )


def _fused_parts(container: Container, writers: Sequence[Node], reader: Node) -> list[Node]:
    """All of them, or none."""
    if not isinstance(reader, Map) or reader.update or stages(reader.value):
        return []
    parts: list[Node] = []
    for writer in writers:
        if not isinstance(writer, Map) or writer.update:
            return []
        if (part := absorbed(writer, reader, container.shape)) is None:
            return []
        parts.append(part)
    return parts
