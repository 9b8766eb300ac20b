"""Attention in one kernel, which never stores the scores.

A block keeps a tile of queries in shared memory, and meets the keys a tile at a time:

    scores = queries @ keys'
    the rows' peaks rise; weights = exp(scores - peak)
    sums = sums * exp(old peak - peak) + weights @ values

At the end it divides the sums by the rows' total weights. Each warp has queries of its own, so the
scores stay in its registers. The values arrive during the first product, and the next keys during
the second.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from docc.codegen.loops import Pointer, intrinsic
from docc.gpu.hardware import MatrixInstruction
from docc.gpu.kernels import wide
from docc.gpu.kernels.fetching import Fetch, arrive, end_group, rounded
from docc.gpu.kernels.fragments import Panel, depth_of_sum, panel_depth
from docc.gpu.kernels.tiles import Arena, BlockTile, Sums
from docc.gpu.kernels.writer import MatrixOperation, Result, Writer
from docc.sdfg.dtypes import float32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.operations import Attending
from docc.sdfg.scalar import (
    FALSE,
    TRUE,
    Expr,
    Memlet,
    all_of,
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
from docc.sdfg.symbolic import Axis, Size, ceil_div, smaller, volume
from docc.sdfg.terms import substitute

_MOST_WARPS = 4


@dataclass(frozen=True)
class FusedAttention(MatrixOperation):
    attention: Attending
    instruction: MatrixInstruction
    queries: int
    keys: int
    """The extents of a tile of scores."""
    features: tuple[int, int]
    """Of a key, and of a value."""

    @property
    def warps(self) -> int:
        return min(self.queries // self.instruction.rows, _MOST_WARPS)

    @property
    def result_tile(self) -> BlockTile:
        return BlockTile(self.queries, -(-self.features[1] // 32) * 32, (self.warps, 1))

    @property
    def panels(self) -> list[tuple[int, int]]:
        """The lines and the depth of the queries, keys, values and weights in shared memory."""
        unit = panel_depth(self.instruction)
        depth = -(-self.features[0] // unit) * unit
        weights = 0 if self.instruction.takes_its_sums else self.queries
        columns = self.result_tile.columns
        return [
            (self.queries, depth),
            (self.keys, depth),
            (columns, self.keys),
            (weights, self.keys),
        ]

    @property
    def shared_bytes(self) -> int:
        staged = sum(map(math.prod, self.panels)) * self.instruction.dtype.bytes
        return max(staged, self.result_tile.drained_bytes(float32))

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
            weight = op("exp", score - finite(peak))
            term = select(self._sees(query, key), weight * widen(v.at(*batch, key, f)), 0)
            sums = reduce("add", [key], term)
            return sums * self.attention.share(peak, reduce("add", [key], weight))

        return Field.of((*q.shape[:-1], v.shape[-1]), element)

    def write(self, writer: Writer, operands: Sequence[Field], store: Result) -> None:
        (q, k, v, *bias), body = operands, writer.body
        (*batch_shape, length, _), key_count = q.shape, k.shape[-2]
        grid = [*batch_shape, ceil_div(length, self.queries)]
        block = writer.launch(volume(grid), self.warps * writer.gpu.warp)
        *batch, down = writer.indices(block, grid)
        # The last queries see the most keys, so their blocks start first.
        first, steps = (grid[-1] - 1 - down) * self.queries, ceil_div(key_count, self.keys)
        seen = steps
        if self.attention.causal:
            seen = smaller(ceil_div(first + self.queries, self.keys), steps)

        arena, panels = Arena(writer, self.shared_bytes), []
        free = arena.view(0, self.instruction.dtype, "panels")
        for lines, depth in self.panels:
            panels.append(Panel(self.instruction, free, lines, depth))
            free = free.moved(lines * depth)
        q_rows = Field.of(q.shape[-2:], partial(q.at, *batch))
        # Each column of the scores gets the key whose value it will meet.
        k_rows = Field.of(
            (steps * self.keys, k.shape[-1]),
            lambda n, e: k.at(*batch, smaller(depth_of_sum(self.instruction, n), key_count - 1), e),
        )
        v_columns = Field.of(v.shape[:-3:-1], lambda f, key: v.at(*batch, key, f))
        # The tiles are as large as they can be if the operands need no registers on their way.
        is_full = self.instruction.takes_its_sums and writer.gpu.copies_ahead
        fetch_of = partial(Fetch, writer, is_short_of_registers=is_full)
        queries = fetch_of(panels[0], q_rows, lambda _: (first, 0), 1)
        keys = fetch_of(panels[1], k_rows, lambda step: (step * self.keys, 0), steps)
        values = fetch_of(panels[2], v_columns, lambda step: (0, step * self.keys), steps)
        with body.when(op("lt", 0, steps)):
            for fetch in (queries, keys):
                fetch.start(0)
                fetch.finish()
        end_group(writer)
        sums = Sums(writer, self.instruction, self.result_tile)
        softmax = _RunningSoftmax(sums)

        with body.loop(steps, "rolled", "step", stop=seen) as step:
            arrive(writer)
            values.start(step)
            end_group(writer)
            scores = Sums(writer, self.instruction, replace(self.result_tile, columns=self.keys))
            scores.multiply(queries.panel, keys.panel)
            values.finish()
            self._score(
                scores,
                bias[0] if bias else None,
                batch,
                (first, step * self.keys),
                (length, key_count),
            )
            softmax.weigh(scores)
            weights = scores if self.instruction.takes_its_sums else _staged(scores, panels[3])
            arrive(writer)
            with body.when(op("lt", step + 1, seen)):
                keys.start(body.size(step + 1, steps, "next"))
            end_group(writer)
            sums.multiply(weights, values.panel)
            with body.when(op("lt", step + 1, seen)):
                keys.finish()
        softmax.normalise(self.attention)
        writer.barrier()

        def finish(row: Size, column: Size, value: Expr, lane: Axis) -> None:
            if self.attention.causal:
                self._mend(writer, operands, (*batch, row, column), value, lane)
            store((*batch, row, column), value, lane)

        shape = length, v.shape[-1]
        sums.drain(
            arena.view(0, float32, "results"), (first, 0), shape, finish, store.is_transposed()
        )

    def _sees(self, query: Size, key: Size) -> Expr:
        return op("le", key, query) if self.attention.causal else TRUE

    def _score(
        self,
        products: Sums,
        bias: Field | None,
        batch: Sequence[Size],
        corner: tuple[Size, Size],
        shape: tuple[Size, Size],
    ) -> None:
        """Turn a tile of products into scores. Most tiles lie clear of the masks."""
        body, unmasked = products.writer.body, replace(self.attention, causal=False)
        if (given := bias) is not None:
            whole_tiles = (*given.shape[:-1], ceil_div(shape[1], self.keys) * self.keys)
            bias = Field.of(
                whole_tiles, lambda *at: guarded(given.at(*at), op("lt", at[-1], shape[1]))
            )

        def scores() -> Iterator[tuple[Size, Size, Memlet]]:
            for row, column, value, _ in products.each():
                yield corner[0] + row, corner[1] + depth_of_sum(self.instruction, column), value

        for query, key, value in scores():
            at = *batch, smaller(query, shape[0] - 1), key
            body.store(value, unmasked.score(value, bias, at))

        def is_open(query: Size, key: Size) -> Expr:
            return op("lt", key, shape[1]) & self._sees(query, key)

        if (is_masked := ~is_open(corner[0], corner[1] + self.keys - 1)) is not FALSE:
            with body.when(is_masked):
                for query, key, value in scores():
                    body.store(value, select(is_open(query, key), value, -math.inf))

    def _mend(
        self, writer: Writer, operands: Sequence[Field], at: Sequence[Size], value: Expr, lane: Axis
    ) -> None:
        """A weight of zero does not hide a NaN or an infinity among the later values of a tile.

        The few results that such a one may have spoilt are computed again, term by term.
        """
        body, v, (*batch, query, f) = writer.body, operands[2], at
        (later,), key_count = fresh_axes([max(self.queries, self.keys)]), v.shape[-2]

        def value_of(key: Size) -> Expr:
            return guarded(widen(v.at(*batch, key, f)), op("lt", key, key_count))

        is_wild = select(op("abs", value_of(query + 1 + later)) < math.inf, const(0, float32), 1)
        # Where the query's own value is NaN, so is the right result.
        is_doubtful = op("ne", value, value) & equal(value_of(query), value_of(query))
        are_numbers = all_of(equal(x, x) for x in wide.per_lane(body, value, lane))
        with body.when(~are_numbers), body.loop(lane.extent, "rolled") as n:
            place = substitute(value, {lane: n})
            assert isinstance(place, Memlet)
            with (
                body.when(substitute(is_doubtful, {lane: n})),
                body.when(substitute(reduce("max", [later], is_wild), {lane: n}) > 0),
            ):
                body.store(place, substitute(self.formula(*operands).at(*at), {lane: n}))


class _RunningSoftmax:
    """For each of a thread's rows: the highest score so far, and its part of the total weight."""

    def __init__(self, sums: Sums) -> None:
        self.body, self.sums = sums.writer.body, sums
        self._peaks, self._totals = self._for_each_row("peaks"), self._for_each_row("totals")
        with self._rows() as n:
            self.body.store(self._peaks.at(n), const(-math.inf, float32))
            self.body.store(self._totals.at(n), const(0, float32))

    def weigh(self, scores: Sums) -> None:
        """Turn a tile of scores into weights, and scale the earlier sums to suit them."""
        body, peaks, totals = self.body, self._peaks, self._totals
        bases, factors = self._for_each_row("bases"), self._for_each_row("factors")
        with self._rows() as n:
            body.store(bases.at(n), peaks.at(n))
        for each in scores.each():
            body.store(bases.at(each.own_row), quick_max(bases.at(each.own_row), each.value))
        with self._rows() as n:
            peak = scores.along_row(quick_max, bases.at(n))
            body.store(bases.at(n), finite(peak))
            body.store(factors.at(n), quick_exp(peaks.at(n) - bases.at(n)))
            body.store(totals.at(n), totals.at(n) * factors.at(n))
            body.store(peaks.at(n), peak)
        for each in scores.each():
            body.store(each.value, quick_exp(each.value - bases.at(each.own_row)))
            body.store(totals.at(each.own_row), totals.at(each.own_row) + each.value)
        self._scale(factors)

    def normalise(self, attention: Attending) -> None:
        with self._rows() as n:
            total = self.sums.along_row(partial(op, "add"), self._totals.at(n))
            self.body.store(self._totals.at(n), attention.share(self._peaks.at(n), total))
        self._scale(self._totals)

    def _scale(self, factors: Pointer) -> None:
        for each in self.sums.each():
            self.body.store(each.value, each.value * factors.at(each.own_row))

    def _for_each_row(self, name: str) -> Pointer:
        return self.body.array(float32, self.sums.own_rows, name)

    def _rows(self) -> AbstractContextManager[Size]:
        return self.body.loop(self.sums.own_rows, "unrolled", "row")


def _staged(weights: Sums, panel: Panel) -> Panel:
    for row, column, value, _ in weights.each():
        target = panel.address(row, column // panel.chunk).at(column % panel.chunk)
        weights.writer.body.store(target, rounded(panel.instruction, cast(value, target.dtype)))
    return panel


def quick_max(a: Expr, b: Expr) -> Expr:
    """It may drop a NaN. That score's weight is NaN all the same, and so is the row's result."""
    return intrinsic("docc_quick_max", a, b, dtype=float32)


def quick_exp(x: Expr) -> Expr:
    return intrinsic("docc_quick_exp", x, dtype=float32)


def finite(peak: Expr) -> Expr:
    """A row that has seen nothing but -inf gets weights of zero, and not NaN."""
    return select(equal(peak, -math.inf), 0, peak)
