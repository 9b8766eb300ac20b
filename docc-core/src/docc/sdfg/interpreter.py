"""What an SDFG means, in NumPy. Passes and targets are tested against this.

Each axis is an `arange` along a dimension of its own, so a tasklet is evaluated for all elements
at once by broadcasting. Layouts play no part.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from docc.errors import DivisionByZeroError, GraphError, OutOfRangeError
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import (
    SDFG,
    Branch,
    Container,
    Extern,
    Library,
    Loop,
    Map,
    Measure,
    Native,
    Node,
)
from docc.sdfg.primitives import FAULTING, PRIMITIVES, Array, convert
from docc.sdfg.scalar import Const, Expr, Index, Lookup, Memlet, Op, Reduce
from docc.sdfg.symbolic import Axis, Sym, Symbol, evaluate

Externs = Callable[[int, list[Array]], Sequence[Array]]

_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def interpret(
    sdfg: SDFG,
    inputs: Sequence[Array],
    sizes: Mapping[Symbol, int] | None = None,
    externs: Externs | None = None,
) -> list[Array]:
    """The outputs for these inputs and parameters, in the order of their declaration."""
    machine = _Machine(Graph.refilling(sdfg), dict(sizes or {}), externs)
    for container, array in zip(sdfg.inputs, inputs, strict=True):
        expected = (container.dtype.numpy, machine.shape_of(container))
        if (array.dtype, array.shape) != expected:
            raise GraphError(f"{container.name} is {expected}, but got {array.dtype, array.shape}")
        machine.arrays[container.name] = array
    for packer in sdfg.packers:
        sources = [machine.arrays[container.name] for container in packer.inputs]
        (machine.arrays[packer.outputs[0].name],) = interpret(packer, sources)
    with np.errstate(all="ignore"):
        for node in sdfg.body:
            machine.run(node)
    return [machine.array(container.name) for container in sdfg.outputs]


def value_of(formula: Expr, sizes: Mapping[Symbol, Array]) -> Array:
    """Of an expression that reads no container, for many values of its symbols at once."""
    with np.errstate(all="ignore"):
        return np.asarray(_Scope(_Machine(Graph(""), {}, None), dict(sizes), ()).value(formula))


class _Machine:
    def __init__(self, graph: Graph, sizes: dict[Symbol, int], externs: Externs | None) -> None:
        self.graph, self.sizes, self.externs = graph, sizes, externs
        self.arrays: dict[str, Array] = {}

    def shape_of(self, container: Container) -> tuple[int, ...]:
        return tuple(evaluate(extent, self.sizes) for extent in container.shape)

    def array(self, name: str) -> Array:
        if name not in self.arrays:
            container = self.graph.containers[name]
            self.arrays[name] = np.zeros(self.shape_of(container), container.dtype.numpy)
        return self.arrays[name]

    def run(self, node: Node) -> None:
        inputs = [self.array(name) for name in node.reads]
        results: Sequence[Array] = ()
        match node:
            case Map():
                self._map(node)
            case Library():
                expansion: list[Node] = []
                self.graph.body = expansion
                self.graph.expand(node)
                for part in expansion:
                    self.run(part)
            case Extern():
                if self.externs is None:
                    raise GraphError(f"the interpreter was given no way to call {node.name}")
                results = self.externs(node.index, inputs)
            case Native():
                raise GraphError(f"the interpreter cannot run the C function {node.name}")
            case Measure(symbol=symbol) if symbol:
                self.sizes[symbol] = int(inputs[0])
            case Branch():
                results = self._nested(node.then if inputs[0] else node.otherwise, inputs[1:])
            case Loop():
                results, rest = inputs[: len(node.state)], inputs[len(node.state) :]
                while self._nested(node.condition, [*results, *rest])[0]:
                    results = self._nested(node.step, [*results, *rest])
        self.arrays.update(zip(node.writes, results, strict=False))

    def _nested(self, sdfg: SDFG, inputs: Sequence[Array]) -> list[Array]:
        return interpret(sdfg, inputs, self.sizes, self.externs)

    def _map(self, node: Map) -> None:
        scope = _Scope(self, dict(self.sizes), ()).inside(node.axes)
        if 0 in scope.shape:
            return
        wanted = np.broadcast_to(scope.value(node.target.guard), scope.shape)
        values, *indices = (
            np.broadcast_to(scope.value(term), scope.shape)[wanted]
            for term in (node.value, *node.target.indices)
        )
        # The leading dimension lets a container of no dimensions be indexed like the others.
        target, where = (
            self.array(node.target.container)[None],
            (np.zeros(len(values), int), *indices),
        )
        if node.update in _COMBINE:
            _COMBINE[node.update].at(target, where, values)
        else:
            target[where] = values


class _Scope:
    """The values of terms at every point of a grid. Inner axes add dimensions at the front."""

    def __init__(self, machine: _Machine, bound: dict[Any, Any], shape: tuple[int, ...]) -> None:
        self.machine, self.bound, self.shape = machine, bound, shape
        self.known = dict(bound)

    def inside(self, axes: Sequence[Axis]) -> _Scope:
        bound, shape = dict(self.bound), self.shape
        for axis in reversed(axes):
            extent = max(self.value(axis.extent), 0)
            bound[axis] = np.arange(extent).reshape(extent, *[1] * len(shape))
            shape = (extent, *shape)
        return _Scope(self.machine, bound, shape)

    def value(self, term: Any) -> Any:
        if isinstance(term, int):
            return term
        if term not in self.known:
            self.known[term] = self._compute(term)
        return self.known[term]

    def _compute(self, term: Any) -> Any:
        match term:
            case Const():
                return np.array(term.value, term.dtype.numpy)
            case Index():
                return np.asarray(self.value(term.size), np.int64)
            case Lookup():
                positions = self.value(term.value)
                if np.any((positions < 0) | (positions >= self.value(term.extent))):
                    raise OutOfRangeError("index out of range")
                return positions
            case Sym():
                return term.compute(self.value)
            case Memlet():
                return self._read(term)
            case Op():
                return np.asarray(self._apply(term, *map(self.value, term.operands)))
            case Reduce():
                return self._reduce(term)
        raise GraphError(f"{term} has no value here")

    def _read(self, access: Memlet) -> Array:
        array = self.machine.array(access.container)
        wanted, *indices = np.broadcast_arrays(*map(self.value, (access.guard, *access.indices)))
        result = np.zeros(wanted.shape, array.dtype)
        if 0 in self.shape:
            return result
        indices = [positions[wanted] for positions in indices]
        for positions, extent in zip(indices, array.shape, strict=True):
            if np.any((positions < 0) | (positions >= extent)):
                raise GraphError(f"{access} lies outside {list(array.shape)}")
        result[wanted] = array[tuple(indices)]
        # Any byte but 0 is true, which not all of NumPy's functions allow for.
        return np.asarray(result.view(np.uint8) != 0) if result.dtype == bool else result

    def _apply(self, term: Op, *operands: Array) -> Any:
        if term.name in FAULTING and np.any(operands[1] == 0):
            raise DivisionByZeroError("integer division by zero")
        match term.name:
            case "select":
                return np.where(*operands)
            case "cast" | "narrow":
                return convert(operands[0], term.dtype)
            case "bitcast":
                return operands[0].view(term.dtype.numpy)
        return PRIMITIVES[term.name].meaning(*operands)

    def _reduce(self, stage: Reduce) -> Array:
        inner, count = self.inside(stage.axes), len(stage.axes)
        body = inner.value(stage.body)
        body = body * np.ones((*inner.shape[:count], *[1] * len(self.shape)), body.dtype)
        # NumPy adds one term after another along these axes, so the sum needs bits to spare.
        wider = np.longdouble if body.dtype == np.float64 else np.float64
        exact = wider if stage.dtype.is_float else body.dtype
        combined = _COMBINE[stage.name].reduce(
            body, axis=tuple(range(count)), dtype=exact, initial=stage.identity.value
        )
        return np.asarray(combined).astype(body.dtype)
