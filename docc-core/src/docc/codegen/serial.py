"""The plainest loops that compute a map: where a new target starts."""

from __future__ import annotations

from docc.codegen.body import Body
from docc.sdfg.nodes import Map
from docc.sdfg.reindex import reordered, stride
from docc.sdfg.scalar import narrow, op, stages, widen
from docc.sdfg.symbolic import Axis


def write_serial_map(body: Body, node: Map) -> None:
    """Write the map of a task as one nest of loops, for one thread."""
    if not node.update:
        node = reordered(node, _loop_order(node))
    with body.loops(node.shape) as at:
        placed = node.over((), at)
        target, value = placed.target, placed.value
        if node.update not in (None, "set"):
            assert node.update is not None
            value = narrow(op(node.update, widen(target), widen(value)), target.dtype)
        body.store(target, value)


def _loop_order(node: Map) -> list[Axis]:
    """A stage runs once for all the loops inside those that it depends on, so these go outside."""
    reductions, (offset,) = stages(node.value), node.target.indices

    def outerness(axis: Axis) -> tuple[int, int]:
        return sum(axis in stage.free for stage in reductions), stride(offset, axis)

    return sorted(node.axes, key=outerness, reverse=True)
