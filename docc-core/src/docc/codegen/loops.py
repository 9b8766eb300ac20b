"""The loop IR: how a program computes.

    Function  = name, parameters, body: Statement*, result
    Statement = For(axis, start, stop, kind, body)      kind: "serial", "simd", "rolled", ...
              | Repeat(body) | Break() | Return(value)
              | If(condition, then, otherwise)
              | Let(name, value) | Assign(variable, value)
              | Array(pointer, count, space)            uninitialised local storage
              | Store(memlet, value)
              | Do(intrinsic)
    Expr      = the scalar expressions of the SDFG, without Reduce and Lookup, and with vector types
              | Pointer(buffer, offset) | Handle(name, type) | Intrinsic(name, arguments)

A memlet has one index here: the offset from the start of its buffer, in scalar elements.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from docc.sdfg.dtypes import DType, uint64
from docc.sdfg.scalar import TRUE, Expr, Memlet, Op, Var
from docc.sdfg.symbolic import Axis, Size, Symbol
from docc.sdfg.terms import Visit


@dataclass(frozen=True, eq=False, repr=False)
class Pointer(Expr):
    """The address of an element. `dtype` is that of the elements."""

    buffer: str
    offset: Size
    dtype: DType

    @property
    def parts(self) -> tuple[Size]:
        return (self.offset,)

    def rebuilt(self, visit: Visit) -> Pointer:
        return Pointer(self.buffer, visit(self.offset), self.dtype)

    def moved(self, elements: Size) -> Pointer:
        return Pointer(self.buffer, self.offset + elements, self.dtype)

    def at(self, offset: Size, lanes: int = 1) -> Memlet:
        """One element, or a vector of those from there on. It need not be aligned."""
        return Memlet(self.buffer, (self.offset + offset,), self.dtype.vector(lanes), TRUE)

    def __str__(self) -> str:
        return f"&{self.buffer}[{self.offset}]"


def address_of(access: Expr) -> Pointer:
    assert isinstance(access, Memlet) and access.guard is TRUE, f"{access} has no address"
    return Pointer(access.container, access.indices[0], access.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Handle(Expr):
    """A value that only intrinsics look into. `type` is its name in the runtime's headers."""

    name: str
    type: str
    dtype = uint64

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Intrinsic(Expr):
    """A call, to a function of the loop IR or of the runtime. It is never moved or shared."""

    name: str
    arguments: tuple[Any, ...]
    dtype: DType

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.arguments

    def rebuilt(self, visit: Visit) -> Intrinsic:
        return Intrinsic(self.name, tuple(map(visit, self.arguments)), self.dtype)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.arguments))})"


def intrinsic(name: str, *arguments: Expr | Size, dtype: DType = uint64) -> Intrinsic:
    return Intrinsic(name, arguments, dtype)


def splat(value: Expr, lanes: int) -> Expr:
    return Op("splat", (value,), value.dtype.vector(lanes))


Name: TypeAlias = Var | Axis | Symbol | Pointer | Handle
Block: TypeAlias = "tuple[Statement, ...]"


@dataclass(frozen=True)
class For:
    """The iterations of a "simd" loop are independent. A "paired" one is that, two vectors at once.

    The dialect knows how to say each kind.
    """

    axis: Axis
    start: Size
    stop: Size
    kind: str
    body: Block
    step: Size = 1


@dataclass(frozen=True)
class Repeat:
    body: Block


@dataclass(frozen=True)
class Break:
    pass


@dataclass(frozen=True)
class Return:
    value: Expr | Size


@dataclass(frozen=True)
class If:
    condition: Expr
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Let:
    name: Name
    value: Expr | Size


@dataclass(frozen=True)
class Assign:
    variable: Var
    value: Expr


@dataclass(frozen=True)
class Array:
    pointer: Pointer
    count: int
    space: str = "local"


@dataclass(frozen=True)
class Store:
    target: Memlet
    value: Expr


@dataclass(frozen=True)
class Do:
    call: Intrinsic


Statement: TypeAlias = For | Repeat | Break | Return | If | Let | Assign | Array | Store | Do


@dataclass(frozen=True, eq=False)
class Function:
    """Functions of one name are equal. Pointer parameters overlap only where neither is written."""

    name: str
    parameters: tuple[Name, ...]
    body: Block
    kind: str
    """Such as "entry", "kernel" or "routine": the dialect has qualifiers for each."""
    result: DType | None = None
    callees: tuple[Function, ...] = ()
    comment: str = ""


def needs(block: Block) -> tuple[Name, ...]:
    """The names that a block uses and does not define, in the order of their first use."""
    used: dict[Name, None] = {}
    defined: set[Name] = set()

    def visit(part: Any) -> None:
        match part:
            case Let(name) | For(name) | Array(name):
                defined.add(name)
            case Pointer(buffer, _, dtype) | Memlet(buffer, _, dtype):
                used[Pointer(buffer, 0, dtype.vector(1))] = None
            case Var() | Axis() | Symbol() | Handle():
                used[part] = None
                return
        inner = vars(part).values() if isinstance(part, Statement) else getattr(part, "parts", ())
        for each in part if isinstance(part, tuple) else inner:
            visit(each)

    visit(block)
    return tuple(name for name in used if name not in defined)


def with_callees(functions: Iterable[Function]) -> list[Function]:
    """Each function once, after all that it calls."""
    found: dict[str, Function] = {}

    def add(function: Function) -> None:
        if function.name not in found:
            for callee in function.callees:
                add(callee)
            found[function.name] = function

    for function in functions:
        add(function)
    return list(found.values())
