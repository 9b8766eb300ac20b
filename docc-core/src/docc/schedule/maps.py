"""The order of a map's loops."""

from __future__ import annotations

from docc.sdfg.nodes import Map, axes_of
from docc.sdfg.reindex import merged, reordered, stride, without_divisions
from docc.sdfg.scalar import stages


def in_memory_order(node: Map) -> Map:
    """With as few axes as possible but at least one, from the outermost in the target inwards."""
    node = without_divisions(node)
    (offset,) = node.target.indices
    moving = [axis for axis in node.axes if axis.extent != 1]
    node = reordered(node, sorted(moving, key=lambda axis: -stride(offset, axis)))
    for d in reversed(range(len(node.axes) - 1)):
        outer, inner = node.axes[d : d + 2]
        if all((outer in stage.free) == (inner in stage.free) for stage in stages(node.value)):
            node = merged(node, d) or node
    return node if node.axes else Map(axes_of([1]), node.target, node.value)
