"""The operations that library nodes perform, each with its reference expansion into maps.

Operands are fields, so broadcasts, transposes and padding are already in their indices. Half
precision operands are widened, and the result has the type of `result_of`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from docc.sdfg.dtypes import float32, float64, int32, int64
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Map, Operation, Shape, positions
from docc.sdfg.scalar import (
    Expr,
    all_of,
    cast,
    equal,
    fresh_axes,
    guarded,
    identity,
    index,
    lookup,
    op,
    reduce,
    select,
    widen,
    within,
)
from docc.sdfg.symbolic import Size, smaller, volume


@dataclass(frozen=True)
class Matmul(Operation):
    """[*batch, m, k] times [*batch, k, n]."""

    def expand(self, graph: Graph, *operands: Field) -> Field:
        a, b = operands

        def element(*at: Size) -> Expr:
            *batch, m, n = at
            (k,) = fresh_axes(a.shape[-1:])
            return reduce("add", [k], widen(a.at(*batch, m, k)) * widen(b.at(*batch, k, n)))

        return Field.of((*a.shape[:-1], b.shape[-1]), element)

    def scalable(self, rank: int) -> tuple[int, int, int]:
        return rank - 1, 1, rank - 1

    def products(self, shape: Shape, *operands: Field) -> Size:
        return volume(shape) * operands[0].shape[-1]


@dataclass(frozen=True)
class Conv(Operation):
    """Cross-correlate [n, c, *image] with [o, c / groups, *window]. Both sides get zero padding."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def shape(self, image: Shape, weight: Shape) -> Shape:
        steps = zip(image[2:], weight[2:], self.stride, self.padding, self.dilation, strict=True)
        extents = ((size + 2 * pad - d * (k - 1) - 1) // s + 1 for size, k, s, pad, d in steps)
        return image[0], weight[0], *extents

    def pixel(self, place: Sequence[Size], tap: Sequence[Size]) -> list[Size]:
        """Where in the image one tap of one window lies."""
        steps = zip(place, tap, self.stride, self.padding, self.dilation, strict=True)
        return [i * stride + k * dilation - pad for i, k, stride, pad, dilation in steps]

    def expand(self, graph: Graph, *operands: Field) -> Field:
        image, weight = operands

        def element(n: Size, o: Size, *place: Size) -> Expr:
            *tap, c = axes = fresh_axes((*weight.shape[2:], weight.shape[1]))
            pixel = self.pixel(place, tap)
            channel = o // (weight.shape[0] // self.groups) * weight.shape[1] + c
            inside = all_of(map(within, pixel, image.shape[2:]))
            sample = guarded(image.at(n, channel, *pixel), inside)
            return reduce("add", axes, widen(sample) * widen(weight.at(o, c, *tap)))

        return Field.of(self.shape(image.shape, weight.shape), element)

    def preferred_order(self, rank: int) -> Sequence[int]:
        return [0, *range(2, rank), 1]

    def scalable(self, rank: int) -> tuple[int, int, int]:
        return 1, 1, 0

    def products(self, shape: Shape, *operands: Field) -> Size:
        return volume(shape) * volume(operands[1].shape[1:])


SHORT_SUMS = ((0, 1, 4, 5), (2, 3, 6, 7))
"""Places in each run of eight channels. A CPU may add the products at each four in 16 bits."""


@dataclass(frozen=True)
class IntegerProduct(Operation):
    """int8 or uint8 times int8, summed in int32. No term or partial sum saturates."""

    product: Matmul | Conv
    has_short_sums: bool = False
    """A promise: at each of `SHORT_SUMS`, the weights of one sign have a sum of at most 128."""

    def expand(self, graph: Graph, *operands: Field) -> Field:
        return self.product.expand(graph, *(Field(x.axes, cast(x.value, int32)) for x in operands))

    def preferred_order(self, rank: int) -> Sequence[int]:
        return self.product.preferred_order(rank)

    def products(self, shape: Shape, *operands: Field) -> Size:
        return self.product.products(shape, *operands)


@dataclass(frozen=True)
class GroupedMatmul(Operation):
    """A product of integers, in which each run of `group` terms has a factor of its own.

    The operands are a [m, k] of int8, b [k, n] of int8 whose values fit in `bits`, and their steps:
    [m, k / group] of float32 and [k / group, n] of bfloat16 or float32. It gives float32.
    """

    group: int
    bits: int = 4

    def expand(self, graph: Graph, *operands: Field) -> Field:
        a, b, a_steps, b_steps = operands

        def element(m: Size, n: Size) -> Expr:
            g, r = fresh_axes((a_steps.shape[1], self.group))
            k = g * self.group + r
            exact = reduce("add", [r], cast(a.at(m, k), int32) * cast(b.at(k, n), int32))
            factor = a_steps.at(m, g) * widen(b_steps.at(g, n))
            return reduce("add", [g], cast(exact, float32) * factor)

        return Field.of((a.shape[0], b.shape[1]), element)

    def products(self, shape: Shape, *operands: Field) -> Size:
        return volume(shape) * operands[0].shape[-1]


@dataclass(frozen=True)
class Attending(Operation):
    """softmax(q @ k' * scale + bias) @ v.

    The operands are q [*batch, l, e], k [*batch, s, e], v [*batch, s, f] and, if there is one, a
    float bias [*batch, l, s]. With `causal`, query i sees the keys up to i. A query whose scores
    are all -inf gives zeros if `safe`, and otherwise NaN, as a plain softmax does.
    """

    scale: float
    causal: bool
    safe: bool = True

    def share(self, peak: Expr, total: Expr) -> Expr:
        """The factor that normalises a query's weights, given their sum and its highest score."""
        return select(equal(peak, -math.inf), 0, 1 / total) if self.safe else 1 / total

    def products(self, shape: Shape, *operands: Field) -> Size:
        *batch, queries, features = operands[0].shape
        keys = operands[1].shape[-2]
        seen = smaller(queries, keys)
        pairs = queries * seen - seen * (seen - 1) // 2 if self.causal else queries * keys
        return volume(batch) * pairs * (features + shape[-1])

    def scaled(self, product: Expr) -> Expr:
        return product * self.scale

    def score(self, product: Expr, bias: Field | None, at: Sequence[Size]) -> Expr:
        value = self.scaled(product)
        if bias is not None:
            value = value + cast(bias.at(*at), value.dtype)
        return select(op("le", at[-1], at[-2]), value, -math.inf) if self.causal else value

    def expand(self, graph: Graph, *operands: Field) -> Field:
        q, k, v, bias = (*operands, None)[:4]
        assert q is not None and k is not None and v is not None
        wide, shape = q.dtype.arithmetic, (*q.shape[:-1], k.shape[-2])
        turned = Field.of(
            (*k.shape[:-2], k.shape[-1], k.shape[-2]), lambda *at: k.at(*at[:-2], at[-1], at[-2])
        )
        products = graph.call(Matmul(), [q, turned], shape, wide)
        scores = graph.store(Field.of(shape, lambda *at: self.score(products.at(*at), bias, at)))

        def weight(*at: Size) -> Expr:
            (key,) = fresh_axes(shape[-1:])
            peak = reduce("max", [key], scores.at(*at[:-1], key))
            total = reduce("add", [key], op("exp", scores.at(*at[:-1], key) - peak))
            share = op("exp", scores.at(*at) - peak) * (1 / total)
            return select(equal(peak, -math.inf), 0, share) if self.safe else share

        weights = graph.store(Field.of(shape, weight)).field
        if self.causal:
            return _causal_product(graph, weights, v)
        return graph.call(Matmul(), [weights, v], (*shape[:-1], v.shape[-1]), wide)


@dataclass(frozen=True)
class Attention(Attending):
    """The usual kind. A plan for it need not know of the other."""


@dataclass(frozen=True)
class CappedAttention(Attending):
    """Before the bias is added, each score is squeezed to between `-cap` and `cap`."""

    cap: float = field(kw_only=True)

    def scaled(self, product: Expr) -> Expr:
        return op("tanh", product * (self.scale / self.cap)) * self.cap


def _causal_product(graph: Graph, weights: Field, v: Field) -> Field:
    """A weight of zero would not hide a later key's NaN or infinity, so a scan adds those."""
    (*batch, keys, features), wide = v.shape, weights.dtype
    shape, is_finite = (*weights.shape[:-1], features), op("abs", widen(v.value)) < math.inf
    finite = Field(v.axes, select(is_finite, v.value, 0))
    sums = graph.call(Matmul(), [weights, finite], shape, wide)
    others = Field(v.axes, select(is_finite, 0, widen(v.value)))
    turned = Field.of((*batch, features, keys), lambda *at: others.at(*at[:-2], at[-1], at[-2]))
    so_far = graph.call(Scan("add"), [turned], turned.shape, wide)

    def element(*at: Size) -> Expr:
        seen = so_far.at(*at[:-2], at[-1], smaller(at[-2], keys - 1))
        return sums.at(*at) + guarded(seen, op("lt", 0, keys))

    return Field.of(shape, element)


@dataclass(frozen=True)
class Scan(Operation):
    """The running "add", "mul", "max" or "min" along the last axis. Floats run in float64."""

    name: str

    def expand(self, graph: Graph, *operands: Field) -> Field:
        (x,) = operands
        exact = float64 if x.dtype.is_float else x.dtype

        def element(*at: Size) -> Expr:
            (j,) = fresh_axes(x.shape[-1:])
            value = cast(x.at(*at[:-1], j), exact)
            term = select(op("le", j, at[-1]), value, identity(self.name, exact))
            return cast(reduce(self.name, [j], term), x.dtype.arithmetic)

        return Field.of(x.shape, element)


@dataclass(frozen=True)
class Argsort(Operation):
    """The int64 positions that sort the last axis. It is stable, and NaN counts as the largest."""

    descending: bool

    def precedes(self, a: Expr, b: Expr) -> Expr:
        """Whether `a` comes strictly before `b`."""
        low, high = (widen(b), widen(a)) if self.descending else (widen(a), widen(b))
        return (low < high) | (op("ne", high, high) & equal(low, low))

    def expand(self, graph: Graph, *operands: Field) -> Field:
        (x,) = operands

        def rank(*at: Size) -> Expr:
            (j,) = fresh_axes(x.shape[-1:])
            own, other = x.at(*at), x.at(*at[:-1], j)
            earlier = op("lt", j, at[-1]) & ~self.precedes(own, other)
            return reduce("add", [j], cast(self.precedes(other, own) | earlier, int64))

        ranks = graph.store(Field.of(x.shape, rank)).field
        order = graph.store(Field.of(x.shape, lambda *at: index(0)))
        *row, i = positions(x.axes)
        place = lookup(ranks.value, x.shape[-1])
        graph.add(Map(x.axes, order.at(*row, place), index(i), "set"))
        return order.field
