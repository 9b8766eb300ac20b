"""Attention as one kernel, whose scores never leave the cache.

    for each block of queries that this thread has:
      for each block of keys that they can see:
        products = queries @ keys
        for each query: weights = exp(scores - peak so far); rescale its sums if the peak rose
        sums += weights @ values
      divide each query's sums by its total weight, and apply the epilogue

The two forms differ only in how they take the two products.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from docc.codegen.loops import Pointer, address_of
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.operations import Attention
from docc.sdfg.scalar import TRUE, Expr, const, equal, fresh_axes, op, reduce, select, widen
from docc.sdfg.symbolic import Size, ceil_div, larger, round_up, smaller, span, volume
from docc_target_openmp.isa.microkernel import Product, Rows, Tile, multiply
from docc_target_openmp.kernels.reductions import fold_lanes, reduce_along
from docc_target_openmp.writer import CpuOperation, StoreCallback, Writer

_KEY_BLOCK = 384
"""A multiple of every tile's width."""
_QUERY_BLOCK = 36


@dataclass(frozen=True)
class _Block:
    """The queries and keys in hand, and a row of `weights` and of `sums` for each query."""

    batch: Sequence[Size]
    query: Size
    queries: Size
    key: Size
    keys: Size
    weights: Pointer
    weights_stride: int
    sums: Pointer
    sums_stride: Size


