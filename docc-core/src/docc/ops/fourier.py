"""Complex tensors, as two real ones, and their Fourier transforms."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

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
_LARGEST_TURNED = 1 << 16
"""The most entries of a table that includes the turn between two steps, and so saves a pass."""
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
    parts = [x.real, x.imag] if isinstance(x, Complex) else [x]
    return Complex(*_along(parts, dim, _Wanted(1 if inverse else -1, x.shape[dim])))


@dataclass(frozen=True)
class _Wanted:
    """Of a transform's result. The last product computes no more."""

    sign: int
    frequencies: Size
    parts: int = 2


def _along(parts: list[Tensor], dim: int, wanted: _Wanted) -> list[Tensor]:
    length, others = parts[0].shape[dim], replaced(parts[0].shape, dim)
    if parts[0].dtype.is_half:
        raise UnsupportedError(f"docc has no Fourier transform for {parts[0].dtype}")
    columns = [views.reshape(views.movedim(p, dim, 0), (length, volume(others))) for p in parts]
    results = _of_columns(columns, wanted)
    return [views.movedim(views.reshape(p, (p.shape[0], *others)), 0, dim) for p in results]


def of_real(x: Tensor, dim: int, count: Size) -> Complex:
    """The first `count` frequencies. At 0 and at half the length, the result is exactly real."""
    spectrum = Complex(*_along([x], dim, _Wanted(-1, count)))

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
    return _along([real, real.map(shape, imag)], dim, _Wanted(1, length, parts=1))[0]


def _of_columns(parts: list[Tensor], wanted: _Wanted) -> list[Tensor]:
    """Cooley and Tukey's method, with two factors that are as equal as can be.

    `parts` are the real part, [..., length, columns], and the imaginary one if there is one.
    """
    (*batch, length, columns), like = parts[0].shape, parts[0]
    outer = _middle_factor(length) if isinstance(length, int) and length > _WHOLE else 1
    if outer == 1:
        if not at_most(length, _LARGEST_PRIME):
            varies = f"varies beyond {_LARGEST_PRIME}"
            fault = f"has the large factor {length}" if isinstance(length, int) else varies
            raise UnsupportedError(f"the length of a Fourier transform {fault}")
        roots = _roots(like, (wanted.frequencies, length), length, wanted.sign, operator.mul)
        return _by_product(roots, parts, wanted.parts)
    inner, count = length // outer, (wanted.frequencies + outer - 1) // outer

    # Each step takes the other factor as a batch, so no index has to be divided by `columns`.
    def swapped(tensors: Iterable[Tensor]) -> list[Tensor]:
        return [views.transpose(x, -3, -2) for x in tensors]

    rows = swapped(views.reshape(p, (*batch, outer, inner, columns)) for p in parts)
    halfway = _of_columns(rows, _Wanted(wanted.sign, outer))
    if at_most(length * count, _LARGEST_TURNED):
        shape = outer, count, inner
        roots = _roots(like, shape, length, wanted.sign, lambda i, k, j: (i + outer * k) * j)
        results = _by_product(roots, swapped(halfway), wanted.parts)
    else:
        roots = _roots(like, (inner, outer, 1), length, wanted.sign, lambda j, i, _: i * j)
        turned = Complex(*halfway) * roots
        results = _of_columns(
            swapped([turned.real, turned.imag]), replace(wanted, frequencies=count)
        )
    whole = (views.reshape(p, (*batch, count * outer, columns)) for p in swapped(results))
    return [views.narrow(p, -2, 0, wanted.frequencies) for p in whole]


def _middle_factor(length: int) -> int:
    return max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)


def _by_product(roots: Complex, parts: list[Tensor], count: int) -> list[Tensor]:
    """The first `count` parts of `roots @ parts`."""
    blocks = [[roots.real, -roots.imag], [roots.imag, roots.real]]
    table = cat([cat(row[: len(parts)], -1) for row in blocks[:count]], -2)
    # On the left, the table is not taken for a layer's weights, which may be quantised.
    return views.split(table @ cat(parts, -2), [roots.shape[-2]] * count, -2)


def _roots(
    like: Tensor, shape: Shape, length: Size, sign: int, power: Callable[..., Size]
) -> Complex:
    """`exp(sign * 2 * pi * i * power(*at) / length)` at each place."""

    def table(name: str, zero_at: Size) -> Tensor:
        def element(*at: Size) -> Expr:
            steps = power(*at) % length
            turns = scalar(steps, float64) / scalar(length, float64)
            value = op(name, turns * (sign * 2 * math.pi))
            return select(equal(steps * 4 % (2 * length), zero_at), 0, value)

        return like.map(shape, element)

    return Complex(table("cos", length), table("sin", 0))
