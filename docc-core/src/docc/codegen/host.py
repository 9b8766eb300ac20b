"""The entry points of `include/docc_kernel.h`: where buffers lie, and what runs in which order.

Externs, branches and loops are the host's work. Each run of kernels between them goes to the
target's scheduler as one batch.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from docc.codegen import loops
from docc.codegen.body import Body
from docc.codegen.loops import Function, Handle, intrinsic
from docc.codegen.tasks import Kernel, Launch, Task, task_of, with_symbols
from docc.errors import OutOfMemoryError
from docc.passes.memory import plan_memory
from docc.sdfg.dtypes import boolean, float64, int32, int64
from docc.sdfg.nodes import SDFG, Branch, Extern, Library, Loop, Map, Native, positions
from docc.sdfg.printer import print_node
from docc.sdfg.scalar import Expr, cast, const, index, op
from docc.sdfg.symbolic import Extreme, Poly, Quotient, Size, Symbol, span, terms
from docc.sdfg.terms import free

CALL = Handle("call", "const docc_call *")

_TOO_LARGE = 1 << 50
"""A workspace's size, where the true one might overflow. Allocating it fails."""


class Scheduler(ABC):
    """The part of code generation that belongs to a target. One instance writes one library."""

    @abstractmethod
    def kernel(self, task: Task, name: str) -> Kernel:
        """A function of this name for a map, or for a library node that the target planned."""

    @abstractmethod
    def launch(self, body: Body, launches: Sequence[Launch]) -> Expr:
        """Write host code that runs these in order, and give their int32 status."""

    def flag(self, body: Body, address: Expr) -> Expr:
        """Write host code that reads a bool which earlier kernels have computed."""
        return intrinsic("docc_flag", address, dtype=boolean)


@dataclass(frozen=True)
class Step:
    """A kernel or an extern of `docc_run`, with the node that it stands for."""

    sdfg: SDFG
    node: Map | Library | Extern | Native
    function: Function | None
    """What was generated for it."""

    @property
    def name(self) -> str:
        if isinstance(self.node, Extern | Native):
            return self.node.name
        assert self.function is not None
        operators = dict.fromkeys(origin.operator for origin in self.node.origin)
        return f"{self.function.name} {list(self.node.shape)} {' '.join(operators)}"


@dataclass(frozen=True)
class Module:
    entries: tuple[Function, ...]
    """Their callees are the rest of the library."""
    steps: tuple[Step, ...]
    extern_buffers: tuple[tuple[int, int], ...]

    @property
    def kernels(self) -> tuple[str, ...]:
        """What each timer of `docc_run` measures."""
        return tuple(step.name for step in self.steps if not isinstance(step.node, Extern))


def host_body(symbols: Sequence[Symbol], launches: Sequence[Launch] | None = None) -> Body:
    """The start of a function that has `CALL` among its parameters.

    With `launches`, it reads only the sizes that they need: `docc_prepare` is given none.
    """
    body = Body()
    needed = {v for x in launches or () for term in (*x.arguments, x.scratch) for v in free(term)}
    for position, symbol in enumerate(symbols):
        if launches is None or symbol in needed:
            body.add(loops.Let(symbol, intrinsic("docc_size", CALL, position, dtype=int64)))
    return body


def _unwrapped(size: Size) -> Expr:
    """About the value of `size`, as a float, which does not wrap around."""
    if isinstance(size, Poly):
        products = (
            reduce(Expr.__mul__, [const(c, float64), *map(_unwrapped, atoms)])
            for atoms, c in terms(size).items()
        )
        return reduce(Expr.__add__, products)
    if isinstance(size, Quotient | Extreme):
        return op(size.kind if isinstance(size, Extreme) else "div", *map(_unwrapped, size.parts))
    return cast(index(size), float64)


def generate_module(run: SDFG, packers: Sequence[SDFG], scheduler: Scheduler) -> Module:
    """The arguments of `run` fill the call's buffers: `packers` compute those that come last."""
    packed = [packer.outputs[0].name for packer in packers]
    names = [c.name for c in run.arguments if c.name not in set(packed)] + packed
    buffers = {name: intrinsic("docc_buffer", CALL, n) for n, name in enumerate(names)}
    kernels: dict[Task, Kernel] = {}

    running = _Entry(scheduler, kernels, run.symbols, timed=True)
    running.write(run, buffers, 0)
    preparing = _Entry(scheduler, kernels, (), timed=False)
    for name, packer in zip(packed, packers, strict=True):
        with preparing.body.when(intrinsic("docc_given", buffers[name], dtype=boolean)):
            preparing.write(packer, buffers, 0)
    entries = (*preparing.finish("docc_prepare"), *running.finish("docc_run"))
    return Module(entries, tuple(running.steps), tuple(running.extern_buffers.items()))


