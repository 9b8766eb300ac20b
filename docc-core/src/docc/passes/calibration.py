"""Fixes the steps of activations ahead of time, from their ranges on sample inputs.

`with_ranges` makes a graph that measures them. `fixed_steps` turns them into steps, and
`with_steps` makes a graph that takes those as parameters, so that its code holds none of them.
"""

from __future__ import annotations

import numpy as np

from docc.passes.layers import Calibrated, channel_axis, layers, noted
from docc.sdfg.dtypes import float32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import SDFG, Container, Field, Library, Role
from docc.sdfg.primitives import Array
from docc.sdfg.scalar import Expr, fresh_axes, reduce, widen
from docc.sdfg.symbolic import Size

_OUTLIER = 2.0
"""A channel stands out if its range is this many times that within which 19 of 20 channels stay."""
_SMALLEST = 2.0**-100
"""No step is much smaller, so that each has a finite reciprocal."""


def with_ranges(sdfg: SDFG) -> tuple[SDFG, list[Container]]:
    """With two more outputs for each operand that layers round: its channels' lows and highs."""
    graph = Graph.refilling(sdfg)
    graph.body += sdfg.body
    operands = dict.fromkeys(_rounded(node) for _, node in layers(sdfg))
    ends = [graph.store(_end(name, *x), Role.OUTPUT) for x in operands for name in ("min", "max")]
    return graph.finish(), ends


def with_steps(sdfg: SDFG) -> tuple[SDFG, list[Container]]:
    """With two more parameters for each of those operands, in the same order: steps and a zero."""
    graph, given = Graph.refilling(sdfg), dict[tuple[Field, int], list[Container]]()
    graph.body += sdfg.body
    for position, node in layers(sdfg):
        if (key := _rounded(node)) not in given:
            shapes = [(key[0].shape[key[1]],), ()]
            given[key] = [graph.declare(float32, shape, Role.PARAMETER) for shape in shapes]
        graph.body[position] = noted(node, Calibrated, *(c.field for c in given[key]))
    return graph.finish(), [container for pair in given.values() for container in pair]


def fixed_steps(lows: Array, highs: Array) -> tuple[Array, Array]:
    """A step for each channel, and the zero that they share.

    Only channels that stand out get larger steps: one that was quiet in the samples may not stay
    so. A step goes into the channel's weights, which would then stand out in turn. So it grows with
    the square root of the range, and each side bears half.
    """
    lows, highs = np.minimum(lows, 0, dtype=float), np.maximum(highs, 0, dtype=float)
    ranges = np.maximum(highs, -lows)
    usual = _OUTLIER * np.quantile(ranges, 0.95, method="lower") or max(ranges.max(), _SMALLEST)
    shares = np.sqrt(np.maximum(ranges / usual, 1))
    low, high = (lows / shares).min(), (highs / shares).max()
    step = max((high - low) / 255, _SMALLEST)
    return (shares * step).astype(np.float32), np.array(np.rint(-low / step) - 128, np.float32)


def _rounded(node: Library) -> tuple[Field, int]:
    return node.operands[0], channel_axis(node)


def _end(name: str, x: Field, axis: int) -> Field:
    def element(channel: Size) -> Expr:
        rest = fresh_axes((*x.shape[:axis], *x.shape[axis + 1 :]))
        return reduce(name, rest, widen(x.at(*rest[:axis], channel, *rest[axis:])))

    return Field.of([x.shape[axis]], element)
