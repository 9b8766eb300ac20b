"""Scans and sorts. Each row is done in order by one thread."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from docc.codegen import loops
from docc.sdfg.dtypes import float64, int64
from docc.sdfg.nodes import Field
from docc.sdfg.operations import Argsort, Scan
from docc.sdfg.scalar import cast, identity, index, op, select
from docc.sdfg.symbolic import smaller, volume
from docc_target_openmp.writer import CpuOperation, StoreCallback, Writer


@dataclass(frozen=True)
class RunningScan(Scan, CpuOperation):
    def write(self, writer: Writer, operands: Sequence[Field], store: StoreCallback) -> None:
        (x,), body = operands, writer.body
        exact = float64 if x.dtype.is_float else x.dtype
        with writer.shared_loops(x.shape[:-1], 4 * volume(x.shape)) as row:
            total = body.variable(identity(self.name, exact), "total")
            with body.loop(x.shape[-1]) as i:
                body.assign(total, op(self.name, total, cast(x.at(*row, i), exact)))
                store((*row, i), cast(total, x.dtype.arithmetic))


@dataclass(frozen=True)
class MergeSort(Argsort, CpuOperation):
    """Each round merges pairs of runs from one half of the scratch into the other."""

    def write(self, writer: Writer, operands: Sequence[Field], store: StoreCallback) -> None:
        (x,), body = operands, writer.body
        n = x.shape[-1]
        keys, order = writer.scratch(x.dtype, n, "keys"), writer.scratch(int64, 2 * n, "order")
        with writer.shared_loops(x.shape[:-1], 100 * volume(x.shape)) as row:
            with body.loop(n) as i:
                body.store(keys.at(i), x.at(*row, i))
                body.store(order.at(i), index(i))
            length, half = body.variable(index(1), "length"), body.variable(index(0), "half")
            with body.repeat():
                with body.when(length >= index(n)):
                    body.add(loops.Break())
                run, offset = body.size(length, n, "run"), body.size(half, n + 1, "offset")
                with body.loop(n, "rolled", "start", step=2 * run) as start:
                    middle, end = smaller(start + run, n), smaller(start + 2 * run, n)
                    left, right = (body.variable(index(at), "next") for at in (start, middle))
                    with body.loop(n, "rolled", start=start, stop=end) as i:
                        # A cursor that has passed its run is held in bounds, and then not chosen.
                        a, b = (
                            body.size(
                                order.at(offset + body.size(op("min", at, index(n - 1)), n, "at")),
                                n,
                                "head",
                            )
                            for at in (left, right)
                        )
                        sooner = self.precedes(keys.at(b), keys.at(a))
                        takes_right = (left >= index(middle)) | ((right < index(end)) & sooner)
                        takes_right = body.let(takes_right, "takes_right")
                        body.store(
                            order.at(n - offset + i), select(takes_right, index(b), index(a))
                        )
                        body.assign(right, right + cast(takes_right, int64))
                        body.assign(left, left + cast(~takes_right, int64))
                body.assign(length, length * 2)
                body.assign(half, index(n) - half)
            offset = body.size(half, n + 1, "offset")
            with body.loop(n) as i:
                store((*row, i), order.at(offset + i))
