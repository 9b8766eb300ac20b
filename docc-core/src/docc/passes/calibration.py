"""Tells `quantize` how to round each layer's input, from its statistics on sample inputs.

    y = matmul(x, w)

becomes one of

    y = matmul(x - mean, w) + mean @ w                  with a fixed step for each channel
    y = matmul((x - mean) / f, f * w) + mean @ w        with a step for each row, as it arrives

`mean @ w` is computed from the floats, so the weights' errors add no bias. A convolution gets fixed
steps, or stays in floating point. All these values are parameters, so that the code holds none.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from docc.passes.layers import Calibrated, Excluded, channel_axis, layers, noted
from docc.sdfg.dtypes import float32, float64
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import SDFG, Container, Field, Library, Role, positions
from docc.sdfg.operations import Conv
from docc.sdfg.primitives import Array
from docc.sdfg.scalar import Expr, cast, const, fresh_axes, reduce, widen
from docc.sdfg.symbolic import Size
from docc.sdfg.terms import replace_terms

_OUTLIER = 2.0
"""A channel stands out if its range is this many times that within which 19 of 20 channels stay."""
_SMALLEST = 2.0**-100
"""No step is much smaller, so that each has a finite reciprocal."""
_MOST_FOR_MATRICES = 0.02
"""More error than this from fixed steps shows rare large values, as a transformer has. Other inputs
will then pass the calibrated range in its other layers too, so all of them get steps by the row."""
_MOST_FOR_CONVOLUTIONS = 0.1


class Statistics(NamedTuple):
    """Of a layer's input, for each of its channels."""

    lows: Array
    highs: Array
    counts: Array
    sums: Array
    squares: Array
    gains: Array
    """The sum of the squares of the weights that multiply the channel."""

    def joined(self, other: Statistics) -> Statistics:
        ends = np.minimum(self.lows, other.lows), np.maximum(self.highs, other.highs)
        counts, sums, squares = (a + b for a, b in zip(self[2:5], other[2:5], strict=True))
        return Statistics(*ends, counts, sums, squares, self.gains)


def with_statistics(sdfg: SDFG) -> tuple[SDFG, list[Container]]:
    """With more outputs for each operand that layers round: the fields of its `Statistics`."""
    graph, outputs = Graph.refilling(sdfg), []
    graph.body += sdfg.body
    for (x, axis), users in layer_inputs(sdfg).items():
        wide = cast(x.value, float64)
        terms = [("min", wide), ("max", wide), ("add", const(1, float64)), ("add", wide)]
        fields = [_by_channel(name, Field(x.axes, term), axis) for name, term in terms]
        fields.append(_by_channel("add", Field(x.axes, wide * wide), axis))
        first, *others = (graph.store(_gains(node)).field for node in users)
        fields.append(Field(first.axes, sum((other.value for other in others), first.value)))
        outputs += [graph.store(field, Role.OUTPUT) for field in fields]
    return graph.finish(), outputs


@dataclass(frozen=True)
class Setting:
    """A new parameter."""

    name: str
    container: Container
    value: Array


def calibrate(sdfg: SDFG, measured: Sequence[Statistics]) -> tuple[SDFG, list[Setting]]:
    """`measured` is in the order of `with_statistics`."""
    graph, settings = Graph.refilling(sdfg), []
    pairs = list(zip(layer_inputs(sdfg).values(), measured, strict=True))
    matrices = [x for (node, *_), x in pairs if not isinstance(node.operation, Conv)]
    by_row = any(_error_of_fixed_steps(_centred(x)[0]) > _MOST_FOR_MATRICES for x in matrices)

    given: dict[Library, dict[str, Field]] = {}
    for number, (users, statistics) in enumerate(pairs):
        fields = {}
        for kind, value in _choices(users[0], statistics, by_row):
            container = graph.declare(float32, value.shape, Role.PARAMETER)
            settings.append(Setting(f"docc.{kind}{number}", container, value.astype(np.float32)))
            fields[kind] = container.field
        given |= dict.fromkeys(users, fields)
    for node in sdfg.body:
        graph.origin = node.origin
        if isinstance(node, Library) and node in given:
            node = _calibrated(graph, node, **given[node])
        graph.add(node)
    return graph.finish(), settings


