"""Sees through the maps that turn small integers into floats."""

from __future__ import annotations

from dataclasses import dataclass, replace

from docc.passes.usage import Usage
from docc.sdfg.dtypes import INTEGERS, float32, int8, int32, uint8
from docc.sdfg.nodes import Field, Map
from docc.sdfg.scalar import TRUE, Const, Expr, Memlet, Op, cast, const, may_fault

_NO_ZERO, _NO_STEP, _NO_OFFSET = const(0, int32), const(1, float32), const(0, float32)


@dataclass(frozen=True)
class Affine:
    """`(integer - zero) * step + offset`, where `integer` has a byte and `zero` is int32."""

    integer: Expr
    zero: Expr = _NO_ZERO
    step: Expr = _NO_STEP
    offset: Expr = _NO_OFFSET
    bits: int = 8

    @property
    def has_zero(self) -> bool:
        return self.zero is not _NO_ZERO

    @property
    def has_offset(self) -> bool:
        return self.offset is not _NO_OFFSET

    @property
    def is_integer(self) -> bool:
        return self.step is _NO_STEP and not self.has_offset


def as_affine(usage: Usage, value: Expr) -> Affine | None:
    """With an integer of int8, which lies in -8 ... 7 if its `bits` are 4."""
    if (found := _parsed(usage, value)) is None:
        return None
    low, high = limits(usage, found.integer)
    bits = 4 if high - low < 16 else 8
    if -(1 << bits - 1) <= low and high < 1 << bits - 1 and found.integer.dtype is int8:
        return replace(found, bits=bits)
    shift = int(low) + (1 << bits - 1)
    moved = cast(cast(found.integer, int32) - shift, int8)
    return replace(found, integer=moved, zero=found.zero - shift, bits=bits)


def _parsed(usage: Usage, value: Expr) -> Affine | None:
    if value.dtype in (int8, uint8):
        return None if may_fault(value) else Affine(value)
    match _definition(usage, value):
        case Op("cast" | "narrow", (source,)) as conversion if _keeps_values(conversion, source):
            return _parsed(usage, source)
        case Op("mul" | "add" | "sub" as name, (a, b)):
            # A step may have been rounded too, but it serves several integers.
            if name != "sub" and len(b.free) > len(a.free):
                a, b = b, a
            inner = _parsed(usage, a)
            return inner and _combined(usage, name, inner, b)
    return None


def _combined(usage: Usage, name: str, inner: Affine, other: Expr) -> Affine:
    number = cast(other, float32)
    if name == "mul":
        offset = inner.offset * number if inner.has_offset else inner.offset
        return replace(inner, step=number * inner.step, offset=offset)
    if name == "sub" and inner.is_integer and (whole := _whole(usage, other)) is not None:
        return replace(inner, zero=whole + inner.zero if inner.has_zero else whole)
    return replace(inner, offset=inner.offset + (number if name == "add" else -number))


def _whole(usage: Usage, value: Expr) -> Expr | None:
    """As int32, if it is an integer in any type."""
    if isinstance(value, Const):
        return cast(value, int32) if abs(value.value) < 2**16 and value.value % 1 == 0 else None
    match _definition(usage, value):
        case Op("cast", (source,)) if value.dtype.is_float:
            return _whole(usage, source)
    return cast(value, int32) if value.dtype in INTEGERS else None


def limits(usage: Usage, value: Expr) -> tuple[float, float]:
    """An integer's value never lies outside these."""
    lowest, highest = value.dtype.limits
    match _definition(usage, value):
        case Const() as known:
            return known.value, known.value
        case Op("min" | "max" as name, operands):
            lows, highs = zip(*(limits(usage, x) for x in operands), strict=True)
            return (min(lows), min(highs)) if name == "min" else (max(lows), max(highs))
        case Op("and", (_, Const() as mask)) if mask.value >= 0:
            return 0, mask.value
        case Op("sub", (source, Const() as shift)):
            low, high = (end - shift.value for end in limits(usage, source))
        case Op("cast", (source,)) if source.dtype in INTEGERS:
            low, high = limits(usage, source)
        case _:
            return lowest, highest
    return (low, high) if lowest <= low and high <= highest else (lowest, highest)


def _keeps_values(conversion: Expr, source: Expr) -> bool:
    """Up to the rounding of floats."""
    if conversion.dtype.is_float:
        return True
    is_wider = conversion.dtype.bytes > source.dtype.bytes
    return conversion.dtype.kind == "int" and source.dtype in INTEGERS and is_wider


def _definition(usage: Usage, value: Expr) -> Expr:
    """What a map computes for an element that `value` reads, or else `value`."""
    while isinstance(value, Memlet) and value.guard is TRUE and not may_fault(value):
        writer = next((usage.nodes[at] for at in usage.writers[value.container]), None)
        if not isinstance(writer, Map) or not usage.defines_in_order(writer):
            break
        value = Field(writer.axes, writer.value).at(*value.indices)
    return value
