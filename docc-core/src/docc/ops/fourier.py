"""Complex tensors, as two real ones, and their Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from docc.errors import UnsupportedError
from docc.ops import views
from docc.ops.assembly import cat
from docc.ops.creation import full, scalar
from docc.ops.tensor import Tensor, replaced
from docc.sdfg import Shape
from docc.sdfg.dtypes import float64
from docc.sdfg.scalar import Expr, equal, op, select
from docc.sdfg.symbolic import Size, at_most, smaller, volume

_WHOLE = 64
"""Up to this length, one product costs less than two with a transposition between them."""
_LARGEST_PRIME = 1024
"""A length that is prime, or that varies, needs a table of its square."""


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor

    @staticmethod
    def of(x: Complex | Tensor) -> Complex:
        return x if isinstance(x, Complex) else Complex(x, full(x.graph, x.shape, 0, x.dtype))

    @property
    def shape(self) -> Shape:
        return self.real.shape

    def each(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def interleaved(self) -> Tensor:
        """With a last dimension for the two parts, as they lie in memory."""
        return self.real.map(
            (*self.shape, 2),
            lambda *at: select(equal(at[-1], 0), self.real.at(*at[:-1]), self.imag.at(*at[:-1])),
        )

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)


def transform(x: Complex | Tensor, dim: int, inverse: bool = False) -> Complex:
    """The discrete Fourier transform along one dimension, not normalised."""
    first = x.real if isinstance(x, Complex) else x
    length, others = first.shape[dim], replaced(first.shape, dim)
    if first.dtype.is_half:
        raise UnsupportedError(f"docc has no Fourier transform for {first.dtype}")
    parts = [x.real, x.imag] if isinstance(x, Complex) else [x]
    columns = [views.reshape(views.movedim(p, dim, 0), (length, volume(others))) for p in parts]
    result = _of_columns(columns, length, 1 if inverse else -1)
    return result.each(lambda p: views.movedim(views.reshape(p, (length, *others)), 0, dim))


def of_real(x: Tensor, dim: int, count: Size) -> Complex:
    """The first `count` frequencies. At 0 and at half the length, the result is exactly real."""
    spectrum = transform(x, dim).each(lambda part: views.narrow(part, dim, 0, count))

    def imag(*at: Size) -> Expr:
        return select(equal(at[dim] * 2 % x.shape[dim], 0), 0, spectrum.imag.at(*at))

    return Complex(spectrum.real, x.view(spectrum.shape, imag))


def to_real(half: Complex, dim: int, length: Size) -> Tensor:
    """The inverse of `of_real`, not normalised. The upper frequencies mirror the lower ones."""

    def mirrored(part: Tensor, *at: Size) -> Expr:
        return part.at(*replaced(at, dim, smaller(at[dim], length - at[dim])))

    def imag(*at: Size) -> Expr:
        value = mirrored(half.imag, *at)
        value = select(op("lt", length, at[dim] * 2), -value, value)
        return select(equal(at[dim] * 2 % length, 0), 0, value)

    shape = replaced(half.shape, dim, length)
    real = half.real.map(shape, lambda *at: mirrored(half.real, *at))
    return transform(Complex(real, real.map(shape, imag)), dim, inverse=True).real


def _of_columns(parts: list[Tensor], length: Size, sign: int) -> Complex:
    """Cooley and Tukey's method, with two factors that are as equal as can be.

    `parts` are the real part, [..., length, columns], and the imaginary one if there is one.
    """
    if not isinstance(length, int):
        return _by_product(parts, length, sign)
    outer = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= _WHOLE or outer == 1:
        return _by_product(parts, length, sign)
    inner, (*batch, _, columns) = length // outer, parts[0].shape

    # Each step takes the other factor as a batch, so no index has to be divided by `columns`.
    def swapped(x: Tensor) -> Tensor:
        return views.transpose(x, -3, -2)

    rows = [swapped(views.reshape(p, (*batch, outer, inner, columns))) for p in parts]
    roots = _roots(parts[0], (inner, outer), length, sign).each(lambda p: views.unsqueeze(p, 2))
    turned = (_of_columns(rows, outer, sign) * roots).each(swapped)
    result = _of_columns([turned.real, turned.imag], inner, sign).each(swapped)
    return result.each(lambda p: views.reshape(p, (*batch, length, columns)))


def _by_product(parts: list[Tensor], length: Size, sign: int) -> Complex:
    if not at_most(length, _LARGEST_PRIME):
        varies = f"varies beyond {_LARGEST_PRIME}"
        fault = f"has the large factor {length}" if isinstance(length, int) else varies
        raise UnsupportedError(f"the length of a Fourier transform {fault}")
    roots = _roots(parts[0], (length, length), length, sign)
    blocks = [cat([roots.real, roots.imag]), cat([-roots.imag, roots.real])]
    # On the left, the table is not taken for a layer's weights, which may be quantised.
    product = cat(blocks[: len(parts)], 1) @ cat(parts, -2)
    return Complex(*views.split(product, [length, length], -2))


def _roots(like: Tensor, shape: Shape, length: Size, sign: int) -> Complex:
    """`exp(sign * 2 * pi * i * j * k / length)` for each j and k."""

    def table(name: str, zero_at: Size) -> Tensor:
        def element(j: Size, k: Size) -> Expr:
            steps = j * k % length
            turns = scalar(steps, float64) / scalar(length, float64)
            value = op(name, turns * (sign * 2 * math.pi))
            return select(equal(steps * 4 % (2 * length), zero_at), 0, value)

        return like.map(shape, element)

    return Complex(table("cos", length), table("sin", 0))
