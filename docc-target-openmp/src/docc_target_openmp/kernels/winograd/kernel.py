"""3 x 3 convolution by Winograd's minimal filtering, F(2 x 2) and F(4 x 4).

A patch of (m + 2)^2 pixels and the weights are each transformed to as many points. At each point
the convolution is a matrix product over the channels, and a last transform gives m^2 pixels. That
takes 2.25 or 4 times fewer multiplications, and 1.8 or 4 times larger weights.

    for each strip of one group's patches that this thread has:
      transform the patches, unless the previous strip had them too
      for each point, for each tile of patches: multiply
      transform each patch's products to pixels, and apply the epilogue

A patch that holds an outlier, such as a NaN, gets its pixels from a direct convolution instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from docc.codegen.body import Body
from docc.codegen.loops import Function, Pointer, address_of
from docc.sdfg.dtypes import boolean, float32, int64
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.scalar import FALSE, Expr, all_of, fresh_axes, guarded, index, op, reduce, within
from docc.sdfg.symbolic import Size, ceil_div, hint, smaller, symbol, volume
from docc_target_openmp.isa.microkernel import Product, Rows, Tile, multiply
from docc_target_openmp.kernels.gemm import store_line
from docc_target_openmp.kernels.winograd import outliers
from docc_target_openmp.kernels.winograd.transforms import input_routine, output_routine
from docc_target_openmp.threading.partition import Strip, balanced_block, strips
from docc_target_openmp.writer import CpuOperation, StoreCallback, Writer

_BLOCK_TILES = 4
"""Fewer would read the weights too often. More push them out of the cache, even one of 2 MiB."""


@dataclass(frozen=True)
class Winograd(CpuOperation):
    """Gives [group, n, h', w', columns], from these operands:

    - the image [group, n, h, w, c]: plain float32 memory, in whole vectors of contiguous channels;
    - the `transformed_weights` and the `channel_gains`, both dense;
    - the taps [group, panel, 3, 3, c, lane]. Only outliers need them, so they may be any formula.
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
            size + 2 * pad - 2 for size, pad in zip(image.shape[2:4], self.padding, strict=True)
        ]

    def patches(self, image: Field) -> list[Size]:
        """Of one group."""
        return [image.shape[1], *(ceil_div(size, self.m) for size in self.pixels(image))]

    def expand(self, graph: Graph, *operands: Field) -> Field:
        (image, *_, taps), width = operands, self.tile.width

        def element(g: Size, n: Size, y: Size, x: Size, o: Size) -> Expr:
            i, j, c = axes = fresh_axes(taps.shape[2:-1])
            pixel = y + i - self.padding[0], x + j - self.padding[1]
            value = guarded(image.at(g, n, *pixel, c), all_of(map(within, pixel, image.shape[2:4])))
            return reduce("add", axes, value * taps.at(g, o // width, i, j, c, o % width))

        return Field.of((*image.shape[:2], *self.pixels(image), self.columns), element)

    def write(self, writer: Writer, operands: Sequence[Field], store: StoreCallback) -> None:
        (image, weights, gains, taps), body, tile = operands, writer.body, self.tile
        channels, (groups, panels) = hint(image.shape[-1]), weights.shape[:2]
        rows = Rows(volume(self.patches(image)), tile.rows)
        block = balanced_block(rows.tiles, _BLOCK_TILES)
        # One vector of padding keeps the points of a patch out of one another's cache sets.
        plane, line = channels + tile.lanes, tile.width
        in_stride, out_stride = self.points * plane, self.points * line + tile.lanes
        # Where all threads need all patches, each transforms some for the others too. In a team
        # of two, fetching those from the other's cache can take longer than transforming them.
        is_one_block = groups == 1 and rows.tiles == block and hint(rows.total) > 1
        is_common = op("lt", 2, writer.threads) if is_one_block else FALSE
        reserve, held = partial(writer.scratch, is_common=is_common), block * tile.rows
        inputs = reserve(float32, held * in_stride, "inputs")
        addresses = reserve(int64, held * self.points, "addresses")
        has_outlier = reserve(boolean, held, "has_outlier")
        products = writer.scratch(float32, held * out_stride, "products")
        zeros, direct = writer.zeros(float32, channels), _Direct(writer, self.m, tile, taps)
        held_from, held_to = (body.variable(index(0), name) for name in ("held_from", "held_to"))
        cycles = groups * rows.total * self.points * channels * panels * tile.vectors

        def transform(group: Size, base: Size, first: Size, last: Size) -> None:
            with (
                body.apart("winograd_transform"),
                body.loop(rows.total, "rolled", "patch", start=first, stop=last) as patch,
            ):
                (n, *corner), extents = self._outputs(writer, image, patch)
                listed = addresses.moved((patch - base) * self.points)
                self._list_pixels(writer, image, group, n, corner, zeros, listed)
                target = inputs.moved((patch - base) * in_stride)
                energies = body.array(float32, outliers.parts(self.m), "energies")
                measuring = address_of(gains.at(group, 0))
                body.call(
                    input_routine(self.m, tile.lanes),
                    listed,
                    channels,
                    target,
                    plane,
                    measuring,
                    energies,
                )
                found = outliers.has_outlier(self.m, energies, *extents)
                body.store(has_outlier.at(patch - base), found)

        if is_one_block:
            with body.when(is_common):
                with writer.shares(rows.total, cycles) as (first, last):
                    transform(0, 0, first, last)
                writer.wait()
                body.assign(held_to, index(rows.total))
        with strips(writer, groups, rows.tiles, block, panels, 1, cycles) as strip:
            base, first, last = (rows.start(body, t) for t in (strip.base, strip.first, strip.last))
            low, high = (index(strip.batch * rows.total + end) for end in (first, last))
            with body.when((low < held_from) | (high > held_to)):
                transform(strip.batch, base, first, last)
                body.assign(held_from, low)
                body.assign(held_to, high)

            pace = tile.pace(body, strip.tiles)
            panel = address_of(weights.at(strip.batch, strip.panel, 0, 0, 0, 0))
            with (
                body.apart("winograd_multiply"),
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
                pixels = body.array(float32, self.m**2 * line, "pixels")
                with body.when(has_outlier.at(patch - base)):
                    listed = addresses.moved((patch - base) * self.points)
                    direct.convolve(listed, strip, pixels)
                with body.otherwise():
                    source = products.moved((patch - base) * out_stride)
                    body.call(output_routine(self.m, tile.lanes, line), source, pixels)
                self._store_patch(writer, image, patch, pixels, strip, store)

    def _outputs(self, writer: Writer, image: Field, patch: Size) -> tuple[list[Size], list[Size]]:
        """Where a patch's outputs start, and how many rows and columns of them the result has."""
        m, (n, *place) = self.m, writer.indices(patch, self.patches(image))
        sides = zip(self.pixels(image), place, strict=True)
        extents = [m if size % m == 0 else smaller(m, size - at * m) for size, at in sides]
        return [n, *(at * m for at in place)], extents

    def _list_pixels(
        self,
        writer: Writer,
        image: Field,
        group: Size,
        n: Size,
        corner: Sequence[Size],
        zeros: Pointer,
        addresses: Pointer,
    ) -> None:
        body, side = writer.body, self.m + 2
        own = Field.of(image.shape[1:], partial(image.at, group))
        with body.loop(side, "rolled") as i, body.loop(side, "unrolled") as j:
            y, x = corner[0] + i - self.padding[0], corner[1] + j - self.padding[1]
            writer.list_address(addresses.at(i * side + j), own, (n, y, x, 0), zeros)

    def _store_patch(
        self,
        writer: Writer,
        image: Field,
        patch: Size,
        pixels: Pointer,
        strip: Strip,
        store: StoreCallback,
    ) -> None:
        body, m, width = writer.body, self.m, self.tile.width
        (n, top, left), (tall, wide) = self._outputs(writer, image, patch)
        with body.loop(m, "rolled", stop=tall) as i, body.loop(m, "rolled", stop=wide) as j:
            at, line = (strip.batch, n, top + i, left + j), pixels.moved((i * m + j) * width)
            store_line(writer, store, at, self.columns, strip.panel, width, line)


class _Direct:
    """Convolves single patches. It packs a panel's taps on demand, so no model holds them twice."""

    def __init__(self, writer: Writer, m: int, tile: Tile, taps: Field) -> None:
        self._body, self._routine, self._taps = writer.body, _direct_routine(m, tile), taps
        self._packed = writer.scratch(float32, volume(taps.shape[2:]), "taps")
        self._patch = writer.scratch(float32, (m + 2) ** 2 * taps.shape[4], "patch")
        self._panel = writer.body.variable(index(-1), "packed_panel")

    def convolve(self, addresses: Pointer, strip: Strip, pixels: Pointer) -> None:
        body, (_, panels, _, _, channels, width) = self._body, self._taps.shape
        number = index(strip.batch * panels + strip.panel)
        with body.when(op("ne", self._panel, number)):
            with (
                body.loop(width, "rolled", "lane") as lane,
                body.loop(channels, "rolled", "c") as c,
                body.loop(9, "rolled", "tap") as tap,
            ):
                place = self._packed.at((tap * channels + c) * width + lane)
                body.store(
                    place, self._taps.at(strip.batch, strip.panel, tap // 3, tap % 3, c, lane)
                )
            body.assign(self._panel, number)
        body.call(self._routine, addresses, channels, self._packed, self._patch, pixels)


@cache
def _direct_routine(m: int, tile: Tile) -> Function:
    addresses, channels, side = Pointer("addresses", 0, int64), symbol("channels"), m + 2
    taps, patch, pixels = (Pointer(name, 0, float32) for name in ("taps", "patch", "pixels"))
    body, rows = Body(), Rows(m * m, 4)
    with body.loop(side * side, "rolled", "pixel") as pixel:
        source = body.pointer(addresses.at(pixel), float32, "source")
        with body.loop(channels, "rolled", "c", step=tile.lanes) as c:
            body.store(patch.at(pixel * channels + c, tile.lanes), source.at(c, tile.lanes))
    with body.loop(rows.tiles, "rolled", "tile") as t:
        first, height = rows.bounds(body, t)
        product = Product(
            a=patch,
            offset=lambda row: ((first + row) // m * side + row % m) * channels,
            b=taps,
            c=pixels.moved(first * tile.width),
            c_stride=tile.width,
            depth=3 * channels,
            segments=3,
            gap=side * channels,
        )
        multiply(body, tile, rows, height, product)
    parameters = addresses, channels, taps, patch, pixels
    return body.function(f"winograd_{m}_direct_{tile.width}", parameters, "routine")
