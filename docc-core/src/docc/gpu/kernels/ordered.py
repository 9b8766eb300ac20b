"""Scans and sorts. A group of threads does each row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from docc.codegen import loops
from docc.codegen.body import Body
from docc.codegen.loops import Pointer
from docc.gpu.kernels import wide
from docc.gpu.kernels.maps import THREADS
from docc.gpu.kernels.writer import (
    GpuOperation,
    Group,
    WideStore,
    Writer,
    power_of_two_below,
    wrapping,
)
from docc.sdfg.dtypes import float64, int64
from docc.sdfg.nodes import Field
from docc.sdfg.operations import Argsort, Scan
from docc.sdfg.scalar import Expr, cast, equal, identity, index, select
from docc.sdfg.symbolic import Size, ceil_div, hint, smaller, volume

_ONE = wide.lanes(1)


@dataclass(frozen=True)
class SegmentedScan(Scan, GpuOperation):
    """Each member totals a segment of the row, and then scans it from the total of those before."""

    def write(self, writer: Writer, operands: Sequence[Field], store: WideStore) -> None:
        (x,), body = operands, writer.body
        n, exact = x.shape[-1], float64 if x.dtype.is_float else x.dtype
        size = min(power_of_two_below(hint(n) // 16), THREADS)
        row, group = writer.launch_groups(x.shape[:-1], size, THREADS)
        length = ceil_div(n, size)
        start, stop = group.member * length, smaller((group.member + 1) * length, n)
        total = body.variable(identity(self.name, exact), "total")

        def include(term: Expr) -> None:
            body.assign(total, wrapping(self.name, total, cast(term, exact)))

        if size > 1:
            with body.loop(n, start=start, stop=stop) as i:
                include(x.at(*row, i))
            of_thread = writer.publish(total)
            body.assign(total, identity(self.name, exact))
            with body.loop(size, name="earlier", stop=group.member) as earlier:
                include(of_thread(writer.thread - group.member + earlier))
        with body.when(group.active), body.loop(n, start=start, stop=stop) as i:
            include(x.at(*row, i))
            store((*row, i), cast(total, x.dtype.arithmetic), _ONE)


@dataclass(frozen=True)
class MergeSort(Argsort, GpuOperation):
    """From the bottom up, a block for each row.

    A round merges pairs of runs from one half of the scratch into the other. Each element finds
    its place alone: it adds to its rank in its own run the rank that it would have in the other.
    """

    def write(self, writer: Writer, operands: Sequence[Field], store: WideStore) -> None:
        (x,), body = operands, writer.body
        n, rows = x.shape[-1], volume(x.shape[:-1])
        threads = min(max(power_of_two_below(hint(n)), writer.gpu.warp), 2 * THREADS)
        block = writer.launch(rows, threads)
        row, everyone = writer.indices(block, x.shape[:-1]), Group(threads, writer.thread)
        order = writer.scratch(int64, 2 * n * rows).moved(2 * n * block)
        keys = Field.of([n], lambda i: x.at(*row, i))
        with writer.spread([n], everyone) as (i,):
            body.store(order.at(i), index(i))
        length, half = body.variable(index(1), "length"), body.variable(index(0), "half")
        with body.repeat():
            writer.barrier()
            with body.when(length >= index(n)):
                body.add(loops.Break())
            run, offset = body.size(length - 1, n, "extra") + 1, body.size(half, n + 1, "offset")
            with writer.spread([n], everyone) as (i,):
                place = self._place(body, keys, order.moved(offset), i, run)
                body.store(order.at(n - offset + place), order.at(offset + i))
            body.assign(length, length * 2)
            body.assign(half, index(n) - half)
        offset = body.size(half, n + 1, "offset")
        with writer.spread([n], everyone) as (i,):
            store((*row, i), order.at(offset + i), _ONE)

    def _place(self, body: Body, keys: Field, order: Pointer, i: Size, run: Size) -> Size:
        (n,) = keys.shape

        def key(position: Size) -> Expr:
            return body.let(keys.at(body.size(order.at(position), n, "source")), "key")

        own, is_left = key(i), body.let(equal(i // run % 2, 0), "is_left")
        pair = i - i % (2 * run)
        first = body.let(select(is_left, smaller(pair + run, n), pair), "first")
        low = body.variable(first, "low")
        high = body.variable(select(is_left, smaller(pair + 2 * run, n), pair + run), "high")
        with body.repeat():
            with body.when(low >= high):
                body.add(loops.Break())
            middle = body.size(low + high, 2 * n, "twice") // 2
            other = key(middle)
            # Of two equal keys, the one in the left run goes first.
            sooner = select(is_left, self.precedes(other, own), ~self.precedes(own, other))
            sooner = body.let(sooner, "sooner")
            body.assign(low, select(sooner, middle + 1, low))
            body.assign(high, select(sooner, high, middle))
        return body.size(low - first + (pair + i % run), n, "place")
