"""Compiles one graph, times its calls, and makes a record of each of its steps."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from docc.codegen.host import Step
from docc.codegen.loops import with_callees
from docc.compiler import Options
from docc.compiler.driver import compile_for_report
from docc.plugins import Target
from docc.report import work
from docc.report.machine import Machine
from docc.report.records import Array, Floor, GraphRecord, Kernel
from docc.runtime.launcher import Externs, Queue
from docc.sdfg import SDFG, Call, Extern, Library, Map, Native, Role
from docc.sdfg.printer import print_node
from docc.sdfg.symbolic import Symbol, evaluate

_FUNCTION = re.compile(r"^\w.*?(\w+)\([^()\n]*\) \{\n(?:  .*\n)*\}$", re.MULTILINE)
"""As the printer writes one, in any dialect."""

Sizes = Mapping[Symbol, int]


class Recorder:
    """Inside `sample`, each run of its `launcher` is timed step by step."""

    def __init__(
        self,
        sdfg: SDFG,
        target: Target,
        options: Options,
        device_index: int = 0,
    ) -> None:
        self._compiled, lowered = compile_for_report(sdfg, target, options)
        self.target, self.launcher, self.threads = target, self._compiled.load(device_index), 1
        self._untimed = self.launcher.run
        self.launcher.run = self._run  # type: ignore[assignment, method-assign]
        self._sdfg, self._steps = lowered.model.entries[0].sdfg, lowered.module.steps
        self._sample: list[float] | None = None
        self._samples: list[list[float]] = []
        self._calls: list[Sizes] = []
        """The sizes at each call of this graph, in the last sample that had any."""

    @contextmanager
    def sample(self) -> Iterator[None]:
        """For one call of the model, which may call this graph any number of times."""
        self._sample, earlier, self._calls = [0.0] * len(self._steps), self._calls, []
        try:
            yield
            self._samples += [self._sample] if self._calls else []
        finally:
            self._sample, self._calls = None, self._calls or earlier

    @property
    def has_run(self) -> bool:
        return bool(self._samples)

    def _run(
        self,
        buffers: Sequence[int],
        sizes: Sequence[int],
        threads: int,
        externs: Externs | None = None,
        queue: Queue | None = None,
    ) -> None:
        if (sample := self._sample) is None:
            self._untimed(buffers, sizes, threads, externs, queue)
            return
        outside: dict[int, float] = {}

        def timed(index: int, addresses: list[int]) -> None:
            assert externs is not None
            started = time.perf_counter()
            externs(index, addresses)
            outside[index] = outside.get(index, 0) + time.perf_counter() - started

        seconds: list[float] = []
        self._untimed(buffers, sizes, threads, externs and timed, queue, seconds)
        timers, self.threads = iter(seconds), threads
        for position, step in enumerate(self._steps):
            node = step.node
            sample[position] += (
                outside.get(node.index, 0) if isinstance(node, Extern) else next(timers)
            )
        self._calls.append(dict(zip(self._sdfg.symbols, sizes, strict=True)))

    @property
    def weight_traffic(self) -> int:
        """The bytes of weights that one call of the model reads here."""
        run, steps, sizes = self._sdfg, self._steps, self._calls[-1]
        nodes = [s.node for s in steps if s.sdfg is run and isinstance(s.node, Map | Library)]
        return sum(
            size
            for node in nodes
            for name, size in work.traffic(node, run, sizes).items()
            if run.containers[name].role.is_weight
        )

    def record(
        self,
        name: str,
        machine: Machine,
        all_weights: int,
        reasons: Sequence[str],
        notes: tuple[str, ...] = (),
    ) -> GraphRecord:
        """`all_weights` is the `weight_traffic` of the whole model. `reasons` are the externs'."""
        run, sizes = self._sdfg, self._calls[-1]
        arrays = dict(_arrays(run, sizes, {}, ""))
        functions = {match[1]: match[0] for match in _FUNCTION.finditer(self._compiled.source)}
        unconditional = set(map(id, run.body))
        medians = map(statistics.median, zip(*self._samples, strict=True))

        def kernel(step: Step, seconds: float) -> Kernel:
            node = step.node
            reads, writes = (
                tuple(array for n in names if (array := arrays[step.sdfg, n]))
                for names in (node.reads, node.writes)
            )
            facts, listing = (node.origin, reads, writes, seconds), print_node(node)
            if isinstance(node, Extern):
                return Kernel(
                    node.name, "fallback", *facts, 0, 0, None, listing, "", reasons[node.index]
                )
            if isinstance(node, Native):
                return Kernel(node.name, "C kernel", *facts, 0, 0, None, listing, node.source, None)
            assert step.function is not None
            flops, size, floor = self._work(node, step.sdfg, machine, all_weights)
            used = reversed(with_callees([step.function]))
            source = "\n\n".join(functions[f.name] for f in used if f.name in functions)
            known = floor if id(node) in unconditional else None
            return Kernel(
                step.function.name,
                work.algorithm(node),
                *facts,
                flops,
                size,
                known,
                listing,
                source,
                None,
            )

        kernels = tuple(map(kernel, self._steps, medians))
        inputs, outputs = (
            tuple(array for c in run.having(role) if (array := arrays[run, c.name]))
            for role in (Role.INPUT, Role.OUTPUT)
        )
        return GraphRecord(
            name,
            len(self._calls),
            kernels,
            inputs,
            outputs,
            sum(evaluate(c.bytes, sizes) for c in run.having(Role.PARAMETER)),
            sum(packed.bytes for packed in self.launcher.signature.packed),
            max(self.launcher.workspace_bytes([*s.values()], self.threads) for s in self._calls),
            notes,
        )

    def _work(
        self, node: Map | Library, sdfg: SDFG, machine: Machine, all_weights: int
    ) -> tuple[int, int, Floor]:
        """FLOPs and bytes, and their floor.

        A weight was last used one call of the model ago, so it is cached only if all weights fit.
        Other data may be fresh from the kernel before. The two may arrive at the same time.
        """
        flops = sum(evaluate(work.flops(node), sizes) for sizes in self._calls)
        total, memory = 0, 0.0
        for sizes in self._calls:
            touched = work.traffic(node, sdfg, sizes)
            size = sum(touched.values())
            weights = sum(x for n, x in touched.items() if sdfg.containers[n].role.is_weight)
            total += size
            memory += max(weights / machine.bandwidth(all_weights), size / machine.bandwidth(size))
        arithmetic = flops and flops / machine.peak(work.multiplied_type(node))
        return flops, total, Floor(arithmetic, memory)


