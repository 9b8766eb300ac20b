"""Attention in one kernel, which never stores the scores.

A block keeps a tile of queries in shared memory, and meets the keys a tile at a time:

    scores = queries @ keys'
    the rows' peaks rise; weights = exp(scores - peak)
    sums = sums * exp(old peak - peak) + weights @ values

At the end it divides the sums by the rows' total weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from docc.codegen.loops import Pointer
from docc.gpu.hardware import MatrixInstruction
from docc.gpu.kernels import wide
from docc.gpu.kernels.fragments import Panels, panel_depth
from docc.gpu.kernels.reductions import gather
from docc.gpu.kernels.tiles import Arena, BlockTile, Fetch, Sums, rounded
from docc.gpu.kernels.writer import Group, MatrixOperation, Result, Writer
from docc.sdfg.dtypes import float32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.operations import Attention
from docc.sdfg.scalar import (
    Expr,
    cast,
    const,
    equal,
    fresh_axes,
    guarded,
    op,
    reduce,
    select,
    widen,
)
from docc.sdfg.symbolic import Size, ceil_div, smaller, volume

_WARPS = (2, 2)


@dataclass(frozen=True)
class FusedAttention(MatrixOperation):
    attention: Attention
    instruction: MatrixInstruction
    queries: int
    keys: int
    """The extents of a tile of scores."""
    features: tuple[int, int]
    """Of a key, and of a value."""

    @property
    def result_tile(self) -> BlockTile:
        return BlockTile(self.queries, -(-self.features[1] // 32) * 32, _WARPS)

    @property
    def operands(self) -> list[Panels]:
        """The queries, the keys, the weights and the values."""
        depth = panel_depth(self.instruction)
        along_features, along_keys = -(-self.features[0] // depth), self.keys // depth
        return [
            Panels(self.instruction, self.queries, along_features),
            Panels(self.instruction, self.keys, along_features),
            Panels(self.instruction, self.queries, along_keys),
            Panels(self.instruction, self.result_tile.columns, along_keys),
        ]

    @property
    def sizes(self) -> list[int]:
        """In shared memory: the queries, the keys and values in turn, weights, scores, factors."""
        q, k, p, v = (panels.bytes for panels in self.operands)
        row = self.queries * float32.bytes
        return [q, max(k, v), p, row * self._pitch, row]

    @property
    def shared_bytes(self) -> int:
        return max(sum(self.sizes), self.result_tile.drained_bytes(float32))

    @property
    def _pitch(self) -> int:
        return self.keys + wide.WIDTH

    def expand(self, graph: Graph, *operands: Field) -> Field:
        return self.attention.expand(graph, *operands)

    def formula(self, *operands: Field) -> Field:
        q, k, v, *bias = operands

        def element(*at: Size) -> Expr:
            *batch, query, f = at
            key, e = fresh_axes(k.shape[-2:])
            terms = widen(q.at(*batch, query, e)) * widen(k.at(*batch, key, e))
            product = reduce("add", [e], terms)
            score = self.attention.score(product, bias[0] if bias else None, (*batch, query, key))
            peak = reduce("max", [key], score)
            weight = op("exp", score - _finite(peak))
            sums = reduce("add", [key], weight * widen(v.at(*batch, key, f)))
            return sums * self.attention.share(peak, reduce("add", [key], weight))

        return Field.of((*q.shape[:-1], v.shape[-1]), element)

    def write(self, writer: Writer, operands: Sequence[Field], store: Result) -> None:
        (q, k, v, *bias), body = operands, writer.body
        (*batch_shape, length, _), key_count = q.shape, k.shape[-2]
        grid = [*batch_shape, ceil_div(length, self.queries)]
        block = writer.launch(volume(grid), _WARPS[0] * _WARPS[1] * writer.gpu.warp)
        *batch, down = writer.indices(block, grid)
        first, steps = down * self.queries, ceil_div(key_count, self.keys)

        arena, dtypes = (
            Arena(writer, self.shared_bytes),
            [self.instruction.dtype] * 3 + [float32] * 2,
        )
        names = "queries", "keys_or_values", "weights", "scores", "factors"
        queries, staged, weights, scores, factors = (
            arena.view(sum(self.sizes[:n]), dtypes[n], name) for n, name in enumerate(names)
        )
        q_panels, k_panels, p_panels, v_panels = self.operands
        q_rows, k_rows = (Field.of(x.shape[-2:], _within(x, batch)) for x in (q, k))
        v_columns = Field.of(v.shape[:-3:-1], lambda f, key: v.at(*batch, key, f))
        fetch_q = Fetch(writer, q_panels, q_rows, lambda _: (first, 0), 1)
        fetch_k = Fetch(writer, k_panels, k_rows, lambda step: (step * self.keys, 0), steps)
        fetch_v = Fetch(writer, v_panels, v_columns, lambda step: (0, step * self.keys), steps)
        fetch_q.load(0)
        fetch_q.store(queries)
        sums = Sums(writer, self.instruction, self.result_tile)
        rows = _Rows(writer, self.queries, self.keys, factors)
        query = body.size(smaller(first + rows.row, length - 1), length, "query")
        seen = ceil_div(first + self.queries, self.keys) if self.attention.causal else steps

        with body.loop(steps, "rolled", "step", stop=smaller(seen, steps)) as step:

            def score(column: Size, lane: Size) -> Expr:
                key = step * self.keys + column
                is_whole = key_count % wide.WIDTH == 0
                real = op("lt", key if is_whole else key + lane, key_count)
                product = scores.at(rows.row * self._pitch + column + lane)
                value = self.attention.score(
                    product, bias[0] if bias else None, (*batch, query, key + lane)
                )
                return guarded(value, real, -math.inf)

            fetch_k.load(step)
            fetch_k.store(staged)
            writer.barrier()
            products = Sums(writer, self.instruction, BlockTile(self.queries, self.keys, _WARPS))
            products.multiply(queries, q_panels, staged, k_panels)
            products.update(lambda r, c, x: body.store(scores.at(r * self._pitch + c), x))
            writer.barrier()
            fetch_v.load(step)
            rows.weigh(score, weights, p_panels)
            fetch_v.store(staged)
            writer.barrier()
            sums.update(lambda row, _, total: total * factors.at(row))
            sums.multiply(weights, p_panels, staged, v_panels)
            writer.barrier()
        rows.publish(self.attention.share(rows.peak, rows.total))
        writer.barrier()
        sums.update(lambda row, _, total: total * factors.at(row))
        writer.barrier()
        sums.drain(
            arena.view(0, float32, "results"),
            (first, 0),
            (length, v.shape[-1]),
            lambda row, column, value, lane: store((*batch, row, column), value, lane),
            store.is_transposed(),
        )


class _Rows:
    """The running softmax. A few adjacent threads share each row of a tile of scores."""

    def __init__(self, writer: Writer, queries: int, keys: int, factors: Pointer) -> None:
        size = writer.threads // queries
        self.writer, self.group = writer, Group(size, writer.thread % size)
        self.row, self._share, self._factors = writer.thread // size, keys // size, factors
        self.peak = writer.body.variable(const(-math.inf, float32), "peak")
        self.total = writer.body.variable(const(0, float32), "total")

    def weigh(self, score: Callable[[Size, Size], Expr], weights: Pointer, panels: Panels) -> None:
        """Take in a tile of scores. Write its weights, and the factor for the earlier sums."""
        writer, body, lane = self.writer, self.writer.body, wide.lanes(wide.WIDTH)
        held = body.array(float32, self._share, "held")
        highest, added = body.variable(self.peak, "highest"), body.variable(_ZERO, "added")

        def column(part: Size) -> Size:
            return (part * self.group.size + self.group.member) * wide.WIDTH

        with body.loop(self._share // wide.WIDTH, "unrolled", "part") as part:
            wide.store(body, held.at(part * wide.WIDTH + lane), score(column(part), lane), lane)
            for n in range(wide.WIDTH):
                body.assign(highest, op("max", highest, held.at(part * wide.WIDTH + n)))
        peak = body.let(gather(writer, "max", highest, self.group), "peak")
        with body.loop(self._share // wide.WIDTH, "unrolled", "part") as part:
            for n in range(wide.WIDTH):
                weight = held.at(part * wide.WIDTH + n)
                body.store(weight, op("exp", weight - _finite(peak)))
                body.assign(added, added + weight)
            start = panels.offset(self.row, column(part) // panels.chunk)
            target = weights.at(start + column(part) % panels.chunk + lane)
            value = cast(held.at(part * wide.WIDTH + lane), weights.dtype)
            wide.store(body, target, rounded(panels.instruction, value), lane)
        factor = body.let(op("exp", self.peak - _finite(peak)), "factor")
        body.assign(self.total, self.total * factor + gather(writer, "add", added, self.group))
        body.assign(self.peak, peak)
        self.publish(factor)

    def publish(self, factor: Expr) -> None:
        with self.writer.body.when(equal(self.group.member, 0)):
            self.writer.body.store(self._factors.at(self.row), factor)


_ZERO = const(0, float32)


def _within(x: Field, batch: Sequence[Size]) -> Callable[..., Expr]:
    return lambda *at: x.at(*batch, *at)


def _finite(peak: Expr) -> Expr:
    """A row that has seen nothing but -inf gets weights of zero, and not NaN."""
    return select(equal(peak, -math.inf), 0, peak)
