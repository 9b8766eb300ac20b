"""The entry points of `include/docc_kernel.h`: where buffers lie, and what runs in which order.

Externs, measures, branches and loops are the host's work. Each run of kernels between them goes to
the target's scheduler as one batch.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from docc.codegen import loops
from docc.codegen.body import Body
from docc.codegen.loops import Function, Handle, intrinsic
from docc.codegen.tasks import Kernel, Launch, Task, task_of, with_symbols
from docc.errors import OutOfMemoryError, UnsupportedError
from docc.model import Model
from docc.sdfg.dtypes import DType, boolean, int32, int64
from docc.sdfg.formulas import as_float
from docc.sdfg.measured import Measured, upper_bound
from docc.sdfg.nodes import SDFG, Branch, Extern, Library, Loop, Map, Measure, Native, positions
from docc.sdfg.printer import print_node
from docc.sdfg.scalar import Expr, equal, index, memlets, op
from docc.sdfg.symbolic import Size, Symbol, at_most, hint, larger, span
from docc.sdfg.terms import free

CALL = Handle("call", "const docc_call *")

_TOO_LARGE = 1 << 50
"""A workspace's size, where the true one might overflow. Allocating it fails."""
_COMPARED = 8
"""With how many larger needs of workspace each one is compared."""
_LAST_FAULT = 2
"""A higher status is a failure of something other than a kernel."""


class Scheduler(ABC):
    """The part of code generation that belongs to a target. One instance writes one library."""

    @abstractmethod
    def kernel(self, task: Task, name: str) -> Kernel:
        """A function of this name for a map, or for a library node that the target planned."""

    @abstractmethod
    def launch(self, body: Body, launches: Sequence[Launch]) -> Expr:
        """Write host code that runs these in order, and give their int32 status.

        All of them run, even after a fault in one: docc relies on that to undo updates in place.
        """

    def flag(self, body: Body, address: Expr) -> Expr:
        """Write host code that reads a bool which earlier kernels have computed."""
        return intrinsic("docc_flag", address, dtype=boolean)

    def count(self, body: Body, address: Expr) -> Expr:
        """As `flag`, for an int64. A target that has this can run sizes that depend on data."""
        raise UnsupportedError(
            "this target cannot run an operator whose size depends on data, such as nonzero, "
            "a boolean mask or unique. The CPU targets can."
        )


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


class Module:
    """The loop IR of a model that has been through all passes. It is written on first use."""

    def __init__(self, model: Model, scheduler: Callable[[Sequence[Symbol]], Scheduler]) -> None:
        self._model, self._scheduler = model, scheduler
        self._library: _Library | None = None

    def write(self, on_launch: Callable[[Function, bool], None]) -> None:
        """Unless it is written already, hands over the kernel of each launch as that is written.

        The second argument tells whether `docc_run` uses it.
        """
        if self._library is None:
            library = _Library(self._scheduler(self._model.symbols), on_launch)
            library.entries = _entry_points(self._model, library)
            self._library = library

    @property
    def _written(self) -> _Library:
        self.write(lambda *_: None)
        assert self._library is not None
        return self._library

    @property
    def entries(self) -> tuple[Function, ...]:
        """Their callees are the rest of the library."""
        return self._written.entries

    @property
    def steps(self) -> list[Step]:
        return self._written.steps

    @property
    def extern_buffers(self) -> tuple[tuple[int, int], ...]:
        return tuple(self._written.extern_buffers.items())

    @property
    def kernels(self) -> tuple[str, ...]:
        """What each timer of `docc_run` measures."""
        return tuple(step.name for step in self.steps if not isinstance(step.node, Extern))


def host_body(symbols: Sequence[Symbol], launches: Sequence[Launch] | None = None) -> Body:
    """The start of a function that has `CALL` among its parameters.

    With `launches`, it reads only the sizes that they need: `docc_prepare` is given none.
    """
    terms = (term for x in launches or () for term in (*x.arguments, x.scratch, x.kernel.scratch))
    needed = {variable for term in terms for variable in free(term)}
    return _reading_sizes(symbols, symbols if launches is None else needed)


def _reading_sizes(symbols: Sequence[Symbol], needed: Collection[object]) -> Body:
    body = Body()
    for position, symbol in enumerate(symbols):
        if symbol in needed:
            body.add(loops.Let(symbol, intrinsic("docc_size", CALL, position, dtype=int64)))
    return body


