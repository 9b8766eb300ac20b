"""The best rates that docc's own code reaches here, measured with small programs.

Each rate is that of the fastest of many runs, so that a busy machine lowers it little.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from docc.compiler import Options, compile_sdfg
from docc.plugins import Target
from docc.runtime.launcher import Launcher
from docc.sdfg import SDFG, Field, Graph, Role
from docc.sdfg.dtypes import DType, float32
from docc.sdfg.operations import Matmul
from docc.sdfg.scalar import Expr, const, fresh_axes, narrow, op, reduce, widen
from docc.sdfg.symbolic import Size, Symbol, hint

WORKING_SETS = tuple(1 << bits for bits in range(18, 29))
"""From 256 KiB to 256 MiB. Smaller ones are over too soon to be timed."""
_CPU_SIDE, _GPU_SIDE = 512, 4096
"""Of square matrices that stay in a CPU's caches, and that keep all of a GPU busy."""
_ROW = 1024
_RUNS = 24
_CHAINS, _STEPS = 27, 4
_POLYNOMIAL_FMAS = _CHAINS * _STEPS + (_CHAINS - 1) // 2


class Machine:
    """Measures each rate when it is first asked for."""

    def __init__(self, target: Target, math: str, threads: int) -> None:
        self._target, self._options, self._threads = target, Options(math), threads
        self._peaks: dict[DType, float] = {}

    def peak(self, dtype: DType) -> float:
        """In FLOP/s: the better of independent multiply-adds in registers and a matrix product."""
        if dtype not in self._peaks:
            side = _CPU_SIDE if self._target.device == "cpu" else _GPU_SIDE
            sdfg = _arithmetic(dtype, side)
            with self._loaded(sdfg) as (launcher, addresses):
                first, *others = self._fastest(launcher, addresses, [], _RUNS)
            rates = _POLYNOMIAL_FMAS * side**2 / first, side**3 / sum(others)
            self._peaks[dtype] = 2 * max(rates)
        return self._peaks[dtype]

    def bandwidth(self, working_set: int) -> float:
        """In bytes a second, for data that is used again after this many bytes in all."""
        measured = max((x for x in WORKING_SETS if x <= working_set), default=WORKING_SETS[0])
        return max(rate for size, rate in self._bandwidths.items() if size >= measured)

    def __str__(self) -> str:
        threads = f"{self._threads} thread{'s' * (self._threads > 1)}"
        where = [self._target.describe(), *([threads] if self._target.device == "cpu" else [])]
        rates = [f"{peak / 1e9:.0f} GFLOP/s in {dtype}" for dtype, peak in self._peaks.items()]
        cache, memory = (self.bandwidth(size) / 1e9 for size in (0, WORKING_SETS[-1]))
        rates += [f"{cache:.0f} GB/s from cache", f"{memory:.0f} GB/s from memory"]
        return f"{self._target.name}: {', '.join(where)}. Measured: {', '.join(rates)}."

    @functools.cached_property
    def _bandwidths(self) -> dict[int, float]:
        """The better of reading a block, and of copying one half of it to the other."""
        sdfg, rates = _streams(), {}
        launcher = compile_sdfg(sdfg, self._target, self._options).load()
        block, sums = (launcher.allocate(WORKING_SETS[-1] // share) for share in (1, _ROW))
        piece = np.ones(WORKING_SETS[0], np.uint8)
        for start in range(0, WORKING_SETS[-1], piece.nbytes):
            launcher.copy_in(block.address + start, piece)
        for size in WORKING_SETS:
            targets = [sums.address] * 2 + [block.address + size // 2] * 2
            rows = size // (2 * _ROW * float32.bytes)
            runs = max(3, min(_RUNS, WORKING_SETS[-1] // size))
            times = self._fastest(launcher, [block.address] * 4 + targets, [rows], runs)
            rates[size] = size / min(times)
        return rates

    @contextmanager
    def _loaded(self, sdfg: SDFG) -> Iterator[tuple[Launcher, list[int]]]:
        """The launcher, and buffers for it that hold ones."""
        compiled = compile_sdfg(sdfg, self._target, self._options)
        launcher = compiled.load()
        sizes = [hint(container.bytes) for container in sdfg.arguments]
        buffers = [
            launcher.allocate(x) for x in sizes + [p.bytes for p in launcher.signature.packed]
        ]
        for container, buffer in zip(sdfg.inputs, buffers, strict=False):
            ones = np.ones(hint(container.bytes) // container.dtype.bytes, container.dtype.numpy)
            launcher.copy_in(buffer.address, ones)
        addresses = [buffer.address for buffer in buffers]
        launcher.prepare(addresses, self._threads)
        yield launcher, addresses

    def _fastest(
        self, launcher: Launcher, addresses: Sequence[int], sizes: Sequence[int], runs: int
    ) -> list[float]:
        """The shortest time of each kernel."""
        samples: list[list[float]] = [[] for _ in range(runs)]
        for seconds in samples:
            launcher.run(addresses, sizes, self._threads, seconds=seconds)
        return [max(min(times), 1e-9) for times in zip(*samples, strict=True)]


def _arithmetic(dtype: DType, side: int) -> SDFG:
    """A polynomial of each element, and then the kernels of a matrix product."""
    graph, shape = Graph("peak"), (side, side)
    x, weights = (graph.declare(dtype, shape, role) for role in (Role.INPUT, Role.PARAMETER))
    graph.store(Field.of(shape, lambda *at: _polynomial(x.at(*at))), Role.OUTPUT)
    graph.store(graph.call(Matmul(), [x.field, weights.field], shape, dtype), Role.OUTPUT)
    return graph.finish()


def _polynomial(element: Expr) -> Expr:
    """Only multiply-adds, in short chains, so that none waits for another."""
    x = widen(element)
    values: list[Expr] = [const(n + 2, x.dtype) for n in range(_CHAINS)]
    for _ in range(_STEPS):
        values = [op("fma", value, x, x) for value in values]
    while len(values) > 1:
        values = [op("fma", *values[n : n + 3]) for n in range(0, len(values), 3)]
    return narrow(values[0], element.dtype)


def _streams() -> SDFG:
    """Two kernels that sum the rows of a block, and two that copy half as many rows.

    The caller gives them all the same block, which the first of each pair brings into the cache.
    """
    rows = Symbol("rows", 1, WORKING_SETS[-1] // _ROW, 1, 4096)
    graph = Graph("bandwidth", [rows])
    blocks = [graph.declare(float32, (n * rows, _ROW), Role.INPUT).field for n in (2, 2, 1, 1)]

    def total(block: Field, row: Size) -> Expr:
        (column,) = fresh_axes([_ROW])
        return reduce("add", [column], block.at(row, column))

    sums = (Field.of([2 * rows], functools.partial(total, block)) for block in blocks[:2])
    for field in itertools.chain(sums, blocks[2:]):
        graph.store(field, Role.OUTPUT)
    return graph.finish()
