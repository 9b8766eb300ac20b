"""Traces some programs as one graph, compiles it once, and compares every stage with eager mode."""

import itertools
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from docc.compiler import Options, compile_sdfg
from docc.compiler.driver import optimise
from docc.passes.implement import cheapest
from docc.plugins import find_target, hookimpl
from docc.plugins.registry import registry
from docc.pytorch.lowerings import decompositions, whole_operators
from docc.pytorch.translate.importer import import_graph
from docc.sdfg import Library, interpret, verify
from docc.testing import execute
from docc.testing.gpu import StandIn

from .oracle import Oracle

THREADS = 1, 2, 5


@dataclass(frozen=True)
class Setting:
    target: str = "openmp"
    math: str = "fast"
    native: bool = True
    """Whether to compile and run the target's code, or only to interpret after its passes."""


class Batch:
    def __init__(self, programs, setting):
        self.setting, self.fast = setting, setting.math == "fast"
        self.imported, self.programs = _imported(programs)
        self.sdfg = self.imported.sdfg
        self.rounds = [_Round(self, number) for number in range(2)]
        names = (container.name for container in self.sdfg.outputs)
        self.outputs = [list(itertools.islice(names, len(p.outputs))) for p in self.programs]
        self.faults, self.counts, self.errors = {}, Counter(), []
        self._interpreted = {}

    def check(self):
        """The first fault of each program that has one, by its position."""
        target = find_target(self.setting.target)
        self.after_pass("import", self.sdfg)
        self.counts["interpreter, after import and after each pass"] += len(self.programs)
        for oracle in (oracle for each in self.rounds for oracle in each.oracles):
            for name in oracle.program.outputs:
                how = "exactly" if name in oracle.exact else "within a bound"
                self.counts[f"results compared {'by shape' if name in oracle.open else how}"] += 1
        if not self.setting.native:
            optimise(self.sdfg, target, self.fast, cheapest, self.after_pass)
            return self.faults
        with nullcontext() if target.device == "cpu" else StandIn(target).installed():
            compiled, passes = _compiled(self.sdfg, target, self.setting.math)
            for name, sdfg in passes:
                self.after_pass(name, sdfg)
            for threads in THREADS if target.device == "cpu" else [1]:
                for each in self.rounds:
                    results = execute(self.sdfg, compiled, each.arrays, each.sizes, threads)
                    for position in range(len(self.programs)):
                        self.judge(f"native code on {threads} threads", each, position, results)
                    if threads == 1 and each.number == 0 and target.device == "cpu":
                        self.measure(results)
        self.counts[f"native code for {self.setting.target}, {self.setting.math}"] += len(
            self.programs
        )
        nodes = (node for _, sdfg in passes[-1:] for node in sdfg.body if isinstance(node, Library))
        self.counts.update(f"kernels of the kind {type(node.operation).__name__}" for node in nodes)
        return self.faults

    def after_pass(self, name, sdfg, seconds=0):
        verify(sdfg)
        for position, outputs in enumerate(self.outputs):
            body = _needed(sdfg, outputs)
            if position in self.faults or body == self._interpreted.get(position):
                continue
            self._interpreted[position] = body
            self.counts["graphs interpreted"] += 1
            for each in self.rounds:
                results = interpret(replace(sdfg, body=body), each.arrays, each.sizes)
                self.judge(f"the interpreter after {name}", each, position, results)

    def judge(self, stage, each, position, results):
        start, oracle = sum(map(len, self.outputs[:position])), each.oracles[position]
        for name, got in zip(self.programs[position].outputs, results[start:], strict=False):
            if fault := oracle.fault(name, got):
                self.faults.setdefault(position, f"{stage}, feed {each.number}: {fault}")

    def measure(self, results):
        """Keep each rounded output's error, and eager's, as parts of its largest element."""
        oracles = self.rounds[0].oracles
        outputs = ((oracle, name) for oracle in oracles for name in oracle.program.outputs)
        for (oracle, name), got in zip(outputs, results, strict=True):
            if (bound := oracle.bounds.get(name)) and (
                largest := np.abs(bound.truth).max(initial=0)
            ):
                errors = bound.error(got), bound.eager_error, bound.allowed
                key = self.setting.math, oracle.coarsest(name)
                self.errors.append((*key, *(float(error / largest) for error in errors)))


class _Round:
    """One feed of each program."""

    def __init__(self, batch, number):
        self.number = number
        self.oracles = [Oracle(p, p.feeds[number], batch.fast) for p in batch.programs]
        arguments = [oracle.eager[x.name] for oracle in self.oracles for x in oracle.program.inputs]
        self.sizes = {symbol: read(arguments) for symbol, read in batch.imported.symbols.items()}
        slots = batch.imported.host.start(arguments)
        pairs = zip(batch.sdfg.inputs, batch.imported.host.inputs, strict=True)
        self.arrays = [_array(slots[slot.index], container.dtype) for container, slot in pairs]


def _array(x, dtype):
    return np.asarray((x.float() if x.dtype is torch.bfloat16 else x).numpy(), dtype.numpy)


def _needed(sdfg, outputs):
    names, body = set(outputs), []
    for node in reversed(sdfg.body):
        if names.intersection(node.writes):
            names.update(node.reads)
            body.append(node)
    return tuple(reversed(body))


def _compiled(sdfg, target, math):
    """Also gives the name and the result of each pass."""
    passes = []

    class Observer:
        @hookimpl
        def docc_after_pass(self, name, sdfg):
            passes.append((name, sdfg))

    registry().manager.register(observer := Observer())
    try:
        return compile_sdfg(sdfg, target, Options(math)), passes
    finally:
        registry().manager.unregister(observer)


def _imported(programs):
    """Also gives the programs, with a second size only where the graph's guards allow it."""

    def function(*arguments):
        remaining = iter(arguments)
        values = [p.values([next(remaining) for _ in p.inputs]) for p in programs]
        return [
            known[name] for p, known in zip(programs, values, strict=True) for name in p.outputs
        ]

    def symbol(program):
        size, source = program.feeds[0].size, ConstantSource(f"n{program.seed}")
        if size < 0:
            return size
        created = shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
        return shapes.create_symintnode(created, hint=size)

    shapes = ShapeEnv()
    sizes = list(map(symbol, programs))
    symbols = [size.node.expr if isinstance(size, torch.SymInt) else None for size in sizes]
    with FakeTensorMode(shape_env=shapes), enable_python_dispatcher(), whole_operators():
        arguments = [x.empty(n) for p, n in zip(programs, sizes, strict=True) for x in p.inputs]
        module = make_fx(torch.func.functionalize(function), decompositions())(*arguments)
        # Some operators, such as circular padding, change tensors inside.
        if any(node.is_impure() and node.op == "call_function" for node in module.graph.nodes):
            module = make_fx(torch.func.functionalize(module), decompositions())(*arguments)
    module.graph.eliminate_dead_code()
    inputs = enumerate(x for program in programs for x in program.inputs)
    imported = import_graph(
        module, parameters={n for n, x in inputs if x.constant}, standalone=True
    )

    def guarded(program, symbol):
        first, second = program.feeds
        guards = (guard.expr for guard in shapes.guards if symbol in guard.expr.free_symbols)
        if all(guard.subs(symbol, second.size) for guard in guards):
            return program
        return replace(program, feeds=(first, replace(second, size=first.size)))

    return imported, list(map(guarded, programs, symbols))
