"""Orthogonal polynomials, each by its recurrence of three terms, in float64."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from docc.ops.creation import full
from docc.ops.loops import most, repeat
from docc.ops.pointwise import converted, where
from docc.ops.promotion import broadcast_shapes
from docc.ops.tensor import Tensor
from docc.ops.views import expand
from docc.sdfg.dtypes import float64, int64


@dataclass(frozen=True)
class Family:
    """The polynomial of degree 0 is 1."""

    first: Callable[[Tensor], Tensor]
    following: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """That of degree k + 1, from x, k, and those of the degrees k and k - 1."""

    def __call__(self, x: Tensor, degrees: Tensor) -> Tensor:
        """A degree is rounded towards 0, and a negative one gives 0."""
        shape = broadcast_shapes(x.shape, degrees.shape)
        x, degrees = converted(x, float64), converted(degrees, int64)

        def step(count: Tensor, p: Tensor, q: Tensor, x: Tensor, n: Tensor) -> list[Tensor]:
            return [where(count < n, q, p), self.following(x, converted(count + 1, float64), q, p)]

        start = full(x.graph, shape, 1, float64), expand(self.first(x), shape)
        return where(degrees < 0, 0.0, repeat(most(degrees), step, start, [x, degrees])[0])


def _chebyshev(x: Tensor, _: Tensor, q: Tensor, p: Tensor) -> Tensor:
    return 2 * x * q - p


chebyshev_t = Family(lambda x: x, _chebyshev)
chebyshev_u = Family(lambda x: 2 * x, _chebyshev)
chebyshev_v = Family(lambda x: 2 * x - 1, _chebyshev)
chebyshev_w = Family(lambda x: 2 * x + 1, _chebyshev)
hermite_h = Family(lambda x: 2 * x, lambda x, k, q, p: 2 * x * q - 2 * k * p)
hermite_he = Family(lambda x: x, lambda x, k, q, p: x * q - k * p)
laguerre_l = Family(lambda x: 1 - x, lambda x, k, q, p: ((2 * k + 1 - x) * q - k * p) / (k + 1))
legendre_p = Family(lambda x: x, lambda x, k, q, p: ((2 * k + 1) * x * q - k * p) / (k + 1))
