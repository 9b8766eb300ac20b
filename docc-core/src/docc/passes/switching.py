"""Lets each call choose which layers are rounded, to find what each adds to the error.

    y = matmul(x, w)

becomes

    y = select(switches[n], matmul(x, w), excluded_matmul(x, w))
"""

from __future__ import annotations

from dataclasses import replace

from docc.passes.layers import Excluded, layers, noted
from docc.sdfg.dtypes import boolean
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import SDFG, Field, Role
from docc.sdfg.scalar import select


def with_switches(sdfg: SDFG) -> SDFG:
    """With a last input that has a bool for each of its `layers`. Tables stay as they are."""
    graph, found = Graph.refilling(sdfg), dict(layers(sdfg))
    graph.containers |= {c.name: replace(c, is_table=False) for c in sdfg.having(Role.PARAMETER)}
    switches, numbers = graph.declare(boolean, [len(found)], Role.INPUT), iter(range(len(found)))
    for position, node in enumerate(sdfg.body):
        if (layer := found.get(position)) is None:
            graph.add(node)
            continue
        rounded, exact = (
            graph.call(x.operation, x.operands, x.shape, x.result.dtype)
            for x in (layer, noted(layer, Excluded))
        )
        chosen = select(switches.at(next(numbers)), rounded.value, exact.value)
        graph.finish_with(layer, Field(rounded.axes, chosen))
    return graph.finish()
