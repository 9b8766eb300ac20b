"""Attention for the few queries of a decoding step, which is bound by reading keys and values.

Few heads would leave threads idle, so the keys are cut into parts:

    for each part of the keys, and each head:       shared among the threads
      the sums, peak and total weight of all its queries
    wait for all threads
    for each query: rescale its parts to their common peak, add them, and apply the epilogue
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from docc.codegen.body import Body
from docc.codegen.loops import Pointer
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.scalar import (
    TRUE,
    Expr,
    Memlet,
    const,
    equal,
    op,
    select,
    widen,
)
from docc.sdfg.strides import dense_strides, flatten
from docc.sdfg.symbolic import Size, ceil_div, hint, smaller, span, volume
from docc_target_openmp.kernels.attention.softmax import (
    KEY_BLOCK,
    Block,
    OnlineSoftmax,
    prefetch_row,
)
from docc_target_openmp.kernels.attention.tiled import StagedAttention
from docc_target_openmp.writer import CpuOperation, StoreCallback, Writer

MOST_QUERIES = 16
"""With more, turning the keys for the register tile costs less than it gains."""
_ENOUGH_ITEMS = 24
_SHORTEST_PART = 64
_RUN = 32
_DEEPEST = 256
_VALUES_AT_ONCE = 8
"""The sums lie in memory, and this many values share a load and a store of each."""
_KEYS_AHEAD = 8


@dataclass(frozen=True)
class DecodeAttention(OnlineSoftmax):
    """Operands stay as they are. All the queries of a head are taken at once."""

    @property
    def tallest(self) -> int:
        return MOST_QUERIES

    @property
    def sums_stride(self) -> Size:
        return self.features

    def write(self, writer: Writer, operands: Sequence[Field], store: StoreCallback) -> None:
        body, dtype = writer.body, operands[0].dtype.arithmetic
        *batch_shape, queries, _ = operands[0].shape
        most = ceil_div(_ENOUGH_ITEMS, max(hint(volume(batch_shape)), 1))
        parts = smaller(most, ceil_div(self.keys, _SHORTEST_PART))
        if parts == 1:
            super().write(writer, operands, store)
            return
        shape = *batch_shape, int(min(span(queries)[1], self.tallest)), most, self.features + 2
        common = writer.scratch(dtype, volume(shape), "parts", is_common=TRUE)
        strides = dense_strides(shape)

        def held(*at: Size) -> Memlet:
            """Each part of a query has its sums, and then its peak and its total."""
            return common.at(flatten(at, strides))

        peak_at, total_at = self.features, self.features + 1
        with writer.shared_loops([parts, *batch_shape], self._cycles(operands)) as (part, *batch):
            ends = (
                body.size(n * self.keys // parts, self.keys + 1, "end") for n in (part, part + 1)
            )
            sums, peaks, totals = self._attend(writer, operands, batch, 0, queries, *ends)
            with body.loop(queries, "rolled", "r") as r:
                with body.loop(self.features, "simd") as f:
                    body.store(held(*batch, r, part, f), sums.at(r * self.features + f))
                body.store(held(*batch, r, part, peak_at), peaks.at(r))
                body.store(held(*batch, r, part, total_at), totals.at(r))
        writer.wait()
        cycles = hint(volume(shape[:-2]) * parts * self.features) // 8
        merged = writer.scratch(dtype, self.features, "merged")
        with writer.shared_loops([*batch_shape, queries], cycles) as row:
            peak = body.variable(const(-math.inf, dtype), "peak")
            with body.loop(parts, "rolled", "part") as part:
                body.assign(peak, op("max", peak, held(*row, part, peak_at)))
            shift = body.let(select(equal(peak, -math.inf), 0, peak), "shift")
            total = body.variable(const(0, dtype), "total")
            with body.loop(self.features, "simd") as f:
                body.store(merged.at(f), const(0, dtype))
            with body.loop(parts, "rolled", "part") as part:
                decay = body.let(op("exp", held(*row, part, peak_at) - shift), "decay")
                body.assign(total, op("fma", decay, held(*row, part, total_at), total))
                with body.loop(self.features, "simd") as f:
                    body.store(merged.at(f), op("fma", decay, held(*row, part, f), merged.at(f)))
            share = body.let(self.attention.share(peak, total), "share")
            with body.loop(self.features, "simd") as f:
                store((*row, f), merged.at(f) * share)

    def _products(self, writer: Writer, q: Field, k: Field, v: Field, block: Block) -> None:
        """Each product is first a vector of partial sums. A run of those is then folded at once."""
        body, dtype, depth = writer.body, q.dtype.arithmetic, q.shape[-1]
        lanes = writer.cpu.lanes(dtype)
        rows = writer.scratch(dtype, self.tallest * depth, "queries")
        partial = writer.scratch(dtype, self.tallest * 2 * _RUN * lanes, "partial")
        with body.loop(block.queries, "rolled", "r") as r, body.loop(depth, "simd") as e:
            body.store(rows.at(r * depth + e), widen(q.at(*block.batch, block.query + r, e)))
        with body.loop(KEY_BLOCK, "rolled", "run", stop=block.keys, step=_RUN) as start:
            count = body.size(smaller(_RUN, block.keys - start), _RUN + 1, "count")
            with body.loop(_RUN, "rolled", "j", stop=count) as j:
                at = *block.batch, block.key + start + j
                prefetch_row(body, k, (*at[:-1], at[-1] + _KEYS_AHEAD))
                prefetch_row(body, v, at)
                with body.loop(block.queries, "rolled", "r") as r:
                    key = Field.of([depth], lambda e: widen(k.at(*at, e)))
                    sums = partial.moved((r * 2 * _RUN + j) * lanes)
                    _multiply(body, rows.moved(r * depth), key, sums, lanes)
            with body.loop(block.queries, "rolled", "r") as r:
                products = block.weights.moved(r * block.weights_stride + start)
                _fold(body, partial.moved(r * 2 * _RUN * lanes), products, count, lanes)

    def _add_values(self, writer: Writer, v: Field, block: Block) -> None:
        body = writer.body

        def add(keys: Sequence[Size]) -> None:
            with body.loop(block.queries, "rolled", "r") as r:
                row = block.weights.moved(r * block.weights_stride)
                weights = [body.let(row.at(j), "weight") for j in keys]
                with body.loop(self.features, "simd") as f:
                    total: Expr = (place := block.sums.at(r * self.features + f))
                    for j, weight in zip(keys, weights, strict=True):
                        value = widen(v.at(*block.batch, block.key + j, f))
                        if self.attention.causal:  # A weight of zero would not hide a NaN.
                            value = select(op("le", block.key + j, block.query + r), value, 0)
                        total = op("fma", weight, value, total)
                    body.store(place, total)

        runs = block.keys // _VALUES_AT_ONCE
        with body.loop(KEY_BLOCK // _VALUES_AT_ONCE, "rolled", "run", stop=runs) as run:
            add([run * _VALUES_AT_ONCE + n for n in range(_VALUES_AT_ONCE)])
        with body.loop(
            KEY_BLOCK, "rolled", "j", start=runs * _VALUES_AT_ONCE, stop=block.keys
        ) as j:
            add([j])


def _multiply(body: Body, query: Pointer, key: Field, sums: Pointer, lanes: int) -> None:
    """Each lane sums the terms of its own. A usual depth is written out, and stays in registers."""
    (depth,) = key.shape
    vectors = int(min(span(depth)[0], _DEEPEST)) // lanes
    with body.loop(lanes, "simd", "lane") as lane:
        total: Expr = const(0, sums.dtype)
        for e in (n * lanes + lane for n in range(vectors)):
            total = op("fma", query.at(e), key.at(e), total)
        body.store(sums.at(lane), total)
    if depth != vectors * lanes:
        with (
            body.loop(depth, "rolled", "e", start=vectors * lanes, step=lanes) as e,
            body.loop(lanes, "simd", "lane", stop=smaller(lanes, depth - e)) as lane,
        ):
            total = op("fma", query.at(e + lane), key.at(e + lane), sums.at(lane))
            body.store(sums.at(lane), total)


def _fold(body: Body, vectors: Pointer, totals: Pointer, count: Size, lanes: int) -> None:
    """Adds neighbours until each vector is one number. Each step writes behind the last."""
    while (lanes := lanes // 2) > 0:
        halved = vectors.moved(_RUN * lanes * 2) if lanes > 1 else totals
        with body.loop(_RUN * lanes, "simd", stop=count * lanes) as i:
            body.store(halved.at(i), vectors.at(2 * i) + vectors.at(2 * i + 1))
        vectors = halved


@dataclass(frozen=True)
class CachedAttention(CpuOperation):
    """Over a cache, for a number of queries that is known only when it runs."""

    few: DecodeAttention
    many: StagedAttention

    def expand(self, graph: Graph, *operands: Field) -> Field:
        return self.few.expand(graph, *operands)

    def write(self, writer: Writer, operands: Sequence[Field], store: StoreCallback) -> None:
        with writer.body.when(op("le", operands[0].shape[-2], MOST_QUERIES)):
            self.few.write(writer, operands, store)
        with writer.body.otherwise():
            self.many.write(writer, operands, store)
