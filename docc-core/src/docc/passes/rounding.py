"""The maps that round floats to small integers, for `quantize.py`.

Numbers that are rounded together share a step: the float that one unit stands for. If one of them
is a NaN or an infinity the step is NaN, and so is every result that they take part in.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from docc.sdfg.dtypes import bfloat16, float32, int8, int32, uint8
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, positions
from docc.sdfg.scalar import (
    Expr,
    all_of,
    cast,
    const,
    equal,
    fresh_axes,
    guarded,
    op,
    reduce,
    select,
    widen,
    within,
)
from docc.sdfg.symbolic import Size

_SMALLEST_STEP = 2.0**-126
"""The smallest normal float32. Its reciprocal is finite."""
_PEAKS = {
    4: (8.0, 7.0, 7.5, 8.5, 9.0, 6.5, 7.25, 7.75, 8.25),
    8: (128.0, 127.0, 126.0, 125.0, 124.0),
}
"""For each width in bits, the units tried for a group's largest weight. Clipping it may pay, by
rounding the rest finer."""


@dataclass(frozen=True)
class Activations:
    """They are close to `(integers - zeros) * steps`."""

    integers: Field
    steps: Field
    zeros: Field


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


@dataclass(frozen=True)
class Groups:
    """The rows of a matrix, with a step for each run of `size` integers."""

    integers: Field
    steps: Field
    size: int

    @property
    def floats(self) -> Field:
        row, k = positions(self.integers.axes)
        step = widen(self.steps.at(row, k // self.size))
        return Field(self.integers.axes, cast(self.integers.value, float32) * step)


def round_activations(graph: Graph, x: Field, rank: int, padding: Sequence[int]) -> Activations:
    """To all 256 values of int8, with a step for each index of the first `rank` axes.

    The range always holds 0.0 exactly, since ReLU and padding make so many of them.
    """

    def step_or_zero(*at: Size) -> Expr:
        low, high = (op(end, _over_rest(end, x, at[:-1], widen), 0) for end in ("min", "max"))
        step = _usable(high / 255 - low / 255)
        return select(equal(at[-1], 0), step, op("rint", -low / step) - 128)

    # One map finds both, which saves a kernel and a pass over `x`.
    both = graph.store(Field.of((*x.shape[:rank], 2), step_or_zero))
    steps = Field.of(x.shape[:rank], lambda *at: both.at(*at, 0))
    zeros = Field.of(x.shape[:rank], lambda *at: cast(both.at(*at, 1), int32))
    source = _padded(x, padding)

    def integer(*at: Size) -> Expr:
        units = _units(source.at(*at), steps.at(*at[:rank]))
        return _clamped(units + zeros.at(*at[:rank]), -128, 127)

    return Activations(graph.store(Field.of(source.shape, integer)).field, steps, zeros)


def round_to_fixed_steps(
    graph: Graph, x: Field, rank: int, padding: Sequence[int], steps: Field, zero: Field
) -> Activations:
    """With a given step for each index of axis `rank`, which the caller moves into the weights.

    What is out of range saturates. The steps of the result are 1, or NaN for a row that has one.
    """

    def one(*at: Size) -> Expr:
        return 1 + _over_rest("add", x, at, lambda value: widen(value) * 0)

    def integer(*at: Size) -> Expr:
        units = op("rint", widen(source.at(*at)) * inverses.at(at[rank])) + zero.value
        return cast(op("min", op("max", units, -128), 127), int8)

    source, inverses = _padded(x, padding), graph.pack(Field(steps.axes, 1 / steps.value))
    ones = graph.store(Field.of(x.shape[:rank], one)).field
    zeros = Field(ones.axes, cast(zero.value, int32))
    return Activations(graph.store(Field.of(source.shape, integer)).field, ones, zeros)


def round_weights(graph: Graph, weight: Field, rank: int) -> Weights:
    """To -127 ... 127, with a step for each index of the first `rank` axes."""

    def integer(*at: Size) -> Expr:
        return _clamped(_units(weight.at(*at), steps.at(*at[:rank])), -127, 127)

    def total(*at: Size) -> Expr:
        return _over_rest("add", integers, at, lambda q: cast(q, int32))

    steps = _symmetric_steps(graph, weight, rank)
    integers = graph.store(Field.of(weight.shape, integer)).field
    return Weights(integers, steps, graph.store(Field.of(steps.shape, total)).field)


def round_activation_groups(graph: Graph, x: Field, size: int) -> Groups:
    """To -127 ... 127, with steps of float32."""
    groups = _in_groups(x, size)
    steps = _symmetric_steps(graph, groups, 2)
    return Groups(_in_rows(graph.pack(_grouped_integers(groups, steps, 8))), steps, size)


def round_weight_groups(graph: Graph, weight: Field, size: int, bits: int) -> Groups:
    """To integers of 4 or 8 bits, with the step of bfloat16 that misses each group the least.

    A step has the sign that puts the largest weight at the negative end, which reaches further.
    """
    groups, peaks = _in_groups(weight, size), _PEAKS[bits]

    def candidate(row: Size, g: Size, trial: Size) -> Expr:
        low, high = (_over_rest(end, groups, (row, g), widen) for end in ("min", "max"))
        peak: Expr = const(peaks[0], float32)
        for number, other in enumerate(peaks[1:], 1):
            peak = select(equal(trial, number), other, peak)
        step = _usable(op("max", high, -low) / peak)
        return cast(select(high > -low, -step, step), bfloat16)

    def error(row: Size, g: Size, trial: Size) -> Expr:
        step = widen(candidates.at(row, g, trial))

        def missed(w: Expr) -> Expr:
            # In steps of the first candidate, so that the square cannot overflow or vanish.
            rounded = cast(_fitted(_units(w, step), bits), float32) * step
            difference = (widen(w) - rounded) * (1 / widen(candidates.at(row, g, 0)))
            return difference * difference

        return _over_rest("add", groups, (row, g), missed)

    def best(*at: Size) -> Expr:
        step, least = candidates.at(*at, 0), errors.at(*at, 0)
        for trial in range(1, len(peaks)):
            step = select(errors.at(*at, trial) < least, candidates.at(*at, trial), step)
            least = op("min", least, errors.at(*at, trial))
        return step

    candidates = graph.pack(Field.of((*groups.shape[:2], len(peaks)), candidate))
    errors = graph.pack(Field.of(candidates.shape, error))
    steps = graph.pack(Field.of(groups.shape[:2], best))
    integers = graph.pack(_grouped_integers(groups, steps, bits))
    return Groups(_in_rows(_two_to_a_byte(graph, integers) if bits == 4 else integers), steps, size)


def _in_groups(x: Field, size: int) -> Field:
    rows, depth = x.shape
    return Field.of((rows, depth // size, size), lambda row, g, k: x.at(row, g * size + k))


def _in_rows(groups: Field) -> Field:
    rows, count, size = groups.shape
    return Field.of((rows, count * size), lambda row, k: groups.at(row, k // size, k % size))


def _grouped_integers(groups: Field, steps: Field, bits: int) -> Field:
    def integer(*at: Size) -> Expr:
        return _fitted(_units(groups.at(*at), widen(steps.at(*at[:2]))), bits)

    return Field.of(groups.shape, integer)


def _two_to_a_byte(graph: Graph, groups: Field) -> Field:
    """The same values, from a copy with two in each byte. The first is in the low half."""

    def byte(row: Size, g: Size, pair: Size) -> Expr:
        low, high = (cast(groups.at(row, g, 2 * pair + n), uint8) for n in (0, 1))
        return low & 15 | op("shl", high, 4)

    def value(row: Size, g: Size, k: Size) -> Expr:
        raised = op("shl", cast(packed.at(row, g, k // 2), int32), 28 - k % 2 * 4)
        return cast(op("shr", raised, 28), int8)

    packed = graph.pack(Field.of((*groups.shape[:2], groups.shape[2] // 2), byte))
    return Field.of(groups.shape, value)


def _symmetric_steps(graph: Graph, x: Field, rank: int) -> Field:
    def step(*at: Size) -> Expr:
        return _usable(_over_rest("max", x, at, lambda value: op("abs", widen(value))) / 127)

    return graph.pack(Field.of(x.shape[:rank], step))


def _padded(x: Field, last: Sequence[int]) -> Field:
    """With so many zeros at both ends of each of the last axes."""
    padding = [0] * (len(x.shape) - len(last)) + [*last]

    def element(*at: Size) -> Expr:
        place = [i - pad for i, pad in zip(at, padding, strict=True)]
        sides = zip(place, x.shape, padding, strict=True)
        return guarded(x.at(*place), all_of(within(i, extent) for i, extent, pad in sides if pad))

    return Field.of((size + 2 * pad for size, pad in zip(x.shape, padding, strict=True)), element)


def _over_rest(name: str, x: Field, at: Sequence[Size], term: Callable[[Expr], Expr]) -> Expr:
    """A reduction over the axes that follow those of `at`."""
    rest = fresh_axes(x.shape[len(at) :])
    return reduce(name, rest, term(x.at(*at, *rest)))


def _usable(step: Expr) -> Expr:
    # An infinite step would give results of either sign, and ReLU would turn half of them into 0.
    return select(step < math.inf, op("max", step, _SMALLEST_STEP), math.nan)


def _units(value: Expr, step: Expr) -> Expr:
    return cast(op("rint", cast(value, float32) * (1 / step)), int32)


def _fitted(value: Expr, bits: int) -> Expr:
    return _clamped(value, -(1 << bits - 1), (1 << bits - 1) - 1)


def _clamped(value: Expr, low: int, high: int) -> Expr:
    return cast(op("min", op("max", value, low), high), int8)
