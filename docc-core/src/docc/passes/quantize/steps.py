"""What the rounding of weights and of activations share.

Numbers that are rounded together share a step: the float that one unit stands for. If one of them
is a NaN or an infinity the step is NaN, and so is every result that they take part in.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from docc.sdfg.dtypes import float32, int8, int32, uint8
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Library, positions
from docc.sdfg.operations import Conv
from docc.sdfg.scalar import (
    Expr,
    all_of,
    cast,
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


def in_groups(x: Field, size: int) -> Field:
    rows, depth = x.shape
    return Field.of((rows, depth // size, size), lambda row, g, k: x.at(row, g * size + k))


def in_rows(groups: Field) -> Field:
    rows, count, size = groups.shape
    return Field.of((rows, count * size), lambda row, k: groups.at(row, k // size, k % size))


def padded(images: Field, padding: Sequence[int], fill: Field) -> Field:
    """With `fill` at both ends of each side. That has the first of the images' axes."""
    widths = 0, 0, *padding

    def element(*at: Size) -> Expr:
        place = [i - width for i, width in zip(at, widths, strict=True)]
        sides = zip(place, images.shape, widths, strict=True)
        inside = all_of(within(i, extent) for i, extent, width in sides if width)
        return guarded(
            images.at(*place), inside, cast(fill.at(*at[: len(fill.axes)]), images.dtype)
        )

    return Field.of((n + 2 * width for n, width in zip(images.shape, widths, strict=True)), element)


def row_and_column(node: Library) -> tuple[Sequence[Size], Sequence[Size]]:
    """The axes of a product's result that pick from its first operand, and from its weights."""
    at = positions(node.axes)
    return (at[:1], at[1:2]) if isinstance(node.operation, Conv) else (at[:-1], (*at[:-2], at[-1]))


def two_to_a_byte(graph: Graph, x: Field) -> Field:
    """The same values of 4 bits, from a copy with two in each byte, the first in its low half."""

    def byte(*at: Size) -> Expr:
        low, high = (cast(x.at(*at[:-1], 2 * at[-1] + n), uint8) for n in (0, 1))
        return low & 15 | op("shl", high, 4)

    def value(*at: Size) -> Expr:
        pair = cast(packed.at(*at[:-1], at[-1] // 2), int32)
        return cast(op("shr", op("shl", pair, 28 - at[-1] % 2 * 4), 28), int8)

    packed = graph.pack(Field.of((*x.shape[:-1], x.shape[-1] // 2), byte))
    return Field.of(x.shape, value)


def over_rest(name: str, x: Field, at: Sequence[Size], term: Callable[[Expr], Expr]) -> Expr:
    """A reduction over the axes that follow those of `at`."""
    rest = fresh_axes(x.shape[len(at) :])
    return reduce(name, rest, term(x.at(*at, *rest)))


def largest_size(x: Field, at: Sequence[Size]) -> Expr:
    return over_rest("max", x, at, lambda value: op("abs", widen(value)))


def usable(step: Expr) -> Expr:
    # An infinite step would give results of either sign, and ReLU would turn half of them into 0.
    return select(step < math.inf, op("max", step, _SMALLEST_STEP), math.nan)


def units(value: Expr, step: Expr) -> Expr:
    return widen(value) * (1 / widen(step))


def nearest(value: Expr, bits: int) -> Expr:
    """Of the signed integers of that many bits, as an int8."""
    whole, top = cast(op("rint", value), int32), 1 << bits - 1
    return cast(op("min", op("max", whole, -top), top - 1), int8)