class _Entry:
    def __init__(
        self,
        scheduler: Scheduler,
        kernels: dict[Task, Kernel],
        symbols: Sequence[Symbol],
        timed: bool,
    ) -> None:
        self.scheduler, self.kernels, self.symbols, self.timed = scheduler, kernels, symbols, timed
        self.body = host_body(symbols)
        self.steps: list[Step] = []
        self.timers = itertools.count()
        self.extern_buffers: dict[int, int] = {}
        self.needs: dict[tuple[Size, Size], None] = {}
        """The bytes that some node needs for transients, and above those for each thread."""

    def finish(self, name: str) -> tuple[Function, Function]:
        """The entry point, and the function that gives the size of its workspace."""
        self.body.add(loops.Return(0))
        sizing = host_body(self.symbols)
        threads = sizing.let(intrinsic("docc_threads", CALL, dtype=int64), "threads")
        most = sizing.variable(index(0), "bytes")
        for top, scratch in self.needs:
            if (least := span(top + scratch)[0]) > _TOO_LARGE:
                raise OutOfMemoryError(f"cannot allocate {least} bytes for a workspace")
            if not isinstance(top + scratch, int):
                with sizing.when(_unwrapped(top + scratch) > _TOO_LARGE):
                    sizing.add(loops.Return(_TOO_LARGE))
            sizing.assign(most, op("max", most, index(top) + threads * index(scratch)))
        sizing.add(loops.Return(most))
        return (
            self.body.function(name, [CALL], "entry", int32),
            sizing.function(f"{name}_workspace", [CALL], "entry", int64),
        )

    def write(self, sdfg: SDFG, arguments: Mapping[str, Expr], base: Size) -> None:
        """The transients of `sdfg` lie from `base` bytes into the workspace."""
        plan = plan_memory(sdfg)
        addresses = {c.name: arguments[c.name] for c in sdfg.arguments}
        for name, offset in plan.offsets.items():
            addresses[name] = intrinsic("docc_transient", CALL, base + offset)
        waiting: list[Launch] = []
        for node, top in zip(sdfg.body, plan.tops, strict=True):
            frame = _Frame(sdfg, addresses, base + top)
            self.needs[frame.top, 0] = None
            if isinstance(node, Map | Library):
                waiting += self._launches(frame, [node])
            else:
                self._launch(waiting)
                waiting = []
                self._control(frame, node)
        self._launch(waiting)

    def _control(self, frame: _Frame, node: Extern | Native | Branch | Loop) -> None:
        def nested(which: int) -> None:
            inner, names = node.bindings[which]
            passed = zip(inner.arguments, names, strict=True)
            self.write(inner, {c.name: frame.addresses[name] for c, name in passed}, frame.top)

        def flag(name: str) -> Expr:
            return self.scheduler.flag(self.body, frame.addresses[name])

        match node:
            case Extern():
                buffers = [frame.addresses[name] for name in (*node.reads, *node.writes)]
                self.extern_buffers[node.index] = len(buffers)
                self.steps.append(Step(frame.sdfg, node, None))
                self._check(
                    intrinsic("docc_extern", CALL, node.index, *buffers or [index(0)], dtype=int32)
                )
            case Native():
                buffers = [frame.addresses[name] for name in (*node.reads, *node.writes)]
                self.steps.append(Step(frame.sdfg, node, None))
                timer, name = next(self.timers) if self.timed else -1, Handle(node.name, "")
                self._check(intrinsic("docc_native", CALL, timer, name, *buffers, dtype=int32))
            case Branch():
                with self.body.when(flag(node.reads[0])):
                    nested(0)
                with self.body.otherwise():
                    nested(1)
            case Loop():
                self._launch(self._launches(frame, frame.copies(node.reads, node.state)))
                with self.body.repeat():
                    nested(0)
                    with self.body.when(~flag(node.writes[-1])):
                        self.body.add(loops.Break())
                    nested(1)
                    self._launch(self._launches(frame, frame.copies(node.stepped, node.state)))

    def _launch(self, launches: Sequence[Launch]) -> None:
        if launches:
            self._check(self.scheduler.launch(self.body, launches))

    def _launches(self, frame: _Frame, nodes: Sequence[Map | Library]) -> list[Launch]:
        return [self._launch_of(frame, node) for node in nodes if 0 not in node.shape]

    def _launch_of(self, frame: _Frame, node: Map | Library) -> Launch:
        task, names, symbols = task_of(node, frame.sdfg.containers)
        if task not in self.kernels:
            kind = type(node.operation).__name__.lower() if isinstance(node, Library) else "map"
            kernel = self.scheduler.kernel(task, f"{kind}_{len(self.kernels)}")
            function = replace(kernel.function, comment=print_node(task.node))
            self.kernels[task] = replace(kernel, function=function)
        kernel = with_symbols(self.kernels[task], dict(zip(task.symbols, symbols, strict=True)))
        self.needs[frame.top, kernel.scratch] = None
        self.steps.append(Step(frame.sdfg, node, kernel.function))
        arguments: tuple[Expr | Symbol, ...] = (*(frame.addresses[n] for n in names), *symbols)
        return Launch(kernel, arguments, frame.top, next(self.timers) if self.timed else None)

    def _check(self, call: Expr) -> None:
        status = self.body.let(call, "status")
        with self.body.when(op("ne", status, 0)):
            self.body.add(loops.Return(status))


@dataclass(frozen=True)
class _Frame:
    sdfg: SDFG
    addresses: Mapping[str, Expr]
    top: Size

    def copies(self, sources: Sequence[str], targets: Sequence[str]) -> list[Map | Library]:
        fields = [self.sdfg.containers[name].field for name in sources]
        return [
            Map(field.axes, self.sdfg.containers[name].at(*positions(field.axes)), field.value)
            for field, name in zip(fields, targets, strict=False)
        ]