def _arrays(
    sdfg: SDFG, sizes: Sizes, passed: Mapping[str, Array | None], prefix: str
) -> Iterator[tuple[tuple[SDFG, str], Array | None]]:
    """What each container stands for, in nested SDFGs too. A weight stands for nothing."""
    arrays = dict(passed)
    for name, container in sdfg.containers.items():
        if name not in arrays and not container.role.is_weight:
            shape, strides = (
                tuple(evaluate(x, sizes) for x in part)
                for part in (container.shape, container.layout)
            )
            arrays[name] = Array(
                prefix + name, container.dtype.name, shape, _layout(shape, strides)
            )
        yield (sdfg, name), arrays.setdefault(name, None)
    bindings = (each for node in sdfg.body if isinstance(node, Call) for each in node.bindings)
    for number, (inner, names) in enumerate(bindings):
        given = {c.name: arrays[name] for c, name in zip(inner.arguments, names, strict=True)}
        yield from _arrays(inner, sizes, given, f"{prefix}sdfg{number}.")


def _layout(shape: Sequence[int], strides: Sequence[int]) -> str:
    moving = [d for d, extent in enumerate(shape) if extent > 1]
    order = sorted(moving, key=lambda d: -strides[d])
    if order == moving:
        return "row-major"
    if len(shape) > 2 and order == [*(d for d in moving if d != 1), 1]:
        return "channels last"
    return "column-major" if order == moving[::-1] else f"axes in the order {order}"