def _entry_points(model: Model, library: _Library) -> tuple[Function, ...]:
    slots = model.slots

    buffers: list[dict[str, Expr]] = [
        {name: intrinsic("docc_buffer", CALL, n) for name, n in own.items()} for own in slots.of
    ]

    preparing = _Writer(library, (), ())
    for number, packer in (*enumerate(model.rounders, len(model.entries)), *slots.packers):
        given = buffers[number]
        with preparing.body.when(
            intrinsic("docc_given", given[packer.outputs[0].name], dtype=boolean)
        ):
            preparing.write(packer, given, 0)

    runs, undos = [], []
    for number, entry in enumerate(model.entries):
        given_sizes = [s for s in entry.sdfg.symbols if not isinstance(s, Measured)]
        runs.append(_Writer(library, model.symbols, given_sizes, timed=True))
        undos.append(_Writer(library, model.symbols, entry.sdfg.symbols))
        runs[-1].write(entry.sdfg, buffers[number], 0)
        undos[-1].write_undo(entry.sdfg, buffers[number])
        runs[-1].needs |= undos[-1].needs
    return (
        _by_entry("docc_prepare", [preparing.finish()], int32),
        _by_entry("docc_prepare_workspace", [preparing.sizing()], int64),
        _by_entry("docc_run", [run.finish() for run in runs], int32),
        _by_entry("docc_undo", [undo.finish() for undo in undos], int32),
        _by_entry("docc_run_workspace", [run.sizing() for run in runs], int64),
    )


def _by_entry(name: str, bodies: Sequence[Body], result: DType) -> Function:
    """An entry point that runs one of the bodies, each of which returns."""
    if len(bodies) == 1:
        return bodies[0].function(name, [CALL], "entry", result)
    parts = [body.function(name, [CALL], "entry", result) for body in bodies]
    asked = intrinsic("docc_entry_of", CALL, dtype=int64)
    *others, last = (part.body for part in parts)
    cases = [loops.If(equal(asked, number), body) for number, body in enumerate(others)]
    callees = tuple(callee for part in parts for callee in part.callees)
    return replace(parts[0], body=(*cases, *last), callees=callees)


@dataclass
class _Library:
    """What all of its functions share."""

    scheduler: Scheduler
    on_launch: Callable[[Function, bool], None]
    entries: tuple[Function, ...] = ()
    kernels: dict[tuple[Task, bool], Kernel] = field(default_factory=dict)
    """Those of `docc_run` are its own, since a target may spend less effort on the others."""
    steps: list[Step] = field(default_factory=list)
    timers: Iterator[int] = field(default_factory=itertools.count)
    extern_buffers: dict[int, int] = field(default_factory=dict)


