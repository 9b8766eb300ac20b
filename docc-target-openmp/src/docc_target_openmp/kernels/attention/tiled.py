"""Attention for many queries, whose two products run on the register tile."""

from __future__ import annotations

from dataclasses import dataclass

from docc.codegen.loops import Pointer, address_of
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.scalar import TRUE, guarded, op, widen
from docc.sdfg.symbolic import Size, ceil_div, larger, round_up, smaller
from docc_target_openmp.isa.microkernel import Product, Rows, Tile, multiply
from docc_target_openmp.kernels.attention.softmax import (
    KEY_BLOCK,
    Block,
    OnlineSoftmax,
    prefetch_row,
)
from docc_target_openmp.writer import Writer


@dataclass(frozen=True)
class TiledAttention(OnlineSoftmax):
    """Queries are plain rows. Keys are `panels` of their transpose, and values `panels` too."""

    key_tile: Tile
    value_tile: Tile
    has_packed_keys = True

    @property
    def tallest(self) -> int:
        return 36

    @property
    def sums_stride(self) -> Size:
        return round_up(self.features, self.value_tile.width)

    def expand(self, graph: Graph, *operands: Field) -> Field:
        q, k, v, *biases = operands
        batch, wide, long = q.shape[:-2], self.key_tile.width, self.value_tile.width
        keys = Field.of(
            (*batch, self.keys, q.shape[-1]),
            lambda *at: k.at(*at[:-2], at[-2] // wide, at[-1], at[-2] % wide),
        )
        values = Field.of(
            (*batch, self.keys, self.features),
            lambda *at: v.at(*at[:-2], at[-1] // long, at[-2], at[-1] % long),
        )
        return self.attention.expand(graph, q, keys, values, *biases)

    def _key_panel(self, writer: Writer, k: Field, v: Field, block: Block, panel: Size) -> Pointer:
        return address_of(k.at(*block.batch, block.key // self.key_tile.width + panel, 0, 0))

    def _value_panel(self, writer: Writer, v: Field, block: Block, panel: Size) -> Pointer:
        return address_of(v.at(*block.batch, panel, block.key, 0))

    def _products(self, writer: Writer, q: Field, k: Field, v: Field, block: Block) -> None:
        body, tile = writer.body, self.key_tile
        rows, panels = Rows(block.queries, tile.rows), ceil_div(block.keys, tile.width)
        at_once = panels if self.has_packed_keys else 1
        turns = 1 if self.has_packed_keys else panels
        with body.loop(KEY_BLOCK // tile.width, "rolled", "panel", stop=turns) as panel:
            keys = self._key_panel(writer, k, v, block, panel)
            with body.loop(rows.tiles, "rolled", "tile") as t:
                first, height = rows.bounds(body, t)
                query = block.query + first
                product = Product(
                    a=Pointer(address_of(q.value).buffer, 0, q.dtype),
                    offset=lambda r: address_of(q.at(*block.batch, query + r, 0)).offset,
                    b=keys,
                    c=block.weights.moved(first * block.weights_stride + panel * tile.width),
                    c_stride=block.weights_stride,
                    depth=q.shape[-1],
                    panels=at_once,
                    pitch=tile.place(q.shape[-1]),
                )
                multiply(body, tile, rows, height, product)

    def _add_values(self, writer: Writer, v: Field, block: Block) -> None:
        body, tile = writer.body, self.value_tile
        rows = Rows(block.queries, tile.rows)
        with body.loop(self.sums_stride // tile.width, "rolled", "panel") as panel:
            values = self._value_panel(writer, v, block, panel)
            with body.loop(rows.tiles, "rolled", "tile") as t:
                first, height = rows.bounds(body, t)
                shared = self._seen(writer, block, first)
                product = Product(
                    a=block.weights.moved(first * block.weights_stride),
                    offset=lambda r: r * block.weights_stride,
                    b=values,
                    c=block.sums.moved(first * block.sums_stride + panel * tile.width),
                    c_stride=block.sums_stride,
                    depth=shared,
                    accumulate=TRUE,
                )
                multiply(body, tile, rows, height, product)
                if not self.attention.causal:
                    return
                # A weight of zero would not hide a NaN, so each row takes its further keys alone.
                with body.loop(tile.rows, "rolled", "r", start=1, stop=height) as r:
                    own = self._seen(writer, block, first + r)
                    with body.loop(KEY_BLOCK, "rolled", "j", start=shared, stop=own) as j:
                        weight = body.let(product.a.at(r * block.weights_stride + j), "weight")
                        with body.loop(tile.width, "simd", "lane") as lane:
                            total = product.c.at(r * block.sums_stride + lane)
                            value = widen(values.at(j * tile.width + lane))
                            body.store(total, op("fma", weight, value, total))

    def _seen(self, writer: Writer, block: Block, row: Size) -> Size:
        """How many of the block's keys one of its queries sees."""
        if not self.attention.causal:
            return block.keys
        seen = smaller(larger(block.query + row + 1 - block.key, 0), block.keys)
        return writer.body.size(seen, KEY_BLOCK + 1, "seen")


@dataclass(frozen=True)
class StagedAttention(TiledAttention):
    """Keys and values stay as they are. Each panel is copied to scratch just before its use."""

    has_packed_keys = False

    @property
    def tallest(self) -> int:
        return 72  # Enough for the copies to cost less than a tenth of the products.

    def expand(self, graph: Graph, *operands: Field) -> Field:
        return self.attention.expand(graph, *operands)

    def _key_panel(self, writer: Writer, k: Field, v: Field, block: Block, panel: Size) -> Pointer:
        body, width, depth = writer.body, self.key_tile.width, k.shape[-1]
        staged = writer.scratch(self.key_tile.dtype, depth * width, "keys")
        with body.loop(width, "rolled", "lane") as lane:
            key = block.key + smaller(panel * width + lane, block.keys - 1)
            prefetch_row(body, k, (*block.batch, key + width))
            prefetch_row(body, v, (*block.batch, key))
            with body.loop(depth, "serial", "e") as e:
                body.store(staged.at(e * width + lane), widen(k.at(*block.batch, key, e)))
        return staged

    def _value_panel(self, writer: Writer, v: Field, block: Block, panel: Size) -> Pointer:
        body, width = writer.body, self.value_tile.width
        staged = writer.scratch(self.value_tile.dtype, KEY_BLOCK * width, "values")
        with (
            body.loop(KEY_BLOCK, "rolled", "j", stop=block.keys) as j,
            body.loop(width, "simd", "lane") as lane,
        ):
            value = widen(v.at(*block.batch, block.key + j, feature := panel * width + lane))
            body.store(
                staged.at(j * width + lane), guarded(value, op("lt", feature, self.features))
            )
        return staged
