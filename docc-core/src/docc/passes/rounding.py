"""The maps that round floats to small integers, for `quantize.py`.

Numbers that are rounded together share a step: the float that one unit stands for. If one of them
is a NaN or an infinity the step is NaN, and so is every result that they take part in.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from docc.sdfg.dtypes import bfloat16, float32, int8, int32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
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
_PEAKS = (8.0, 7.0, 7.5, 8.5, 9.0)
"""The units tried for a group's largest weight. Clipping it may pay, by rounding the rest finer."""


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


def round_groups_to_int8(graph: Graph, x: Field, group: int) -> tuple[Field, Field]:
    """The rows of a matrix as integers from -127 to 127, and the step of each group."""
    groups = _in_groups(x, group)
    steps = _symmetric_steps(graph, groups, 2)
    return _grouped_integers(graph, groups, steps, -127, 127), steps


def round_groups_to_int4(graph: Graph, weight: Field, group: int) -> tuple[Field, Field]:
    """The rows of a matrix as integers from -8 to 7, and the bfloat16 step of each group.

    A step has the sign that puts the largest weight at the negative end, which reaches further.
    """
    groups = _in_groups(weight, group)

    def candidate(row: Size, g: Size, trial: Size) -> Expr:
        low, high = (_over_rest(end, groups, (row, g), widen) for end in ("min", "max"))
        peak: Expr = const(_PEAKS[0], float32)
        for number, other in enumerate(_PEAKS[1:], 1):
            peak = select(equal(trial, number), other, peak)
        size = _usable(op("max", high, -low) / peak)
        return cast(select(high > -low, -size, size), bfloat16)

    def error(row: Size, g: Size, trial: Size) -> Expr:
        step = widen(candidates.at(row, g, trial))

        def missed(w: Expr) -> Expr:
            # In steps of the first candidate, so that the square cannot overflow or vanish.
            rounded = cast(_clamped(_units(w, step), -8, 7), float32) * step
            difference = (widen(w) - rounded) * (1 / widen(candidates.at(row, g, 0)))
            return difference * difference

        return _over_rest("add", groups, (row, g), missed)

    def best(*at: Size) -> Expr:
        step, least = candidates.at(*at, 0), errors.at(*at, 0)
        for trial in range(1, len(_PEAKS)):
            step = select(errors.at(*at, trial) < least, candidates.at(*at, trial), step)
            least = op("min", least, errors.at(*at, trial))
        return step

    candidates = graph.pack(Field.of((*groups.shape[:2], len(_PEAKS)), candidate))
    errors = graph.pack(Field.of(candidates.shape, error))
    steps = graph.pack(Field.of(groups.shape[:2], best))
    return _grouped_integers(graph, groups, steps, -8, 7), steps


def _in_groups(x: Field, group: int) -> Field:
    rows, depth = x.shape
    return Field.of((rows, depth // group, group), lambda row, g, k: x.at(row, g * group + k))


def _grouped_integers(graph: Graph, groups: Field, steps: Field, low: int, high: int) -> Field:
    def integer(*at: Size) -> Expr:
        return _clamped(_units(groups.at(*at), widen(steps.at(*at[:2]))), low, high)

    (rows, count, group), stored = groups.shape, graph.pack(Field.of(groups.shape, integer))
    return Field.of((rows, count * group), lambda row, k: stored.at(row, k // group, k % group))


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


def _clamped(value: Expr, low: int, high: int) -> Expr:
    return cast(op("min", op("max", value, low), high), int8)
