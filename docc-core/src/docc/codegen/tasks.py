"""A node as a target's scheduler sees it: flat buffers and symbols, numbered in order.

Nodes that differ only in the names of those give equal tasks, and so share one kernel.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, TypeVar

from docc.codegen.body import Body
from docc.codegen.loops import Function, Pointer
from docc.passes.usage import symbols_of
from docc.schedule.stores import after_epilogue
from docc.sdfg.nodes import Container, Library, Map
from docc.sdfg.scalar import Expr, Memlet, may_fault, memlet
from docc.sdfg.symbolic import Size, Symbol
from docc.sdfg.terms import Term, Visit, rewrite, substitute

T = TypeVar("T")


@dataclass(frozen=True)
class Task:
    node: Map | Library
    """Each memlet has one index, its offset."""
    buffers: tuple[Pointer, ...]
    """The one that is written, then those that are read."""
    symbols: tuple[Symbol, ...] = field(compare=False)

    @property
    def may_fault(self) -> bool:
        """If so, the kernel needs the variable `fault` of `docc_math.h`."""
        return may_fault(*self.node.expressions)

    def body(self) -> Body:
        return Body(read_only=[pointer.buffer for pointer in self.buffers[1:]])


@dataclass(frozen=True)
class Kernel:
    """Its sizes are in the task's symbols. In a launch they are in those of the graph."""

    function: Function
    scratch: Size = 0
    """The bytes of workspace that each thread needs."""
    parallel: bool = True


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: tuple[Expr | Symbol, ...]
    """The values of the task's buffers, then its symbols."""
    scratch: Size
    """Where in the workspace the scratch of the first thread starts."""
    timer: int | None
    """Its place in `docc_call.seconds`."""


def task_of(
    node: Map | Library, containers: Mapping[str, Container]
) -> tuple[Task, list[str], tuple[Symbol, ...]]:
    """The task, the container behind each of its buffers, and the symbol behind each of its own."""
    names = [*node.writes, *node.reads]
    renamed = {name: f"in{n}" if n else "out" for n, name in enumerate(names)}

    def flatten(term: Term, visit: Visit) -> Expr | None:
        if not isinstance(term, Memlet):
            return None
        offset = containers[term.container].offset(map(visit, term.indices))
        return memlet(renamed[term.container], [offset], term.dtype, visit(term.guard))

    flat = node.rewritten(lambda term: rewrite(term, flatten))
    buffers = tuple(Pointer(renamed[name], 0, containers[name].dtype) for name in names)
    symbols = symbols_of(flat)
    own = {s: Symbol(f"n{n}", s.low, s.high, s.multiple_of, s.hint) for n, s in enumerate(symbols)}
    return Task(with_symbols(flat, own), buffers, tuple(own.values())), names, symbols


def with_symbols(record: T, symbols: Mapping[Symbol, Symbol]) -> T:
    """A node or a kernel with other symbols in all its sizes. A function keeps its own."""

    def visit(value: Any) -> Any:
        if isinstance(value, Term):
            return substitute(value, symbols)
        if isinstance(value, tuple):
            return tuple(map(visit, value))
        if is_dataclass(value) and not isinstance(value, Function | type):
            return replace(value, **{f.name: visit(getattr(value, f.name)) for f in fields(value)})
        return value

    return visit(record) if symbols else record


def write_result(body: Body, node: Library, at: Sequence[Size], result: Expr) -> None:
    """Apply the node's epilogue to one element of its operation's result, and store that."""
    body.store(*after_epilogue(node, at, result))