def _choices(node: Library, statistics: Statistics, by_row: bool) -> Iterator[tuple[str, Array]]:
    """The arguments of `_calibrated`."""
    if not isinstance(node.operation, Conv):
        statistics, means = _centred(statistics)
        yield "means", means
        if by_row:
            yield "factors", _factors(statistics)
            return
    elif _error_of_fixed_steps(statistics) > _MOST_FOR_CONVOLUTIONS:
        return
    yield from zip(("steps", "zero"), fixed_steps(statistics.lows, statistics.highs), strict=True)


def _calibrated(
    graph: Graph,
    node: Library,
    means: Field | None = None,
    factors: Field | None = None,
    steps: Field | None = None,
    zero: Field | None = None,
) -> Library:
    if means:
        node = _shifted(graph, node, means, factors)
    if steps and zero:
        return noted(node, Calibrated, steps, zero)
    return node if factors else noted(node, Excluded)


def _shifted(graph: Graph, node: Library, means: Field, factors: Field | None) -> Library:
    """The same product, of an operand with less of an offset and channels that are more alike."""
    x, weight = (Field(operand.axes, widen(operand.value)) for operand in node.operands)

    def offset(*at: Size) -> Expr:
        (k,) = fresh_axes(means.shape)
        return reduce("add", [k], means.at(k) * weight.at(*at[:-1], k, at[-1]))

    offsets = graph.store(Field.of((*weight.shape[:-2], weight.shape[-1]), offset))
    channel, at = positions(x.axes)[-1], positions(node.axes)
    shifted, scaled = x.value - means.at(channel), weight.value
    if factors:
        shifted *= graph.store(Field(factors.axes, 1 / factors.value)).at(channel)
        scaled *= factors.at(positions(weight.axes)[-2])
    operands = graph.store(Field(x.axes, shifted)).field, Field(weight.axes, scaled)
    value = replace_terms(node.value, {node.result: node.result + offsets.at(*at[:-2], at[-1])})
    return replace(node, operands=operands, value=value)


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


def _error_of_fixed_steps(x: Statistics) -> float:
    """As a share of the layer's result, if the channels are independent."""
    steps = fixed_steps(x.lows, x.highs)[0].astype(float)
    signal = x.gains @ x.squares
    return float(np.sqrt(x.gains @ (x.counts * steps**2 / 12) / signal)) if signal else 0


def _centred(x: Statistics) -> tuple[Statistics, Array]:
    """A channel whose mean is small beside its spread stays as it is, and keeps any exact zeros."""
    means = x.sums / np.maximum(x.counts, 1)
    means *= 5 * means * x.sums > x.squares
    squares = np.maximum(x.squares - means * x.sums, 0)
    return x._replace(lows=x.lows - means, highs=x.highs - means, squares=squares), means


def _factors(x: Statistics) -> Array:
    """What moves from each channel to its weights, so that each side bears about half."""

    def relative(values: Array) -> Array:
        usual = np.median(values) or values.max() or 1
        return np.maximum(values / usual, 0.25)  # One that was quiet may not stay so.

    factors: Array = (relative(x.squares) / relative(x.gains)) ** 0.225
    return factors


def layer_inputs(sdfg: SDFG) -> dict[tuple[Field, int], list[Library]]:
    """Each input of layers, with the axis of its channels, and those layers."""
    found: dict[tuple[Field, int], list[Library]] = {}
    for _, node in layers(sdfg):
        found.setdefault((node.operands[0], channel_axis(node)), []).append(node)
    return found


def _gains(node: Library) -> Field:
    weight, wide = node.operands[1], cast(node.operands[1].value, float64)
    axis = 1 if isinstance(node.operation, Conv) else len(weight.axes) - 2
    return _by_channel("add", Field(weight.axes, wide * wide), axis)


def _by_channel(name: str, x: Field, axis: int) -> Field:
    def element(channel: Size) -> Expr:
        rest = fresh_axes((*x.shape[:axis], *x.shape[axis + 1 :]))
        return reduce(name, rest, x.at(*rest[:axis], channel, *rest[axis:]))

    return Field.of([x.shape[axis]], element)
