"""The maps that round weights to small integers. `prepare` runs them."""

from __future__ import annotations

from dataclasses import dataclass

from docc.passes.quantize.steps import (
    Groups,
    in_groups,
    in_rows,
    largest_size,
    nearest,
    over_rest,
    two_to_a_byte,
    units,
    usable,
)
from docc.sdfg.dtypes import bfloat16, float32, int32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, positions
from docc.sdfg.operations import SHORT_SUMS
from docc.sdfg.scalar import (
    Expr,
    cast,
    const,
    equal,
    fresh_axes,
    guarded,
    op,
    reduce,
    select,
    widen,
)
from docc.sdfg.strides import dense_strides, flatten, unflatten
from docc.sdfg.symbolic import Size, ceil_div, hint, volume

_PEAKS = {
    4: (8.0, 7.0, 7.5, 8.5, 9.0, 6.5, 7.25, 7.75, 8.25),
    8: (128.0, 127.0, 126.0, 125.0, 124.0),
}
"""For each width in bits, the units tried for a group's largest weight. Clipping it may pay, by
rounding the rest finer."""
_LARGEST_SHORT_SUM = 124
"""Before rounding, which adds less than 1 to each of its four terms."""
_LARGEST_WINDOW = 64
_BALANCED_CHANNELS = 8


@dataclass(frozen=True)
class Weights:
    """They are close to `integers * steps`. `totals` sums the integers that share a step."""

    integers: Field
    steps: Field
    totals: Field

    @property
    def floats(self) -> Field:
        step = self.steps.at(*positions(self.integers.axes)[: len(self.steps.axes)])
        return Field(self.integers.axes, cast(self.integers.value, float32) * step)


def round_weights(graph: Graph, weight: Field, rank: int) -> Weights:
    """To int8 with short sums (see `IntegerProduct`) along the channels, which are axis `rank`.

    Each index of the axes before that has a step. Those after it are a convolution's window.
    """

    def step(*at: Size) -> Expr:
        return usable(over_rest("max", _short_sums(weight, rank), at, widen) / _LARGEST_SHORT_SUM)

    def total(*at: Size) -> Expr:
        return over_rest("add", integers, at, lambda q: cast(q, int32))

    steps = graph.pack(Field.of(weight.shape[:rank], step))
    exact = Field(weight.axes, units(weight.value, steps.at(*positions(weight.axes)[:rank])))
    is_conv = len(weight.axes) > rank + 1
    rounded = _balanced(graph, exact) if is_conv else Field(exact.axes, nearest(exact.value, 8))
    integers = graph.pack(rounded)
    return Weights(integers, steps, graph.pack(Field.of(steps.shape, total)))


def _short_sums(weight: Field, rank: int) -> Field:
    """For each run of eight channels, the most that one of its `SHORT_SUMS` has of one sign."""
    leading, channels, window = weight.shape[:rank], weight.shape[rank], weight.shape[rank + 1 :]

    def most(*at: Size) -> Expr:
        def term(k: int) -> Expr:
            c = at[rank] * 8 + k
            return widen(guarded(weight.at(*at[:rank], c, *at[rank + 1 :]), op("lt", c, channels)))

        result: Expr = const(0, float32)
        for places in SHORT_SUMS:
            for sign in (1, -1):
                first, *others = (op("max", term(k) * sign, 0) for k in places)
                result = op("max", result, sum(others, first))
        return result

    return Field.of((*leading, ceil_div(channels, 8), *window), most)


def _balanced(graph: Graph, filters: Field) -> Field:
    """Rounded so that the errors in each window, or else in each few channels, nearly cancel.

    Neighbouring pixels are alike, and after ReLU all channels are positive, so errors of one sign
    would add up. The fewest weights go to their second nearest integer: those that lose the least.
    """
    count, *rest = filters.shape
    size = hint(volume(rest[1:]))
    size = size if 1 < size <= _LARGEST_WINDOW else _BALANCED_CHANNELS
    if volume(rest) % size != 0:
        return Field(filters.axes, nearest(filters.value, 8))
    rows = Field.of((count, volume(rest)), lambda o, k: filters.at(o, *unflatten(k, rest)))
    sets = graph.pack(in_groups(rows, size))

    def integer(o: Size, g: Size, k: Size) -> Expr:
        def error(member: Size) -> Expr:
            return sets.at(o, g, member) - op("rint", sets.at(o, g, member))

        (j,) = fresh_axes([size])
        missing = op("rint", reduce("add", [j], error(j)))
        sign = op("copysign", const(1, float32), missing)
        own, other = error(k) * sign, error(j) * sign
        comes_first = (own < other) | (equal(own, other) & op("lt", j, k))
        moves = reduce("add", [j], cast(comes_first, float32)) < op("abs", missing)
        return nearest(op("rint", sets.at(o, g, k)) + select(moves, sign, 0), 8)

    integers = in_rows(Field.of(sets.shape, integer))
    return Field.of(filters.shape, lambda o, *at: integers.at(o, flatten(at, dense_strides(rest))))


def round_weight_groups(graph: Graph, weight: Field, size: int, bits: int) -> Groups:
    """To integers of 4 or 8 bits, with the step of bfloat16 that misses each group the least.

    A step has the sign that puts the largest weight at the negative end, which reaches further.
    """
    groups, peaks = in_groups(weight, size), _PEAKS[bits]

    def candidate(row: Size, g: Size, trial: Size) -> Expr:
        peak: Expr = const(peaks[0], float32)
        for number, other in enumerate(peaks[1:], 1):
            peak = select(equal(trial, number), other, peak)
        largest = largest_size(groups, (row, g))
        step = usable(largest / peak)
        is_positive = equal(over_rest("max", groups, (row, g), widen), largest)
        return cast(select(is_positive, -step, step), bfloat16)

    def error(row: Size, g: Size, trial: Size) -> Expr:
        step = widen(candidates.at(row, g, trial))

        def missed(w: Expr) -> Expr:
            # In steps of the first candidate, so that the square cannot overflow or vanish.
            rounded = cast(nearest(units(w, step), bits), float32) * step
            difference = units(widen(w) - rounded, candidates.at(row, g, 0))
            return difference * difference

        return over_rest("add", groups, (row, g), missed)

    def best(*at: Size) -> Expr:
        step, least = candidates.at(*at, 0), errors.at(*at, 0)
        for trial in range(1, len(peaks)):
            step = select(errors.at(*at, trial) < least, candidates.at(*at, trial), step)
            least = op("min", least, errors.at(*at, trial))
        return step

    def integer(*at: Size) -> Expr:
        return nearest(units(groups.at(*at), steps.at(*at[:2])), bits)

    candidates = graph.pack(Field.of((*groups.shape[:2], len(peaks)), candidate))
    errors = graph.pack(Field.of(candidates.shape, error))
    steps = graph.pack(Field.of(groups.shape[:2], best))
    integers = graph.pack(Field.of(groups.shape, integer))
    return Groups(in_rows(two_to_a_byte(graph, integers) if bits == 4 else integers), steps, size)