@dataclass(frozen=True)
class _OnlineSoftmax(CpuOperation):
    attention: Attention
    keys: Size
    features: Size
    """Of each value."""

    @property
    @abstractmethod
    def tallest(self) -> int:
        """The most queries in a block."""

    @property
    @abstractmethod
    def sums_stride(self) -> Size: ...

    @abstractmethod
    def _products(self, writer: Writer, q: Field, k: Field, block: _Block) -> None: ...

    @abstractmethod
    def _add_values(self, writer: Writer, v: Field, block: _Block) -> None: ...

    def write(self, writer: Writer, operands: Sequence[Field], store: StoreCallback) -> None:
        q, k, v, *biases = operands
        body, dtype, tallest = writer.body, q.dtype.arithmetic, self.tallest
        body.reduce = partial(reduce_along, writer.cpu)
        *batch_shape, length, depth = q.shape
        rows, stride = Rows(length, tallest), self.sums_stride
        # A row has room for a last panel of four vectors, and one more to avoid cache conflicts.
        lanes, longest = writer.cpu.lanes(dtype), int(min(span(self.keys)[1], _KEY_BLOCK))
        line = (longest // lanes + 5) * lanes
        weights = writer.scratch(dtype, tallest * line, "weights")
        sums = writer.scratch(dtype, tallest * stride, "sums")
        peaks, totals = (body.array(dtype, tallest, name) for name in ("peaks", "totals"))
        cycles = volume(q.shape[:-1]) * self.keys * (depth + self.features) // 8

        with writer.shared_loops([*batch_shape, rows.tiles], cycles) as (*batch, turn):
            if self.attention.causal:
                # Later blocks see more keys, so they alternate with early ones: 0, 9, 1, 8...
                back = rows.tiles - 1 - turn // 2 * 2
                turn = body.size(turn // 2 + turn % 2 * back, rows.tiles, "turn")
            query, queries = rows.bounds(body, turn)
            with body.loop(tallest, "rolled", "r", stop=queries) as r:
                body.store(peaks.at(r), const(-math.inf, dtype))
                body.store(totals.at(r), const(0, dtype))
                with body.loop(stride, "simd") as f:
                    body.store(sums.at(r * stride + f), const(0, dtype))
            seen = smaller(self.keys, query + queries) if self.attention.causal else self.keys
            blocks = ceil_div(self.keys, _KEY_BLOCK)
            with body.loop(blocks, "rolled", "block", stop=ceil_div(seen, _KEY_BLOCK)) as b:
                key = b * _KEY_BLOCK
                keys = body.size(smaller(_KEY_BLOCK, seen - key), _KEY_BLOCK + 1, "keys")
                block = _Block(batch, query, queries, key, keys, weights, line, sums, stride)
                self._products(writer, q, k, block)
                self._weigh(writer, block, biases[0] if biases else None, peaks, totals)
                self._add_values(writer, v, block)
            with body.loop(tallest, "rolled", "r", stop=queries) as r:
                share = body.let(self.attention.share(peaks.at(r), totals.at(r)), "share")
                with body.loop(self.features, "simd") as f:
                    store((*batch, query + r, f), sums.at(r * stride + f) * share)

    def _weigh(
        self, writer: Writer, block: _Block, bias: Field | None, peaks: Pointer, totals: Pointer
    ) -> None:
        """Turn the products into weights. Each step is a loop of its own, so that rows overlap."""
        body, dtype, lanes = writer.body, peaks.dtype, writer.cpu.lanes(peaks.dtype)
        vectors = body.size(ceil_div(block.keys, lanes), _KEY_BLOCK // lanes + 1, "vectors")
        shifts, decays = (body.array(dtype, self.tallest, name) for name in ("shifts", "decays"))

        def fold(name: str, row: Pointer) -> Expr:
            folded = body.array(dtype, lanes, "partial")
            with body.loop(lanes, "simd", "lane") as lane:
                body.store(folded.at(lane), row.at(lane))
            with body.loop(vectors, "rolled", start=1) as j, body.loop(lanes, "simd") as lane:
                body.store(folded.at(lane), op(name, folded.at(lane), row.at(j * lanes + lane)))
            return fold_lanes(body, name, folded, lanes)

        with body.loop(self.tallest, "rolled", "r", stop=block.queries) as r:
            row, at = block.weights.moved(r * block.weights_stride), (*block.batch, block.query + r)
            with body.loop(_KEY_BLOCK, "simd", "j", stop=block.keys) as j:
                body.store(row.at(j), self.attention.score(row.at(j), bias, (*at, block.key + j)))
            if block.keys % lanes != 0:
                with body.loop(lanes, "simd", "lane") as lane:
                    body.store(row.at(block.keys + lane), const(-math.inf, dtype))
        with body.loop(self.tallest, "rolled", "r", stop=block.queries) as r:
            body.store(shifts.at(r), fold("max", block.weights.moved(r * block.weights_stride)))
        with body.loop(self.tallest, "simd", "r", stop=block.queries) as r:
            peak = body.let(op("max", peaks.at(r), shifts.at(r)), "peak")
            body.store(shifts.at(r), select(equal(peak, -math.inf), 0, peak))
            body.store(decays.at(r), op("exp", peaks.at(r) - shifts.at(r)))
            body.store(peaks.at(r), peak)
        with body.loop(self.tallest, "rolled", "r", stop=block.queries) as r:
            row = block.weights.moved(r * block.weights_stride)
            shift, decay = body.let(shifts.at(r), "shift"), body.let(decays.at(r), "decay")
            with body.loop(_KEY_BLOCK, "simd", "j", stop=vectors * lanes) as j:
                body.store(row.at(j), op("exp", row.at(j) - shift))
            body.store(totals.at(r), op("fma", totals.at(r), decay, fold("add", row)))
            with body.when(op("lt", 0, block.key)), body.loop(block.sums_stride, "simd") as f:
                place = block.sums.at(r * block.sums_stride + f)
                body.store(place, place * decay)


@dataclass(frozen=True)
class TiledAttention(_OnlineSoftmax):
    """Queries are plain rows. Keys are `panels` of their transpose, and values `panels` too."""

    key_tile: Tile
    value_tile: Tile

    @property
    def tallest(self) -> int:
        return _QUERY_BLOCK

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

    def _products(self, writer: Writer, q: Field, k: Field, block: _Block) -> None:
        body, tile = writer.body, self.key_tile
        rows, panels = Rows(block.queries, tile.rows), ceil_div(block.keys, tile.width)
        with (
            body.loop(_KEY_BLOCK // tile.width, "rolled", "panel", stop=panels) as panel,
            body.loop(rows.tiles, "rolled", "tile") as t,
        ):
            first, height = rows.bounds(body, t)
            product = Product(
                a=Pointer(address_of(q.value).buffer, 0, q.dtype),
                offset=lambda r: address_of(q.at(*block.batch, block.query + first + r, 0)).offset,
                b=address_of(k.at(*block.batch, block.key // tile.width + panel, 0, 0)),
                c=block.weights.moved(first * block.weights_stride + panel * tile.width),
                c_stride=block.weights_stride,
                depth=q.shape[-1],
            )
            multiply(body, tile, rows, height, product)

    def _add_values(self, writer: Writer, v: Field, block: _Block) -> None:
        body, tile = writer.body, self.value_tile
        rows = Rows(block.queries, tile.rows)
        with (
            body.loop(v.shape[-3], "rolled", "panel") as panel,
            body.loop(rows.tiles, "rolled", "tile") as t,
        ):
            first, height = rows.bounds(body, t)
            shared = self._seen(writer, block, first)
            product = Product(
                a=block.weights.moved(first * block.weights_stride),
                offset=lambda r: r * block.weights_stride,
                b=address_of(v.at(*block.batch, panel, block.key, 0)),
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
                with body.loop(_KEY_BLOCK, "rolled", "j", start=shared, stop=own) as j:
                    weight = body.let(product.a.at(r * block.weights_stride + j), "weight")
                    with body.loop(tile.width, "simd", "lane") as lane:
                        total = product.c.at(r * block.sums_stride + lane)
                        value = widen(v.at(*block.batch, panel, block.key + j, lane))
                        body.store(total, op("fma", weight, value, total))

    def _seen(self, writer: Writer, block: _Block, row: Size) -> Size:
        """How many of the block's keys one of its queries sees."""
        if not self.attention.causal:
            return block.keys
        seen = smaller(larger(block.query + row + 1 - block.key, 0), block.keys)
        return writer.body.size(seen, _KEY_BLOCK + 1, "seen")


@dataclass(frozen=True)
class DecodeAttention(_OnlineSoftmax):
    """For so few queries that packing would cost more than it gains. Operands stay as they are."""

    @property
    def tallest(self) -> int:
        return 1

    @property
    def sums_stride(self) -> Size:
        return self.features

    def expand(self, graph: Graph, *operands: Field) -> Field:
        return self.attention.expand(graph, *operands)

    def _products(self, writer: Writer, q: Field, k: Field, block: _Block) -> None:
        with writer.body.loop(_KEY_BLOCK, "rolled", "j", stop=block.keys) as j:
            (e,) = fresh_axes(q.shape[-1:])
            a, b = q.at(*block.batch, block.query, e), k.at(*block.batch, block.key + j, e)
            writer.body.store(block.weights.at(j), reduce("add", [e], widen(a) * widen(b)))

    def _add_values(self, writer: Writer, v: Field, block: _Block) -> None:
        body = writer.body
        with body.loop(_KEY_BLOCK, "rolled", "j", stop=block.keys) as j:
            weight = body.let(block.weights.at(j), "weight")
            with body.loop(self.features, "simd") as f:
                value = widen(v.at(*block.batch, block.key + j, f))
                body.store(block.sums.at(f), op("fma", weight, value, block.sums.at(f)))