class _Writer:
    """Of one function that takes a call. It uses the symbols `own`, of all that a call has."""

    def __init__(
        self,
        library: _Library,
        symbols: Sequence[Symbol],
        own: Sequence[Symbol],
        timed: bool = False,
    ) -> None:
        self.library, self.symbols, self.own, self.timed = library, symbols, set(own), timed
        self.body = _reading_sizes(symbols, self.own)
        self.needs: dict[tuple[Size, Size], None] = {}
        """The bytes that some node needs for transients, and above those for each thread."""

    def finish(self) -> Body:
        self.body.add(loops.Return(0))
        return self.body

    def sizing(self) -> Body:
        """Gives the size of the workspace."""
        sizing = _reading_sizes(self.symbols, self.own)
        threads = sizing.let(intrinsic("docc_threads", CALL, dtype=int64), "threads")
        most = sizing.variable(index(0), "bytes")
        for top, scratch in _largest(self.needs):
            if (least := span(top + scratch)[0]) > _TOO_LARGE:
                raise OutOfMemoryError(f"cannot allocate {least} bytes for a workspace")
            if not isinstance(top + scratch, int):
                with sizing.when(as_float(top + scratch) > _TOO_LARGE):
                    sizing.add(loops.Return(_TOO_LARGE))
            sizing.assign(most, op("max", most, index(top) + threads * index(scratch)))
        sizing.add(loops.Return(most))
        return sizing

    def write(
        self, sdfg: SDFG, arguments: Mapping[str, Expr], base: Size, is_nested: bool = False
    ) -> None:
        """The transients of `sdfg` lie from `base` bytes into the workspace."""
        # An update is begun in the batch that saves what it will overwrite.
        counts = {memlets(undo.value)[0].container: n for n, undo in enumerate(sdfg.undo, 1)}
        waiting: list[Launch] = []
        # What first fills a container that reuses memory is a copy that moves nothing.
        unfilled = {c.name for c in sdfg.containers.values() if c.reuses}
        for node, frame in zip(sdfg.body, _frames(sdfg, arguments, base), strict=False):
            self.needs[frame.top, 0] = None
            if not isinstance(node, Map | Library):
                self._launch(waiting)
                waiting = []
                self._control(frame, node)
            elif is_nested and node.target.container in counts:
                continue  # A loop's state does not outlive the call, so nothing is to be undone.
            elif node.target.container in unfilled:
                unfilled.remove(node.target.container)
            else:
                waiting += self._launches(frame, [node])
                if node.target.container in counts:
                    self.body.call("docc_note_updates", CALL, counts[node.target.container])
        self._launch(waiting)

    def write_undo(self, sdfg: SDFG, arguments: Mapping[str, Expr]) -> None:
        """From the last update that was begun to the first. A fault stops none of them."""
        frames = _frames(sdfg, arguments, 0)[len(sdfg.body) :]
        for number in reversed(range(len(sdfg.undo))):
            with self.body.when(intrinsic("docc_updates", CALL, dtype=int64) > number):
                if launches := self._launches(frames[number], [sdfg.undo[number]]):
                    self._launch(launches, _LAST_FAULT)

    def _control(self, frame: _Frame, node: Extern | Native | Measure | Branch | Loop) -> None:
        def nested(which: int) -> None:
            inner, names = node.bindings[which]
            passed = zip(inner.arguments, names, strict=True)
            addresses = {c.name: frame.addresses[name] for c, name in passed}
            self.write(inner, addresses, frame.top, is_nested=True)

        def flag(name: str) -> Expr:
            return self.library.scheduler.flag(self.body, frame.addresses[name])

        match node:
            case Extern():
                buffers = [frame.addresses[name] for name in (*node.reads, *node.writes)]
                self.library.extern_buffers[node.index] = len(buffers)
                self._note(Step(frame.sdfg, node, None))
                self._check(
                    intrinsic("docc_extern", CALL, node.index, *buffers or [index(0)], dtype=int32)
                )
            case Native():
                buffers = [frame.addresses[name] for name in (*node.reads, *node.writes)]
                self._note(Step(frame.sdfg, node, None))
                timer, name = next(self.library.timers) if self.timed else -1, Handle(node.name, "")
                self._check(intrinsic("docc_native", CALL, timer, name, *buffers, dtype=int32))
            case Measure(symbol=symbol) if symbol:
                count = self.library.scheduler.count(self.body, frame.addresses[node.reads[0]])
                self.body.add(loops.Let(symbol, count))
                self.body.call("docc_set_size", CALL, self.symbols.index(symbol), symbol)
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
                    copies = zip(
                        frame.copies(node.stepped, node.state), node.step.outputs, strict=True
                    )
                    self._launch(self._launches(frame, [x for x, new in copies if not new.reuses]))

    def _launch(self, launches: Sequence[Launch], tolerated: int = 0) -> None:
        """A thread has the same scratch in all kernels of a batch, so it stays in its cache."""
        if not launches:
            return
        needs = _largest({(x.scratch, upper_bound(x.kernel.scratch)): None for x in launches})
        top, most = (reduce(larger, sizes) for sizes in zip(*needs, strict=True))
        self.needs[top, most] = None
        alike = [
            Launch(replace(x.kernel, scratch=most), x.arguments, top, x.timer)
            if x.kernel.scratch != 0
            else x
            for x in launches
        ]
        self._check(self.library.scheduler.launch(self.body, alike), tolerated)

    def _launches(self, frame: _Frame, nodes: Sequence[Map | Library]) -> list[Launch]:
        return [self._launch_of(frame, node) for node in nodes if 0 not in node.shape]

    def _launch_of(self, frame: _Frame, node: Map | Library) -> Launch:
        task, names, symbols = task_of(node, frame.sdfg.containers)
        kernels, key = self.library.kernels, (task, self.timed)
        if key not in kernels:
            kind = type(node.operation).__name__.lower() if isinstance(node, Library) else "map"
            kernel = self.library.scheduler.kernel(task, f"{kind}_{len(kernels)}")
            function = replace(kernel.function, comment=print_node(task.node))
            kernels[key] = replace(kernel, function=function)
        self.library.on_launch(kernels[key].function, self.timed)
        kernel = with_symbols(kernels[key], dict(zip(task.symbols, symbols, strict=True)))
        self._note(Step(frame.sdfg, node, kernel.function))
        arguments: tuple[Expr | Symbol, ...] = (*(frame.addresses[n] for n in names), *symbols)
        return Launch(
            kernel, arguments, frame.top, next(self.library.timers) if self.timed else None
        )

    def _note(self, step: Step) -> None:
        if self.timed:
            self.library.steps.append(step)

    def _check(self, call: Expr, tolerated: int = 0) -> None:
        status = self.body.let(call, "status")
        with self.body.when(status > tolerated if tolerated else op("ne", status, 0)):
            self.body.add(loops.Return(status))


def _largest(needs: Iterable[tuple[Size, Size]]) -> list[tuple[Size, Size]]:
    """Without those that are certain to fit into another."""
    kept: list[tuple[Size, Size]] = []
    for need in sorted(needs, key=lambda need: [-hint(size) for size in need]):
        if not any(all(map(at_most, need, other)) for other in kept[:_COMPARED]):
            kept.append(need)
    return kept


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


def _frames(sdfg: SDFG, arguments: Mapping[str, Expr], base: Size) -> list[_Frame]:
    """One for each node of the body, and then of `undo`."""
    assert sdfg.memory is not None
    addresses = dict(arguments)
    for name, offset in sdfg.memory.offsets.items():
        addresses[name] = intrinsic("docc_transient", CALL, base + offset)
    addresses |= {c.name: arguments[c.reuses] for c in sdfg.containers.values() if c.reuses}
    return [_Frame(sdfg, addresses, base + top) for top in sdfg.memory.tops]
