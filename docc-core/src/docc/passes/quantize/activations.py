"""The maps that round activations to bytes, on each call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from docc.passes.quantize.steps import (
    Groups,
    in_groups,
    in_rows,
    largest_size,
    over_rest,
    padded,
    units,
    usable,
)
from docc.sdfg.dtypes import float32, int8, int32, uint8
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, positions
from docc.sdfg.scalar import (
    Expr,
    bitcast,
    cast,
    const,
    equal,
    op,
    select,
    widen,
)
from docc.sdfg.symbolic import Size

_ROUNDER = 1.5 * 2.0**23
"""A float32 near this has no fraction, and its lowest byte counts from it."""
_NAN = 255
"""The byte that stands for NaN where the steps are fixed."""


@dataclass(frozen=True)
class Activations:
    """They are close to `(integers - zeros) * steps`. Each row or image has a zero and a step."""

    integers: Field
    steps: Field
    zeros: Field

    def padded(self, graph: Graph, padding: Sequence[int]) -> Activations:
        """Images with so many of 0.0 at both ends of each side. A copy has its channels last."""
        if not any(padding):
            return self
        order = 0, *range(2, len(self.integers.axes)), 1
        return replace(self, integers=graph.pack(padded(self.integers, padding, self.zeros), order))


def round_activations(graph: Graph, x: Field, rank: int) -> Activations:
    """To all 256 values of uint8, with a step for each index of the first `rank` axes.

    The range always holds 0.0 exactly, since ReLU and padding make so many of them.
    """

    def step_or_zero(*at: Size) -> Expr:
        low, high = (op(end, over_rest(end, x, at[:-1], widen), 0) for end in ("min", "max"))
        step = usable(high / 255 - low / 255)
        return select(equal(at[-1], 0), step, op("rint", -low / step))

    def integer(*at: Size) -> Expr:
        inverse, zero = 1 / steps.at(*at[:rank]), both.at(*at[:rank], 1)
        return _lowest_byte(_counted(x.at(*at), inverse, zero, 255))

    # One map finds both, which saves a kernel and a pass over `x`.
    both = graph.store(Field.of((*x.shape[:rank], 2), step_or_zero))
    steps = Field.of(x.shape[:rank], lambda *at: both.at(*at, 0))
    zeros = Field.of(x.shape[:rank], lambda *at: cast(both.at(*at, 1), int32))
    return Activations(graph.store(Field.of(x.shape, integer)).field, steps, zeros)


def round_to_fixed_steps(
    graph: Graph, x: Field, rank: int, steps: Field, zero: Field
) -> Activations:
    """With a given step for each index of axis `rank`, which the caller moves into the weights.

    What is out of range saturates. The steps of the result are 1, or NaN for a row that has one.
    Nothing else reads `x`, so the rounding can become the epilogue of whatever computes that.
    """

    def integer(*at: Size) -> Expr:
        count = _counted(x.at(*at), inverses.at(at[rank]), zero.value + 128, _NAN - 1)
        return _lowest_byte(select(count < _ROUNDER + _NAN, count, _ROUNDER + _NAN))

    def one(*at: Size) -> Expr:
        has_nan = equal(over_rest("max", integers, at, lambda byte: byte), _NAN)
        return select(has_nan, math.nan, const(1, float32))

    inverses = graph.pack(Field(steps.axes, 1 / steps.value))
    integers = graph.store(Field.of(x.shape, integer)).field
    ones = graph.store(Field.of(x.shape[:rank], one)).field
    return Activations(integers, ones, Field(ones.axes, cast(zero.value + 128, int32)))


def restored(rounded: Activations, steps: Field) -> Field:
    """The floats that the result of `round_to_fixed_steps` stands for."""
    at, rank = positions(rounded.integers.axes), len(rounded.steps.axes)
    count = cast(rounded.integers.value, int32) - rounded.zeros.at(*at[:rank])
    value = cast(count, float32) * steps.at(at[rank]) * rounded.steps.at(*at[:rank])
    return Field(rounded.integers.axes, value)


def round_activation_groups(graph: Graph, x: Field, size: int) -> Groups:
    """To -127 ... 127, with steps of float32."""

    def integer(*at: Size) -> Expr:
        return cast(_lowest_byte(units(groups.at(*at), steps.at(*at[:2])) + _ROUNDER), int8)

    def step(*at: Size) -> Expr:
        return usable(largest_size(groups, at) / 127)

    groups = in_groups(x, size)
    steps = graph.pack(Field.of(groups.shape[:2], step))
    return Groups(in_rows(graph.pack(Field.of(groups.shape, integer))), steps, size)


def _counted(value: Expr, inverse: Expr, zero: Expr, highest: int) -> Expr:
    """A float whose lowest byte is `value * inverse + zero`, rounded and clamped, or else NaN."""
    count = op("fma", widen(value), inverse, zero + _ROUNDER)
    return op("min", op("max", count, _ROUNDER), _ROUNDER + highest)


def _lowest_byte(value: Expr) -> Expr:
    return cast(bitcast(value, int32), uint8)
