"""The tiled matrix product, which also does direct convolution: a window is a row of `a`.

for each strip of tiles that this thread has:
  for each chunk of the depth:                  its weights stay in cache for the whole strip,
    for each tile:                              while those of the next chunk are prefetched
      multiply
      after the last chunk: the epilogue

A tile takes a band of several panels in turn. Its rows are then found and fetched once for all of
them, and its epilogue runs over longer stretches.

A single row is bound by memory, which is half again as fast when it is read in four places at once.
So its tile is turned: it takes four panels that lie far apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from docc.codegen.loops import Pointer, address_of
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Shape
from docc.sdfg.reindex import recombined
from docc.sdfg.scalar import FALSE, TRUE, Expr, cast, const, equal, fresh_axes, op, reduce, select
from docc.sdfg.strides import unflatten
from docc.sdfg.symbolic import (
    Size,
    ceil_div,
    coefficient,
    hint,
    smaller,
    span,
    volume,
)
from docc_target_openmp.isa.microkernel import Product, Rows, Tile, multiply
from docc_target_openmp.kernels.depth import Depth, deepest_chunk
from docc_target_openmp.threading.partition import balanced_block, strips
from docc_target_openmp.writer import CpuOperation, StoreCallback, Writer

_TALLEST_BLOCK = 256
"""In rows. Weights that come from memory are then used long enough to hide their fetching."""
_BAND_BYTES = 16_384
"""Of weights, at least. So many stay in the first-level cache."""
_CYCLES_PER_BAND_BYTE = 64
"""Nothing prefetches the first band. In a kernel this long, the wait for it costs about 1%."""
_WIDEST_BAND = 384
"""In columns."""
_STREAMS = 4
_FEWEST_STREAMED = 32_768
"""In weights. Fewer are not worth the code of a second kernel."""


@dataclass(frozen=True)
class TiledMatmul(CpuOperation):
    """a [*batch, *rows, *depth] @ b [*batch, panel, *depth, lane] = [*batch, *rows, columns].

    `a` is plain memory, contiguous along its last axis, and `b` is as `packed_panels` lays it out.
    """

    batch_rank: int
    row_rank: int
    columns: Size
    tile: Tile

    _narrowest_band: ClassVar[int] = 1

    def expand(self, graph: Graph, *operands: Field) -> Field:
        a, leading = operands[0], self.batch_rank + self.row_rank

        def element(*at: Size) -> Expr:
            depth = fresh_axes(a.shape[leading:])
            return reduce("add", depth, self._term(operands, at[:-1], depth, at[-1]))

        return Field.of((*a.shape[:leading], self.columns), element)

    def _term(self, operands: Sequence[Field], at: Shape, depth: Shape, column: Size) -> Expr:
        (a, b), width = operands, self.tile.width
        weight = b.at(*at[: self.batch_rank], column // width, *depth, column % width)
        return cast(a.at(*at, *depth), self.tile.sum_type) * cast(weight, self.tile.sum_type)

    def write(self, writer: Writer, operands: Sequence[Field], store: StoreCallback) -> None:
        (a, b, *_), body, leading = operands, writer.body, self.batch_rank + self.row_rank
        offset = address_of(recombined(a.value)).offset
        strides = [coefficient(offset, axis) for axis in a.axes[leading:]]
        depth = Depth.of(a.shape[leading:], strides, deepest_chunk(self.tile))
        panels = b.shape[self.batch_rank]
        cycles = volume(a.shape) * panels * self.tile.vectors
        is_one_row = equal(volume(a.shape[:leading]), 1)
        is_large = span(panels)[0] > 1 and span(depth.total * self.columns)[0] >= _FEWEST_STREAMED
        if is_one_row is FALSE or not is_large or depth.runs != 1:
            self._write_tiles(writer, operands, store, depth, cycles)
            return
        with body.when(is_one_row):
            self._write_one_row(writer, operands, store, depth, cycles)
        if is_one_row is not TRUE:
            with body.otherwise():
                self._write_tiles(writer, operands, store, depth, cycles)

    def _write_one_row(
        self,
        writer: Writer,
        operands: Sequence[Field],
        store: StoreCallback,
        depth: Depth,
        cycles: Size,
    ) -> None:
        (a, b, *_), body = operands, writer.body
        tile, panels = self.tile.turned(_STREAMS), b.shape[self.batch_rank]
        sums = body.array(tile.sum_type, _STREAMS * tile.width, "sums")
        row, weights = (address_of(x.at(*[0] * len(x.shape))) for x in (a, b))
        with writer.shares(panels, cycles, least=8 * _STREAMS) as (first, last):
            count = body.size(last - first, panels + 1, "count")
            streams = Rows(count, _STREAMS)
            with body.loop(panels, "rolled", "turn", stop=streams.tiles) as turn:
                apart = body.size(streams.tiles - 1, panels, "extra") + 1
                height = body.size(ceil_div(count - turn, apart), _STREAMS + 1, "height")
                with body.loop(depth.chunks, "rolled", "chunk") as chunk:
                    start, length = depth.bounds(writer, chunk, tile.step)
                    product = Product(
                        a=row.moved(start),
                        offset=lambda r: (first + turn + r * apart) * depth.total,
                        b=weights.moved(tile.place(start)),
                        c=sums,
                        c_stride=tile.width,
                        depth=length,
                        accumulate=op("lt", 0, chunk),
                        extras=self._extras(operands, 0, 0, start),
                    )
                    multiply(body, tile, streams, height, product)
                with body.loop(_STREAMS, "rolled", "r", stop=height) as r:
                    panel = body.size(first + turn + r * apart, panels, "panel")
                    at, line = [0] * (self.batch_rank + self.row_rank), sums.moved(r * tile.width)
                    store_line(writer, store, at, self.columns, panel, tile.width, line)

    def _write_tiles(
        self,
        writer: Writer,
        operands: Sequence[Field],
        store: StoreCallback,
        depth: Depth,
        cycles: Size,
    ) -> None:
        (a, b, *_), body, tile = operands, writer.body, self.tile
        leading = self.batch_rank + self.row_rank
        batch_shape, row_shape = a.shape[: self.batch_rank], a.shape[self.batch_rank : leading]
        rows, panels = Rows(volume(row_shape), tile.rows), b.shape[self.batch_rank]
        band = self._band(writer, depth, panels, cycles)
        pitch = tile.place(depth.total)
        width = band * tile.width
        block = self._block(writer, a, rows, depth.total)
        is_chunked = depth.chunks != 1
        sums = writer.scratch(
            tile.sum_type, (block if is_chunked else 1) * tile.rows * width, "sums"
        )
        end = address_of(b.at(*(n - 1 for n in b.shape)))
        with strips(writer, volume(batch_shape), rows.tiles, block, panels, band, cycles) as strip:
            panel, beyond = strip.panel, pitch * (strip.panels - 1)
            batch = writer.indices(strip.batch, batch_shape)
            weights = address_of(b.at(*batch, panel, *[0] * (len(a.shape) - leading + 1)))
            # Each tile prefetches its part of the next chunk.
            pace = tile.pace(body, strip.tiles)

            with body.loop(depth.chunks, "rolled", "chunk") as chunk:
                start, length = depth.bounds(writer, chunk, tile.longest_turn)
                taken = length * depth.segments
                corner = unflatten(start, a.shape[leading:])
                with body.loop(
                    rows.tiles, "rolled", "tile", start=strip.first, stop=strip.last
                ) as t:
                    first, height = rows.bounds(body, t)
                    c = sums.moved((t - strip.base) * tile.rows * width if is_chunked else 0)

                    def place(row: Size) -> tuple[Size, ...]:
                        return unflatten(body.size(first + row, rows.total, "row"), row_shape)

                    share = taken * pace // tile.dtype.bytes
                    # After the last chunk comes the next band.
                    skipped = (chunk + 1) // depth.chunks * beyond
                    following = weights.offset + tile.place(start + taken) + skipped
                    last_stream = tile.place(taken) * (tile.streams - 1) // tile.streams
                    # Past the end there may be no page, and each prefetch would search for it.
                    latest = end.offset - share - last_stream - beyond
                    ahead = smaller(following + (t - strip.first) * share, latest)
                    product = Product(
                        a=Pointer(address_of(a.value).buffer, 0, a.dtype),
                        offset=lambda row: (
                            address_of(recombined(a.at(*batch, *place(row), *corner))).offset
                        ),
                        b=weights.moved(tile.place(start)),
                        c=c,
                        c_stride=width,
                        depth=length,
                        segments=depth.segments,
                        gap=depth.gap,
                        accumulate=op("lt", 0, chunk),
                        ahead=Pointer(weights.buffer, ahead, weights.dtype),
                        pace=pace,
                        panels=strip.panels,
                        pitch=pitch,
                        extras=self._extras(operands, first, panel, start),
                    )
                    self._multiply(writer, depth, rows, height, product)
                    with (
                        body.when(equal(chunk, depth.chunks - 1)),
                        body.loop(tile.rows, "rolled", "r", stop=height) as r,
                    ):
                        at, row = (*batch, *place(r)), c.moved(r * width)
                        self._mend(writer, operands, at, row)
                        store_line(
                            writer, store, at, self.columns, panel, tile.width, row, strip.panels
                        )

    def _band(self, writer: Writer, depth: Depth, panels: Size, cycles: Size) -> int:
        """How many panels a tile takes at once."""
        if not isinstance(panels, int):
            return 1
        most = min(hint(cycles) // _CYCLES_PER_BAND_BYTE, writer.cpu.cache_bytes // 6)
        chunk = hint(depth.total // depth.chunks) * self.tile.line_bytes
        fitting = max(most, _BAND_BYTES) // max(chunk, 1)
        widest = min(fitting, _WIDEST_BAND // self.tile.width)
        return balanced_block(panels, max(widest, self._narrowest_band))

    def _multiply(
        self, writer: Writer, depth: Depth, rows: Rows, height: Size, product: Product
    ) -> None:
        multiply(writer.body, self.tile, rows, height, product)

    def _extras(
        self, operands: Sequence[Field], row: Size, panel: Size, start: Size
    ) -> tuple[Pointer | Size, ...]:
        """A subclass finds what else its tile needs, from `start` in the depth on."""
        return ()

    def _mend(self, writer: Writer, operands: Sequence[Field], at: Shape, row: Pointer) -> None:
        """A subclass may correct a finished row of sums here, before the epilogue."""

    def _block(self, writer: Writer, a: Field, rows: Rows, depth: Size) -> int:
        """In tiles. With small weights, it is a block of `a` that stays in cache across bands."""
        budget, row = writer.cpu.cache_bytes // 4, hint(depth) * a.dtype.bytes
        tallest = _TALLEST_BLOCK
        if row * hint(self.columns) <= 2 * budget:
            tallest = max(min(budget // row, tallest), 4 * rows.tallest)
        block = balanced_block(rows.tiles, tallest // rows.tallest)
        # Threads that split the columns must fetch activations from one another's caches. Where
        # those outweigh the weights, two blocks let them split the rows, as the next layer does.
        weights, activations = depth * self.columns, rows.total * (depth + self.columns)
        return (
            -(-block // 2) if block == rows.tiles and hint(weights) < hint(activations) else block
        )


@dataclass(frozen=True)
class JoinedGroups(TiledMatmul):
    """Several groups of a convolution in one panel. The last axis of the depth is their channels.

    `b` is zero where a channel meets a column of another group. That hides every value but a NaN
    or an infinity, so a row which has met one is summed again without those terms.
    """

    groups: int

    def _term(self, operands: Sequence[Field], at: Shape, depth: Shape, column: Size) -> Expr:
        product = super()._term(operands, at, depth, column)
        channels, columns = operands[0].shape[-1] // self.groups, self.columns // self.groups
        return select(equal(depth[-1] // channels, column // columns), product, 0)

    def _mend(self, writer: Writer, operands: Sequence[Field], at: Shape, row: Pointer) -> None:
        # Whichever group has such a value, the first or the last column belongs to another.
        body, ends = writer.body, row.at(0) + row.at(self.columns - 1)
        with body.when(op("ne", ends, ends)), body.loop(self.columns, "rolled", "column") as column:
            *window, channels = operands[0].shape[len(at) :]
            own, total = channels // self.groups, body.variable(const(0, row.dtype), "total")
            first = column // (self.columns // self.groups) * own
            with body.loops(window) as tap, body.loop(own, "rolled", "c") as c:
                body.assign(total, total + self._term(operands, at, (*tap, first + c), column))
            body.store(row.at(column), total)


def store_line(
    writer: Writer,
    store: StoreCallback,
    at: Sequence[Size],
    columns: Size,
    panel: Size,
    width: int,
    line: Pointer,
    panels: Size = 1,
) -> None:
    """Hand on one row of some panels, up to the last of the result's columns.

    Each panel has a loop of its own, within which a split into heads needs no division.
    """
    body, left = writer.body, columns % width

    def hand_on(n: Size, count: Size) -> None:
        number = body.size(panel + n, ceil_div(columns, width), "panel")
        with writer.lanes(width, count) as lane:
            store((*at, number * width + lane), line.at(n * width + lane))

    whole = panels if left == 0 else smaller(panels, columns // width - panel)
    if whole != 0:
        with body.loop(int(span(panels)[1]), "rolled", "n", stop=whole) as n:
            hand_on(n, width)
    if left != 0:
        with body.when(op("lt", whole, panels)):
            hand_on(whole, left)
