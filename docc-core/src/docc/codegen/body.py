"""Writes the body of a loop IR function, statement by statement.

Expressions may be those of the SDFG. Each part of one is computed once, and outside all the loops
on which it does not depend: that is how the stages of a map come to run once per row.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from docc.codegen import loops
from docc.codegen.loops import (
    Block,
    Function,
    Handle,
    Intrinsic,
    Name,
    Pointer,
    Statement,
    intrinsic,
)
from docc.codegen.printer import C, print_function
from docc.sdfg.dtypes import DType, int64
from docc.sdfg.primitives import FAULTING
from docc.sdfg.scalar import (
    TRUE,
    Const,
    Expr,
    Index,
    Lookup,
    Memlet,
    Op,
    Reduce,
    Var,
    all_of,
    memlet,
    op,
)
from docc.sdfg.symbolic import Axis, Size, Sym
from docc.sdfg.terms import Term, substitute, walk

N = TypeVar("N", bound=Name)

_PINNED = 1_000_000
"""The depth of what may change from one statement to the next, and so stays where it is."""
_LONGEST_LINE = 8
"""In operators. Anything longer is cut into named parts, for readers and for C parsers."""


@dataclass
class _Scope:
    statements: list[Statement] = field(default_factory=list)
    known: dict[Term, Any] = field(default_factory=dict)
    conditional: bool = False


def reduce_in_order(body: Body, stage: Reduce) -> Expr:
    total = body.variable(stage.identity, "total")
    with body.loops(axis.extent for axis in stage.axes) as at:
        term = substitute(stage.body, dict(zip(stage.axes, at, strict=True)))
        body.assign(total, op(stage.name, total, term))
    return total


class Body:
    """`read_only` names the buffers whose elements may be loaded early, or once for two uses."""

    def __init__(self, read_only: Iterable[str] = ()) -> None:
        self.reduce: Callable[[Body, Reduce], Expr] = reduce_in_order
        """Writes the loops of a reduction."""
        self._read_only = set(read_only)
        self._scopes = [_Scope()]
        self._depths: dict[Term, int] = {}
        self._names: Counter[str] = Counter()
        self._callees: dict[str, Function] = {}

    def function(
        self, name: str, parameters: Iterable[Name], kind: str, result: DType | None = None
    ) -> Function:
        (scope,) = self._scopes
        callees = tuple(self._callees.values())
        return Function(name, tuple(parameters), tuple(scope.statements), kind, result, callees)

    def add(self, statement: Statement) -> None:
        self._scopes[-1].statements.append(statement)

    # Control flow

    @contextmanager
    def loop(
        self,
        extent: Size,
        kind: str = "serial",
        name: str = "i",
        *,
        start: Size = 0,
        stop: Size | None = None,
        step: Size = 1,
    ) -> Iterator[Size]:
        """From `start` to before `stop`. The index is known to lie below `extent`."""
        stop = extent if stop is None else stop
        if (start, stop) == (0, 1):
            with self._nested() as scope:
                yield 0
            self._scopes[-1].statements += scope.statements
            return
        axis = Axis(self._fresh(name), extent)
        with self._nested() as scope:
            self._declare(axis)
            yield axis
        self.add(loops.For(axis, start, stop, kind, tuple(scope.statements), step))

    @contextmanager
    def loops(self, extents: Iterable[Size]) -> Iterator[list[Size]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(extent)) for extent in extents]

    def repeat(self) -> AbstractContextManager[None]:
        return self._compound(loops.Repeat)

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        if condition is TRUE:
            return nullcontext()
        (lowered,) = self.lower(condition)
        return self._compound(lambda block: loops.If(lowered, block))

    def otherwise(self) -> AbstractContextManager[None]:
        """Directly after a `when`."""
        last = self._scopes[-1].statements.pop()
        assert isinstance(last, loops.If)
        return self._compound(lambda block: replace(last, otherwise=block))

    @contextmanager
    def apart(self, name: str) -> Iterator[None]:
        """The block becomes a function, which is compiled once for all that have an equal one.

        It must assign to no variable from outside, and use each buffer with its own type.
        """
        with self._nested(conditional=True) as scope:
            yield
        block, callees = tuple(scope.statements), tuple(self._callees.values())
        function = Function(name, loops.needs(block), block, "part", None, callees)
        digest = hashlib.sha256(print_function(function, C).encode()).hexdigest()[:16]
        self.call(replace(function, name=f"{name}_{digest}"), *function.parameters)

    # Values and storage

    def let(self, value: Expr, name: str = "v") -> Var:
        """The value as it is at this point."""
        return self._bind(Var(self._fresh(name), value.dtype), *self.lower(value))

    def size(self, value: Size | Expr, below: Size, name: str) -> Size:
        """Name an integer that is known to lie in 0 to `below - 1`."""
        if isinstance(value, int | Axis):
            return value
        return self._bind(Axis(self._fresh(name), below), *self.lower(value))

    def pointer(self, address: Expr, dtype: DType, name: str) -> Pointer:
        return self._bind(Pointer(self._fresh(name), 0, dtype), *self.lower(address))

    def variable(self, value: Expr, name: str) -> Var:
        variable = self.let(value, name)
        self._depths[variable] = _PINNED
        return variable

    def assign(self, variable: Var, value: Expr) -> None:
        self.add(loops.Assign(variable, *self.lower(value)))

    def array(self, dtype: DType, count: int, name: str, space: str = "local") -> Pointer:
        pointer = Pointer(self._fresh(name), 0, dtype)
        self.add(loops.Array(pointer, count, space))
        return pointer

    def store(self, target: Memlet, value: Expr) -> None:
        """Nothing is written where the target's guard is false."""
        guard, offset, value = self.lower(target.guard, *target.indices, value)
        store = loops.Store(Memlet(target.container, (offset,), target.dtype, TRUE), value)
        if guard is TRUE:
            self.add(store)
        elif not isinstance(guard, Const):
            self.add(loops.If(guard, (store,)))

    def call(self, callee: Function | str, *arguments: Expr | Size) -> None:
        name = callee if isinstance(callee, str) else self.reference(callee).name
        self.add(loops.Do(intrinsic(name, *self.lower(*arguments))))

    def reference(self, function: Function) -> Handle:
        self._callees[function.name] = function
        return Handle(function.name, "")

    # Expressions

    def lower(self, *roots: Any) -> list[Any]:
        """Write whatever must come before these expressions, and give what is left of them."""
        terms = [*walk(*roots)]
        if not any(isinstance(term, (Op, Memlet, Reduce, Lookup)) for term in terms):
            return [*roots]
        uses = Counter([*roots, *(part for term in terms for part in term.parts)])
        done: dict[Term, Any] = {}
        lengths: dict[Term, int] = {}

        def visit(term: Any) -> Any:
            if not isinstance(term, Term) or not term.parts or isinstance(term, Axis):
                return term
            if term not in done:
                done[term] = place(term)
            return done[term]

        def place(term: Term) -> Any:
            for scope in self._scopes:
                if term in scope.known:
                    return scope.known[term]
            depth = self._home(term)
            hoisted = depth < len(self._scopes) - 1
            with self._back_at(depth) if hoisted else nullcontext():
                value = self._compute(term, visit)
                lengths[value] = 1 + sum(lengths.get(part, 0) for part in _operands(value))
                named = hoisted or uses[term] > 1 or lengths[value] > _LONGEST_LINE
                if named and isinstance(value, Op | Memlet):
                    value = self._bind(Var(self._fresh("v"), value.dtype), value)
                if isinstance(value, Var | Axis) and self._depth(term) < _PINNED:
                    self._scopes[-1].known[term] = value
            return value

        return [visit(root) for root in roots]

    def _compute(self, term: Term, visit: Callable[[Any], Any]) -> Any:
        match term:
            case Reduce():
                total = self.reduce(self, term)
                return total if isinstance(total, Const) else self.let(total, term.name)
            case Lookup():
                checked = intrinsic("docc_checked", visit(term.value), term.extent, dtype=int64)
                return self._bind(Axis(self._fresh("at"), term.extent), checked)
            case Memlet():
                # A failed lookup goes on with index 0, which an empty dimension does not have.
                extents = [t.extent for t in walk(*term.indices) if isinstance(t, Lookup)]
                guard = term.guard & all_of(op("lt", 0, extent) for extent in extents)
                indices = [visit(i) for i in term.indices]  # Checked even if nothing is loaded.
                return memlet(term.container, indices, term.dtype, visit(guard))
            case Op() if term.name in FAULTING:
                dividend, divisor = map(visit, term.operands)
                if not isinstance(divisor, Const) or divisor.value == 0:
                    checked = intrinsic("docc_divisor", divisor, dtype=divisor.dtype)
                    divisor = self._bind(Var(self._fresh("divisor"), divisor.dtype), checked)
                return op(term.name, dividend, divisor)
        return term.rebuilt(visit) if any(visit(p) is not p for p in term.parts) else term

    def _depth(self, term: Any) -> int:
        """The innermost scope that defines something on which the term depends."""
        if not isinstance(term, Term):
            return 0
        if term not in self._depths:
            changes = isinstance(term, Memlet) and term.container not in self._read_only
            pinned = changes or isinstance(term, Intrinsic | Pointer)
            parts = () if isinstance(term, Axis) else term.parts
            self._depths[term] = _PINNED if pinned else max(map(self._depth, parts), default=0)
        return self._depths[term]

    def _home(self, term: Term) -> int:
        """Nothing leaves a conditional block, which may be all that keeps a load in bounds."""
        depth, home = self._depth(term), len(self._scopes) - 1
        while home > depth and not self._scopes[home].conditional:
            home -= 1
        return home

    # Scopes

    def _fresh(self, name: str) -> str:
        self._names[name] += 1
        return f"{name}_{self._names[name]}"

    def _declare(self, name: Term) -> None:
        self._depths[name] = len(self._scopes) - 1

    def _bind(self, name: N, value: Expr | Size) -> N:
        self.add(loops.Let(name, value))
        if not isinstance(name, Pointer):
            self._declare(name)
        return name

    @contextmanager
    def _nested(self, conditional: bool = False) -> Iterator[_Scope]:
        self._scopes.append(_Scope(conditional=conditional))
        yield self._scopes[-1]
        self._scopes.pop()

    @contextmanager
    def _compound(self, statement: Callable[[Block], Statement]) -> Iterator[None]:
        with self._nested(conditional=True) as scope:
            yield
        self.add(statement(tuple(scope.statements)))

    @contextmanager
    def _back_at(self, depth: int) -> Iterator[None]:
        """An open loop joins its parent only when it closes, so what is added now comes first."""
        inner = self._scopes[depth + 1 :]
        del self._scopes[depth + 1 :]
        yield
        self._scopes += inner


def _operands(value: Any) -> Sequence[Any]:
    return () if isinstance(value, int | Sym | Index) else value.parts
