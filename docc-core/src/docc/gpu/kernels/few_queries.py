"""Attention for a few queries over many keys, in two kernels.

One block for each head would leave most of a GPU idle. So the keys are cut into parts, and the
first kernel gives a warp to each query and part. A few of its lanes share a key, 16 bytes to each.
The second kernel merges the parts. Neither grid depends on the number of keys.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from functools import reduce as fold

from docc.gpu.hardware import VECTOR_BYTES
from docc.gpu.kernels import wide
from docc.gpu.kernels.attention import finite, quick_exp, quick_max
from docc.gpu.kernels.choice import FEW_ROWS
from docc.gpu.kernels.maps import without_stages
from docc.gpu.kernels.reductions import gather, reduce_in_group
from docc.gpu.kernels.writer import GpuOperation, Group, Result, Writer
from docc.sdfg.dtypes import float32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Shape
from docc.sdfg.operations import Attending
from docc.sdfg.scalar import Expr, const, equal, fresh_axes, guarded, op, reduce, select, widen
from docc.sdfg.symbolic import Size, ceil_div, hint, smaller

_THREADS = 128
_KEYS_AT_ONCE = 4
"""For each lane. It loads them, and their values, before it uses the first."""


def lanes_for_key(k: Field, v: Field) -> int:
    """A power of two."""
    chunks = ceil_div(max(hint(k.shape[-1]), hint(v.shape[-1])) * k.dtype.bytes, VECTOR_BYTES)
    return 1 << (hint(chunks) - 1).bit_length()


@dataclass(frozen=True)
class AttentionInParts(GpuOperation):
    """Gives [*batch, the first few queries, f + 2, parts], for attention that is not causal.

    A part has its f sums of weighted values, then its total weight, then its highest score, whose
    weight is 1.
    """

    attention: Attending
    parts: int

    def shape(self, q: Field, v: Field) -> Shape:
        return *q.shape[:-2], smaller(q.shape[-2], FEW_ROWS), v.shape[-1] + 2, self.parts

    def expand(self, graph: Graph, *operands: Field) -> Field:
        q, k, v, *_ = operands
        count, features = v.shape[-2:]

        def element(*at: Size) -> Expr:
            *batch, query, f, part = at
            n, e = fresh_axes([ceil_div(count, self.parts), k.shape[-1]])
            key, counts = self._key(count, part, n)
            terms = widen(q.at(*batch, query, e)) * widen(k.at(*batch, key, e))
            score = self._score(operands, reduce("add", [e], terms), (*batch, query, key), counts)
            peak = reduce("max", [n], score)
            value = guarded(widen(v.at(*batch, key, f)), counts & op("lt", f, features), 1)
            total = reduce("add", [n], op("exp", score - finite(peak)) * value)
            return select(op("le", f, features), total, peak)

        return Field.of(self.shape(q, v), element)

    def write(self, writer: Writer, operands: Sequence[Field], store: Result) -> None:
        (q, k, v, *_), body, warp = operands, writer.body, writer.gpu.warp
        (count, features), size = v.shape[-2:], VECTOR_BYTES // k.dtype.bytes
        grid = *self.shape(q, v)[:-2], self.parts
        (*batch, query, part), group = writer.launch_groups(grid, warp, _THREADS)
        sharers = lanes_for_key(k, v)
        slots, slot, chunk = warp // sharers, group.member // sharers, group.member % sharers
        asked = [body.let(x, "query") for x in wide.run_of(body, q, (*batch, query), chunk, size)]
        peak = body.variable(const(-math.inf, float32), "peak")
        # The total weight is the last sum, as if of a feature that is always 1.
        sums = [body.variable(const(0, float32), "sum") for _ in range(size + 1)]

        steps = ceil_div(ceil_div(count, self.parts), slots * _KEYS_AT_ONCE)
        with body.loop(steps, "rolled", "step") as step:
            first = step * _KEYS_AT_ONCE * slots + slot
            own = [self._key(count, part, first + n * slots) for n in range(_KEYS_AT_ONCE)]
            keys, values = (
                [wide.run_of(body, x, (*batch, key), chunk, size, counts) for key, counts in own]
                for x in (k, v)
            )
            scores: list[Expr] = []
            for (key, counts), loaded in zip(own, keys, strict=True):
                product = gather(writer, "add", _dot(asked, loaded), Group(sharers))
                score = self._score(operands, product, (*batch, query, key), counts)
                scores.append(body.let(score, "score"))
            higher = body.let(fold(quick_max, [peak, *scores]), "higher")
            # The first weight is that of the earlier sums.
            weights = [body.let(quick_exp(x - finite(higher)), "weight") for x in (peak, *scores)]
            for total, *terms in zip(sums, *([*x, const(1, float32)] for x in values), strict=True):
                body.assign(total, _dot(weights, [total, *terms]))
            body.assign(peak, higher)

        def of_all_slots(combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
            for bit in range(slots.bit_length() - 1):
                value = body.let(combine(value, writer.shuffle(value, sharers << bit)), "all")
            return value

        highest = of_all_slots(quick_max, peak)
        factor = body.let(quick_exp(peak - finite(highest)), "factor")
        *weighted, weight = (of_all_slots(partial(op, "add"), x * factor) for x in sums)
        with body.when(group.active & equal(slot, 0)):
            for n, value in enumerate(weighted):
                with body.when(op("lt", chunk * size + n, features)):
                    store((*batch, query, chunk * size + n, part), value, wide.lanes(1))
            with body.when(equal(chunk, 0)):
                for f, value in ((features, weight), (features + 1, highest)):
                    store((*batch, query, f, part), value, wide.lanes(1))

    def _key(self, count: Size, part: Size, n: Size) -> tuple[Size, Expr]:
        """The n-th of a part, and whether the part has that many."""
        length = ceil_div(count, self.parts)
        key = part * length + n
        return smaller(key, count - 1), op("lt", n, length) & op("lt", key, count)

    def _score(
        self, operands: Sequence[Field], product: Expr, at: Sequence[Size], counts: Expr
    ) -> Expr:
        bias = operands[3] if len(operands) > 3 else None
        return guarded(self.attention.score(product, bias, at), counts, -math.inf)


@dataclass(frozen=True)
class MergedParts(GpuOperation):
    """Its last operand is the result of an `AttentionInParts`."""

    attention: Attending

    def expand(self, graph: Graph, *operands: Field) -> Field:
        return self._formula(operands[-1])

    def write(self, writer: Writer, operands: Sequence[Field], store: Result) -> None:
        merged, members = self._formula(operands[-1]), hint(operands[-1].shape[-1]) // wide.WIDTH
        at, group = writer.launch_groups(merged.shape, max(members, 1), _THREADS)
        value = without_stages(merged.at(*at), lambda x: reduce_in_group(writer, x, group))
        with writer.body.when(group.active & equal(group.member, 0)):
            store(at, value, wide.lanes(1))

    def _formula(self, parts: Field) -> Field:
        *rows, features, count = parts.shape

        def element(*at: Size) -> Expr:
            (part,) = fresh_axes([count])
            value, weight, own_peak = (
                parts.at(*at[:-1], f, part) for f in (at[-1], features - 2, features - 1)
            )
            peak = reduce("max", [part], own_peak)
            factor = op("exp", own_peak - finite(peak))
            share = self.attention.share(peak, reduce("add", [part], weight * factor))
            return reduce("add", [part], value * factor) * share

        return Field.of((*rows, features - 2), element)


def _dot(left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
    total = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        total = op("fma", a, b, total)
    return total
