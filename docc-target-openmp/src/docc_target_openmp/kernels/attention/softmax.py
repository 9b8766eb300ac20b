"""The running softmax, which all forms of attention share.

    for each block of queries that this thread has:
      for each block of keys that they can see:
        products = queries @ keys
        for each query: weights = exp(scores - peak so far); rescale its sums if the peak rose
        sums += weights @ values
      divide each query's sums by its total weight, and apply the epilogue

The forms differ mainly in how they take the two products.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from docc.codegen.body import Body
from docc.codegen.loops import Pointer, address_of, intrinsic
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.operations import Attending
from docc.sdfg.scalar import TRUE, Memlet, const, equal, guarded, may_fault, op, select
from docc.sdfg.symbolic import Size, ceil_div, coefficient, hint, smaller, span, volume
from docc_target_openmp.isa.microkernel import Rows
from docc_target_openmp.kernels.attention.masks import visible_keys
from docc_target_openmp.kernels.reductions import fold_lanes, reduce_along
from docc_target_openmp.writer import CpuOperation, StoreCallback, Writer

KEY_BLOCK = 384
"""A multiple of every tile's width."""


@dataclass(frozen=True)
class Block:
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
class OnlineSoftmax(CpuOperation):
    attention: Attending
    keys: Size
    features: Size
    """Of each value."""
    skips_hidden_keys: bool = field(default=False, kw_only=True)
    """Whether keys at either end that the bias hides from all queries in hand are left unread."""

    def expand(self, graph: Graph, *operands: Field) -> Field:
        return self.attention.expand(graph, *operands)

    @property
    @abstractmethod
    def tallest(self) -> int:
        """The most queries in a block."""

    @property
    @abstractmethod
    def sums_stride(self) -> Size: ...

    @abstractmethod
    def _products(self, writer: Writer, q: Field, k: Field, v: Field, block: Block) -> None: ...

    @abstractmethod
    def _add_values(self, writer: Writer, v: Field, block: Block) -> None: ...

    def write(self, writer: Writer, operands: Sequence[Field], store: StoreCallback) -> None:
        body, (*batch_shape, length, _) = writer.body, operands[0].shape
        rows = Rows(length, self.tallest)
        with writer.shared_loops([*batch_shape, rows.tiles], self._cycles(operands)) as at:
            *batch, turn = at
            if self.attention.causal:
                # Later blocks see more keys, so they alternate with early ones: 0, 9, 1, 8...
                back = rows.tiles - 1 - turn // 2 * 2
                turn = body.size(turn // 2 + turn % 2 * back, rows.tiles, "turn")
            query, queries = rows.bounds(body, turn)
            sums, peaks, totals = self._attend(
                writer, operands, batch, query, queries, 0, self.keys
            )
            with body.loop(self.tallest, "rolled", "r", stop=queries) as r:
                share = body.let(self.attention.share(peaks.at(r), totals.at(r)), "share")
                with body.loop(self.features, "simd") as f:
                    store((*batch, query + r, f), sums.at(r * self.sums_stride + f) * share)

    def _cycles(self, operands: Sequence[Field]) -> Size:
        *rows, depth = operands[0].shape
        return volume(rows) * self.keys * (depth + self.features) // 8

    def _attend(
        self,
        writer: Writer,
        operands: Sequence[Field],
        batch: Sequence[Size],
        query: Size,
        queries: Size,
        first: Size,
        last: Size,
    ) -> tuple[Pointer, Pointer, Pointer]:
        """Each query's weighted sums, highest score and total weight, over a range of keys."""
        q, k, v, *biases = operands
        body, dtype, tallest, stride = (
            writer.body,
            q.dtype.arithmetic,
            self.tallest,
            self.sums_stride,
        )
        body.reduce = partial(reduce_along, writer.cpu)
        # A row has room for a last panel of four vectors, and one more to avoid cache conflicts.
        lanes, longest = writer.cpu.lanes(dtype), int(min(span(self.keys)[1], KEY_BLOCK))
        line = (longest // lanes + 5) * lanes
        weights = writer.scratch(dtype, tallest * line, "weights")
        sums = writer.scratch(dtype, tallest * stride, "sums")
        peaks, totals = (body.array(dtype, tallest, name) for name in ("peaks", "totals"))
        with body.loop(tallest, "rolled", "r", stop=queries) as r:
            body.store(peaks.at(r), const(-math.inf, dtype))
            body.store(totals.at(r), const(0, dtype))
            with body.loop(stride, "simd") as f:
                body.store(sums.at(r * stride + f), const(0, dtype))
        if self.attention.causal:
            last = smaller(last, query + queries)
        if self.skips_hidden_keys:
            rows = Field.of((queries, self.keys), lambda r, j: biases[0].at(*batch, query + r, j))
            first, last = visible_keys(body, rows, first, last)
        blocks = ceil_div(self.keys, KEY_BLOCK)
        with body.loop(blocks, "rolled", "block", stop=ceil_div(last - first, KEY_BLOCK)) as b:
            key = first + b * KEY_BLOCK
            keys = body.size(smaller(KEY_BLOCK, last - key), KEY_BLOCK + 1, "keys")
            block = Block(batch, query, queries, key, keys, weights, line, sums, stride)
            self._products(writer, q, k, v, block)
            self._weigh(writer, block, biases[0] if biases else None, peaks, totals)
            self._add_values(writer, v, block)
        return sums, peaks, totals

    def _weigh(
        self, writer: Writer, block: Block, bias: Field | None, peaks: Pointer, totals: Pointer
    ) -> None:
        """Turn the products into weights. Each step is a loop of its own, so that rows overlap."""
        body, dtype, lanes = writer.body, peaks.dtype, writer.cpu.lanes(peaks.dtype)
        vectors = body.size(ceil_div(block.keys, lanes), KEY_BLOCK // lanes + 1, "vectors")
        shifts, decays = (body.array(dtype, self.tallest, name) for name in ("shifts", "decays"))

        def running(start: float) -> Pointer:
            partial = body.array(dtype, lanes, "partial")
            with body.loop(lanes, "simd", "lane") as lane:
                body.store(partial.at(lane), const(start, dtype))
            return partial

        def write_scores(r: Size, vector: Size, highest: Pointer, is_whole: bool) -> None:
            with body.loop(lanes, "simd", "lane") as lane:
                j = vector * lanes + lane
                is_key = TRUE if is_whole else op("lt", j, block.keys)
                place = block.weights.at(r * block.weights_stride + j)
                seen = bias and Field.of(bias.shape, lambda *at: guarded(bias.at(*at), is_key))
                at = *block.batch, block.query + r, block.key + j
                score = select(is_key, self.attention.score(place, seen, at), -math.inf)
                score = body.let(score, "score")
                body.store(place, score)
                # This may miss a NaN, whose weight makes all results NaN anyway.
                body.store(
                    highest.at(lane), select(highest.at(lane) < score, score, highest.at(lane))
                )

        with body.loop(self.tallest, "rolled", "r", stop=block.queries) as r:
            highest, whole = running(-math.inf), block.keys // lanes
            with body.loop(vectors, "rolled", "j", stop=whole) as j:
                write_scores(r, j, highest, is_whole=True)
            with body.when(op("lt", whole, vectors)):
                write_scores(r, whole, highest, is_whole=False)
            body.store(shifts.at(r), fold_lanes(body, "max", highest, lanes))
        with body.loop(self.tallest, "simd", "r", stop=block.queries) as r:
            peak = body.let(op("max", peaks.at(r), shifts.at(r)), "peak")
            body.store(shifts.at(r), select(equal(peak, -math.inf), 0, peak))
            body.store(decays.at(r), op("exp", peaks.at(r) - shifts.at(r)))
            body.store(peaks.at(r), peak)
        with body.loop(self.tallest, "rolled", "r", stop=block.queries) as r:
            row = block.weights.moved(r * block.weights_stride)
            shift, decay = body.let(shifts.at(r), "shift"), body.let(decays.at(r), "decay")
            total = running(0)
            with body.loop(vectors, "rolled", "j") as j, body.loop(lanes, "simd", "lane") as lane:
                place = row.at(j * lanes + lane)
                weight = body.let(intrinsic(f"docc_exp_to_one_{dtype}", place - shift, dtype=dtype))
                body.store(place, weight)
                body.store(total.at(lane), total.at(lane) + weight)
            added = fold_lanes(body, "add", total, lanes)
            body.store(totals.at(r), op("fma", totals.at(r), decay, added))
            with body.when(op("lt", 0, block.key)), body.loop(block.sums_stride, "simd") as f:
                place = block.sums.at(r * block.sums_stride + f)
                body.store(place, place * decay)


def prefetch_row(body: Body, x: Field, row: Sequence[Size]) -> None:
    """A head's rows may have gaps between them, which the hardware's prefetcher follows badly."""
    is_plain = isinstance(x.value, Memlet) and x.value.guard is TRUE and not may_fault(x.value)
    if is_plain and coefficient(address_of(x.value).offset, x.axes[-1]) == 1:
        for line in range(0, min(hint(x.shape[-1]) * x.dtype.bytes, 1024), 64):
            body.call("docc_prefetch", address_of(x.at(*row, 0)), line)
