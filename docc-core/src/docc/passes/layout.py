"""Give each transient the order in memory that suits the node which writes it.

A convolution likes its channels innermost. A map follows the largest array that it reads, so one
choice carries through a network with no copies:

    t0: [1, 64, 56, 56] = conv(x, w)            strides [200704, 1, 3584, 64]
    t1: [1, 64, 28, 28] = max(t0 over 2 x 2)    strides [50176, 1, 1792, 64]
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from docc.sdfg.nodes import SDFG, Container, Library, Map
from docc.sdfg.reindex import stride
from docc.sdfg.scalar import Memlet
from docc.sdfg.strides import dense_strides
from docc.sdfg.symbolic import Axis, hint, volume
from docc.sdfg.terms import free, substitute


def choose_layouts(sdfg: SDFG) -> SDFG:
    containers = dict(sdfg.containers)
    computations = [node for node in sdfg.body if isinstance(node, Map | Library)]
    # Of the nodes that write parts of one container, the largest decides.
    by_size = sorted(computations, key=lambda node: hint(volume(node.shape)))
    deciding = {
        node.target.container: node for node in by_size if not getattr(node, "update", None)
    }
    for node in computations:
        container = containers[node.target.container]
        if container.strides is None and deciding.get(container.name, node) is node:
            order = _dimension_order(node.target, _axis_order(node, containers))
            strides = dense_strides(container.shape, order)
            containers[container.name] = replace(container, strides=strides)
    return replace(sdfg, containers=containers)


def _axis_order(node: Map | Library, containers: Mapping[str, Container]) -> list[Axis]:
    if isinstance(node, Library):
        return [node.axes[d] for d in node.operation.preferred_order(len(node.axes))]
    if not node.memlets:
        return list(node.axes)

    def size(access: Memlet) -> int:
        return hint(volume(axis.extent for axis in node.axes if axis in access.free))

    largest = max(node.memlets, key=size)
    offset = containers[largest.container].offset(largest.indices)
    moving = [axis for axis in node.axes if axis in free(offset)]
    by_stride = iter(sorted(moving, key=lambda axis: -stride(offset, axis)))
    return [next(by_stride) if axis in moving else axis for axis in node.axes]


def _dimension_order(target: Memlet, axes: list[Axis]) -> list[int]:
    """Each dimension lies as far inside as the innermost axis that moves it.

    Of several that one axis moves, as the digits of a number, the last digit lies innermost.
    """
    ranks: list[tuple[int, bool]] = []
    for position in target.indices:
        moved_by = (
            (rank, substitute(position, {axis: 1}) != substitute(position, {axis: 0}))
            for rank, axis in enumerate(axes)
            if axis in free(position)
        )
        ranks.append(max(moved_by, default=ranks[-1] if ranks else (-1, False)))
    return sorted(range(len(ranks)), key=ranks.__getitem__)
