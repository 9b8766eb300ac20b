"""3 x 3 convolution by Winograd's minimal filtering, F(2 x 2) and F(4 x 4).

A patch of (m + 2)^2 pixels and the weights are each transformed to as many points. At each point
the convolution is a matrix product over the channels, and a last transform gives m^2 pixels. That
takes 2.25 or 4 times fewer multiplications, and 1.8 or 4 times larger weights.

    for each strip of patches that this thread has:
      transform the patches, unless the previous strip had them too
      for each point, for each tile of patches: multiply
      transform each patch's products to pixels, and apply the epilogue
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from docc.codegen.body import Body
from docc.codegen.loops import Function, Pointer, address_of
from docc.sdfg.dtypes import float32, int64
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.scalar import (
    Expr,
    Memlet,
    all_of,
    const,
    equal,
    fresh_axes,
    guarded,
    index,
    op,
    reduce,
    select,
    within,
)
from docc.sdfg.symbolic import Size, ceil_div, hint, smaller, symbol, volume
from docc_target_openmp.gemm import store_line
from docc_target_openmp.microkernel import Product, Rows, Tile, multiply
from docc_target_openmp.partition import Strip, balanced_block, strips
from docc_target_openmp.writer import CpuOperation, Store, Writer

Transform = Callable[..., list[Expr]]


def _plus(x: Expr, factor: float, y: Expr) -> Expr:
    return op("fma", y, factor, x)


def _input_2(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a - c, b + c, c - b, b - d]


def _output_2(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a + b + c, b - c - d]


# These points give half the rounding error of the usual 1 and 2, and their powers are exact.
_P, _Q = 0.75, 1.5


def _input_4(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    def at_both_signs(point: float, other: float) -> list[Expr]:
        even, odd = _plus(e, -(other**2), c), _plus(d, -(other**2), b)
        return [_plus(even, point, odd), _plus(even, -point, odd)]

    def at_an_end(low: Expr, middle: Expr, high: Expr) -> Expr:
        return _plus(_plus(high, -(_P**2 + _Q**2), middle), (_P * _Q) ** 2, low)

    return [at_an_end(a, c, e), *at_both_signs(_P, _Q), *at_both_signs(_Q, _P), at_an_end(b, d, f)]


def _output_4(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    even_p, odd_p, even_q, odd_q = b + c, b - c, d + e, d - e
    return [
        a + even_p + even_q,
        _plus(odd_p * _P, _Q, odd_q),
        _plus(even_p * _P**2, _Q**2, even_q),
        _plus(_plus(f, _P**3, odd_p), _Q**3, odd_q),
    ]


def _weight_4() -> tuple[tuple[float, ...], ...]:
    points = (0, _P, -_P, _Q, -_Q)
    scales = {p: math.prod(p - other for other in points if other != p) for p in points}
    return *((1 / scale, p / scale, p * p / scale) for p, scale in scales.items()), (0, 0, 1)


@dataclass(frozen=True)
class _Form:
    """The transforms in one dimension, at 0, ±1 and infinity, or at 0, ±P, ±Q and infinity."""

    input: Transform
    weight: tuple[tuple[float, ...], ...]
    output: Transform


_FORMS = {
    2: _Form(_input_2, ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)), _output_2),
    4: _Form(_input_4, _weight_4(), _output_4),
}
SIZES = tuple(_FORMS)


def transformed_weights(weights: Field, m: int) -> Field:
    """[panel, 3, 3, c, lane] at the points: [panel, m + 2, m + 2, c, lane]."""

    def element(panel: Size, y: Size, x: Size, c: Size, lane: Size) -> Expr:
        def factor(point: Size, tap: int) -> Expr:
            return _pick([const(row[tap], float32) for row in _FORMS[m].weight], point)

        total: Expr = const(0, float32)
        for i, j in itertools.product(range(3), repeat=2):
            total = op("fma", factor(y, i) * factor(x, j), weights.at(panel, i, j, c, lane), total)
        return total

    return Field.of((weights.shape[0], m + 2, m + 2, *weights.shape[3:]), element)


@dataclass(frozen=True)
class Winograd(CpuOperation):
    """An image [n, h, w, c] and `transformed_weights` give [n, h', w', columns].

    The image is plain float32 memory, with a whole number of vectors of contiguous channels.
    """

    m: int
    padding: tuple[int, ...]
    columns: Size
    tile: Tile

    @property
    def points(self) -> int:
        return (self.m + 2) ** 2

    def pixels(self, image: Field) -> list[Size]:
        return [
            size + 2 * pad - 2 for size, pad in zip(image.shape[1:3], self.padding, strict=True)
        ]

    def patches(self, image: Field) -> list[Size]:
        return [image.shape[0], *(ceil_div(size, self.m) for size in self.pixels(image))]

    def expand(self, graph: Graph, *operands: Field) -> Field:
        (image, weights), m, width = operands, self.m, self.tile.width
        span, form = range(m + 2), _FORMS[m]

        def pixel(n: Size, y: Size, x: Size, c: Size) -> Expr:
            y, x = y - self.padding[0], x - self.padding[1]
            return guarded(image.at(n, y, x, c), all_of(map(within, (y, x), image.shape[1:3])))

        def element(n: Size, y: Size, x: Size, o: Size) -> Expr:
            (c,) = fresh_axes(image.shape[-1:])
            patch = [[pixel(n, y // m * m + i, x // m * m + j, c) for j in span] for i in span]
            products = [
                [v * weights.at(o // width, i, j, c, o % width) for j, v in enumerate(row)]
                for i, row in enumerate(_in_both_directions(form.input, patch))
            ]
            pixels = _in_both_directions(form.output, products)
            return reduce("add", [c], _pick([_pick(row, x % m) for row in pixels], y % m))

        return Field.of((image.shape[0], *self.pixels(image), self.columns), element)

    def write(self, writer: Writer, operands: Sequence[Field], store: Store) -> None:
        (image, weights), body, tile = operands, writer.body, self.tile
        channels, panels = hint(image.shape[-1]), weights.shape[0]
        rows = Rows(volume(self.patches(image)), tile.rows)
        block = balanced_block(rows.tiles, self._block_tiles(writer, channels))
        # One vector of padding keeps the points of a patch out of one another's cache sets.
        plane, line = channels + tile.lanes, tile.width
        in_stride, out_stride = self.points * plane, self.points * line + tile.lanes
        inputs = writer.scratch(float32, block * tile.rows * in_stride, "inputs")
        products = writer.scratch(float32, block * tile.rows * out_stride, "products")
        zeros = writer.zeros(float32, channels)
        held_from, held_to = (body.variable(index(0), name) for name in ("held_from", "held_to"))
        cycles = rows.total * self.points * channels * panels * tile.vectors

        with strips(writer, 1, rows.tiles, block, panels, cycles) as strip:
            base, first, last = (rows.start(body, t) for t in (strip.base, strip.first, strip.last))
            with body.when((index(first) < held_from) | (index(last) > held_to)):
                with body.loop(rows.total, "rolled", "patch", start=first, stop=last) as patch:
                    target = inputs.moved((patch - base) * in_stride)
                    self._transform_patch(writer, image, patch, zeros, target, plane)
                body.assign(held_from, index(first))
                body.assign(held_to, index(last))

            count = body.size(strip.last - strip.first - 1, block, "extra") + 1
            pace = body.size(smaller(ceil_div(line * 4, count), 64), 65, "pace")
            panel = address_of(weights.at(strip.panel, 0, 0, 0, 0))
            with (
                body.loop(self.points, "rolled", "point") as point,
                body.loop(rows.tiles, "rolled", "tile", start=strip.first, stop=strip.last) as t,
            ):
                start, height = rows.bounds(body, t)
                fetched = (t - strip.first) * channels * pace // 4
                product = Product(
                    a=inputs.moved((start - base) * in_stride + point * plane),
                    offset=lambda row: row * in_stride,
                    b=panel.moved(point * channels * line),
                    c=products.moved((start - base) * out_stride + point * line),
                    c_stride=out_stride,
                    depth=channels,
                    ahead=panel.moved((point + 1) * channels * line + fetched),
                    pace=pace,
                )
                multiply(body, tile, rows, height, product)

            with body.loop(rows.total, "rolled", "patch", start=first, stop=last) as patch:
                source = products.moved((patch - base) * out_stride)
                self._finish_patch(writer, image, patch, source, strip, store)

    def _block_tiles(self, writer: Writer, channels: int) -> int:
        patch_bytes = self.points * (channels + self.tile.width) * 4
        return max(writer.cpu.cache_bytes // 3 // (patch_bytes * self.tile.rows), 4)

    def _transform_patch(
        self, writer: Writer, image: Field, patch: Size, zeros: Pointer, target: Pointer, plane: int
    ) -> None:
        body, side = writer.body, self.m + 2
        n, top, left = writer.indices(patch, self.patches(image))
        addresses = body.array(int64, self.points, "addresses")
        with body.loop(side, "rolled") as i, body.loop(side, "unrolled") as j:
            y, x = top * self.m + i - self.padding[0], left * self.m + j - self.padding[1]
            writer.list_address(addresses.at(i * side + j), image, (n, y, x, 0), zeros)
        body.call(
            _input_routine(self.m, self.tile.lanes), addresses, image.shape[-1], target, plane
        )

    def _finish_patch(
        self, writer: Writer, image: Field, patch: Size, source: Pointer, strip: Strip, store: Store
    ) -> None:
        body, m, width = writer.body, self.m, self.tile.width
        n, top, left = writer.indices(patch, self.patches(image))
        pixels = body.array(float32, m * m * width, "pixels")
        body.call(_output_routine(m, self.tile.lanes, width), source, pixels)
        tall, wide = (
            m if size % m == 0 else smaller(m, size - at * m)
            for size, at in zip(self.pixels(image), (top, left), strict=True)
        )
        with body.loop(m, "rolled", stop=tall) as i, body.loop(m, "rolled", stop=wide) as j:
            at, line = (n, top * m + i, left * m + j), pixels.moved((i * m + j) * width)
            store_line(writer, store, at, self.columns, strip.panel, width, line)


@cache
def _input_routine(m: int, lanes: int) -> Function:
    addresses, target = Pointer("addresses", 0, int64), Pointer("points", 0, float32)
    channels, plane, side = symbol("channels"), symbol("plane"), m + 2
    body = Body()
    with body.loop(channels, "rolled", "c", step=lanes) as c:

        def load(i: int, j: int) -> Expr:
            return body.pointer(addresses.at(i * side + j), float32, "pixel").at(c, lanes)

        _write_transform(
            body, _FORMS[m].input, side, load, lambda at: target.at(at * plane + c, lanes)
        )
    return body.function(f"winograd_{m}_input", [addresses, channels, target, plane], "routine")


@cache
def _output_routine(m: int, lanes: int, width: int) -> Function:
    source, target = Pointer("points", 0, float32), Pointer("pixels", 0, float32)
    body = Body()
    with body.loop(width, "rolled", "c", step=lanes) as c:

        def load(i: int, j: int) -> Expr:
            return source.at((i * (m + 2) + j) * width + c, lanes)

        _write_transform(
            body, _FORMS[m].output, m + 2, load, lambda at: target.at(at * width + c, lanes)
        )
    return body.function(f"winograd_{m}_output_{width}", [source, target], "routine")


def _write_transform(
    body: Body,
    transform: Transform,
    side: int,
    load: Callable[[int, int], Expr],
    place: Callable[[int], Memlet],
) -> None:
    def applied(values: Sequence[Expr]) -> list[Expr]:
        return [*map(body.let, transform(*values))]

    columns = [applied([body.let(load(i, j)) for i in range(side)]) for j in range(side)]
    for i, row in enumerate(zip(*columns, strict=True)):
        for j, value in enumerate(results := applied(row)):
            body.store(place(i * len(results) + j), value)


def _in_both_directions(transform: Transform, square: list[list[Expr]]) -> list[list[Expr]]:
    columns = [transform(*column) for column in zip(*square, strict=True)]
    return [transform(*row) for row in zip(*columns, strict=True)]


def _pick(values: Sequence[Expr], position: Size) -> Expr:
    result = values[-1]
    for n, value in enumerate(values[:-1]):
        result = select(equal(position, n), value, result)
    return result
