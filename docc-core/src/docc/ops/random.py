"""Random numbers as a formula of a seed and a counter, so that no element waits for another.

The generator is Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011). Its key is the seed. Its
counter holds an element's row-major position and the numbers of the operator and of the call. So
the bits do not depend on the target, on threads, or on which elements are computed at all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes

from docc.errors import GraphError
from docc.ops import arithmetic, reductions, selecting, sequences, views
from docc.ops.creation import scalar
from docc.ops.pointwise import convert, converted
from docc.ops.tensor import Operand, Scalar, Tensor
from docc.sdfg import Shape
from docc.sdfg.dtypes import DType, float32, float64, int64, uint32, uint64
from docc.sdfg.scalar import Expr, cast, const, equal, index, narrow, op, select, widen
from docc.sdfg.strides import dense_strides
from docc.sdfg.symbolic import Size, total

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_POSITION_BITS = 48
"""No tensor has more elements. The rest of those 64 bits number the operators."""


def philox(counter: Sequence[Expr], key: Sequence[Expr]) -> list[Expr]:
    """Four uint32 of four and two."""
    a, b, c, d = counter
    for _ in range(10):
        (low, high), (other_low, other_high) = (
            _halves(cast(x, uint64) * m) for x, m in zip((a, c), _MULTIPLIERS, strict=True)
        )
        a, b = op("xor", op("xor", other_high, b), key[0]), other_low
        c, d = op("xor", op("xor", high, d), key[1]), low
        key = [half + step for half, step in zip(key, _KEY_STEPS, strict=True)]
    return [a, b, c, d]


def _halves(value: Expr) -> tuple[Expr, Expr]:
    bits = cast(value, uint64)
    return cast(bits, uint32), cast(op("shr", bits, 32), uint32)


def _joined(low: Expr, high: Expr) -> Expr:
    return cast(low, uint64) | op("shl", cast(high, uint64), 32)


def _limits(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call, unused-ignore]


def _fraction(low: Expr, high: Expr, dtype: DType) -> Expr:
    """From 0 and below 1, in steps that `dtype` holds exactly."""
    digits: int = _limits(dtype).nmant + 1
    bits = _joined(low, high) if digits > 32 else high
    return cast(op("shr", bits, 8 * bits.dtype.bytes - digits), dtype.arithmetic) * 2.0**-digits


@dataclass(frozen=True)
class Stream:
    """The numbers of one operator."""

    state: Tensor
    """int64[2]: the seed, and how many calls have drawn since."""
    number: int

    def draw(self, shape: Shape, dtype: DType, value: Callable[..., Expr]) -> Tensor:
        """`value` makes an element of four uint32."""
        if self.number >> (64 - _POSITION_BITS):
            raise GraphError(f"a graph cannot have {self.number} random operators")

        def element(*at: Size) -> Expr:
            position = total(i * n for i, n in zip(at, dense_strides(shape), strict=True))
            own = cast(index(position), uint64) | const(self.number << _POSITION_BITS, uint64)
            counter = *_halves(own), *_halves(self.state.at(1))
            return value(*philox(counter, _halves(self.state.at(0))))

        return self.state.map(shape, element, dtype)


def uniform(
    stream: Stream, shape: Shape, dtype: DType, low: Scalar = 0, high: Scalar = 1
) -> Tensor:
    """From `low` and below `high`."""
    first, last = (scalar(x, dtype.arithmetic) for x in (low, high))

    def value(a: Expr, b: Expr, *_: Expr) -> Expr:
        rounded = widen(narrow(first + _fraction(a, b, dtype) * (last - first), dtype))
        return select(equal(rounded, last), first, rounded)

    return stream.draw(shape, dtype, value)


def _exponential(low: Expr, high: Expr, dtype: DType) -> Expr:
    """Finite and above 0. All 32 bits count towards the tail, where the fraction is small."""
    bits = _joined(low, high) if dtype is float64 else high
    fraction = (cast(bits, dtype.arithmetic) + 0.5) * 2.0 ** (-8 * bits.dtype.bytes)
    return op("max", -op("log", fraction), float(_limits(dtype.arithmetic).eps) / 4)


def exponential(stream: Stream, shape: Shape, dtype: DType, rate: Scalar = 1) -> Tensor:
    def value(a: Expr, b: Expr, *_: Expr) -> Expr:
        drawn = _exponential(a, b, dtype) / scalar(rate, dtype.arithmetic)
        # Its logarithm is often taken, so half precision must not round it to 0.
        return op("max", drawn, float(_limits(dtype).smallest_subnormal))

    return stream.draw(shape, dtype, value)


def normal(
    stream: Stream, shape: Shape, dtype: DType, mean: Operand = 0, std: Operand = 1
) -> Tensor:
    """By Box and Muller's method."""

    def value(a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
        angle = (_fraction(c, d, dtype.arithmetic) - 0.5) * (2 * math.pi)
        return op("sqrt", 2 * _exponential(a, b, dtype)) * op("cos", angle)

    if isinstance(std, Tensor):
        _require(std >= 0)
    return convert(stream.draw(shape, dtype.arithmetic, value) * std + mean, dtype)


def integers(stream: Stream, shape: Shape, dtype: DType, low: Scalar, high: Scalar) -> Tensor:
    """From `low` and below `high`. Of 64 bits, the remainder is as good as even."""
    first, last = (cast(scalar(x, int64), uint64) for x in (low, high))

    def value(a: Expr, b: Expr, *_: Expr) -> Expr:
        return cast(cast(first + op("trunc_mod", _joined(a, b), last - first), int64), dtype)

    return stream.draw(shape, dtype, value)


def bernoulli(stream: Stream, shape: Shape, dtype: DType, chance: Operand) -> Tensor:
    if isinstance(chance, Tensor):
        _require((chance >= 0) & (chance <= 1))
    is_wide = isinstance(chance, Tensor) and chance.dtype is float64
    return convert(uniform(stream, shape, float64 if is_wide else float32) < chance, dtype)


def permutation(stream: Stream, shape: Shape, dtype: DType) -> Tensor:
    keys = stream.draw(shape, int64, lambda a, b, *_: cast(_joined(a, b), int64))
    return convert(sequences.argsort(keys), dtype)


def multinomial(
    stream: Stream, shape: Shape, dtype: DType, weights: Tensor, with_replacement: bool
) -> Tensor:
    """Positions in each row of `weights`, which need not add up to 1."""
    weights = converted(weights, float64 if with_replacement else weights.dtype.arithmetic)
    _require((weights >= 0) & (weights < math.inf))
    _require(reductions.amax(weights, -1) > 0)
    if with_replacement and shape[-1] != 1:
        ends = sequences.cumsum(weights, -1)
        whole = views.narrow(ends, -1, ends.shape[-1] - 1, 1)
        return sequences.searchsorted(ends, uniform(stream, shape, float64) * whole, right=True)
    # Each position waits for a time whose rate is its weight, and the earliest are drawn.
    speeds = arithmetic.div(weights, exponential(stream, weights.shape, weights.dtype))
    if shape[-1] == 1:
        return reductions.argmax(speeds, -1, keepdim=True)
    return sequences.topk(speeds, shape[-1])[1]


def _require(holds: Tensor) -> None:
    selecting.require(holds.graph, reductions.all_true(holds).at())
