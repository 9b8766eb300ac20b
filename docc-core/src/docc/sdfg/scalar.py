"""Typed scalar expressions: what a tasklet computes for one element.

    Expr = Const(value)
         | Index(size)                          a symbolic integer, as an int64
         | Memlet(container, indices, guard)    one element; zero where the guard is false
         | Op(primitive, operands)              see `primitives.py`
         | Reduce(primitive, axes, body)        one stage of a map
         | Var(name)                            a library node's result, or a local of the loop IR

Every operand is evaluated, also the one that `select` drops. Only a memlet's guard keeps an access
from happening.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from docc.errors import GraphError
from docc.sdfg.dtypes import DType, boolean, float64, int64
from docc.sdfg.primitives import COMPARISONS, FAULTING, PRIMITIVES, convert
from docc.sdfg.symbolic import Atom, Axis, Size, Span, Sym, at_most, span
from docc.sdfg.terms import Term, Visit, free, remembered, rewrite, substitute, walk

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Expr | Sym | Number"


class Expr(Term):
    """Python's operators build expressions, except `==`, which is identity: use `equal`."""

    dtype: DType

    def __add__(self, other: Operand) -> Expr:
        return op("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return op("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return op("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return op("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return op("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return op("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return op("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return op("div", other, self)

    def __neg__(self) -> Expr:
        return op("neg", self)

    def __and__(self, other: Operand) -> Expr:
        return op("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return op("or", self, other)

    def __invert__(self) -> Expr:
        return op("not", self)

    def __lt__(self, other: Operand) -> Expr:
        return op("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return op("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return op("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return op("le", other, self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until it runs; use select()")

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    """The value is kept as text, which tells -0.0 from 0.0 and lets NaN equal itself."""

    text: str
    dtype: DType

    @cached_property
    def value(self) -> Number:
        if self.dtype.kind == "bool":
            return self.text == "True"
        return float(self.text) if self.dtype.is_float else int(self.text)

    def __str__(self) -> str:
        usual = self.dtype.name in ("float32", "int64", "bool")
        return self.text if usual else f"{self.dtype}({self.text})"


@dataclass(frozen=True, eq=False, repr=False)
class Var(Expr):
    name: str
    dtype: DType

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Index(Expr):
    size: Sym
    dtype = int64

    @property
    def parts(self) -> tuple[Size]:
        return (self.size,)

    def rebuilt(self, visit: Visit) -> Expr:
        return index(visit(self.size))

    def __str__(self) -> str:
        return str(self.size) if isinstance(self.size, Atom) else f"({self.size})"


@dataclass(frozen=True, eq=False, repr=False)
class Memlet(Expr):
    container: str
    indices: tuple[Size, ...]
    dtype: DType
    guard: Expr

    @property
    def parts(self) -> tuple[Any, ...]:
        return *self.indices, self.guard

    def rebuilt(self, visit: Visit) -> Expr:
        return memlet(self.container, map(visit, self.indices), self.dtype, visit(self.guard))

    def __str__(self) -> str:
        condition = "" if self.guard is TRUE else f" if {self.guard}"
        return f"{self.container}[{', '.join(map(str, self.indices))}{condition}]"


@dataclass(frozen=True, eq=False, repr=False)
class Op(Expr):
    name: str
    operands: tuple[Expr, ...]
    dtype: DType

    @property
    def parts(self) -> tuple[Expr, ...]:
        return self.operands

    def rebuilt(self, visit: Visit) -> Expr:
        return _simplified(self.name, tuple(map(visit, self.operands)), self.dtype)

    def __str__(self) -> str:
        if self.name in INFIX:
            return f"({self.operands[0]} {INFIX[self.name]} {self.operands[1]})"
        name = self.name
        if name in ("cast", "narrow", "bitcast"):
            name = f"{name}_{self.dtype}".removeprefix("cast_")
        return f"{name}({', '.join(map(str, self.operands))})"


INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Expr):
    """`body` combined over `axes` by "add", "mul", "max" or "min", in any order."""

    name: str
    axes: tuple[Axis, ...]
    body: Expr
    dtype: DType

    @property
    def parts(self) -> tuple[Any, ...]:
        return *self.axes, self.body

    def rebuilt(self, visit: Visit) -> Expr:
        return reduce(self.name, map(visit, self.axes), visit(self.body))

    @cached_property
    def free(self) -> frozenset[Term]:
        return frozenset().union(*map(free, self.parts)).difference(self.axes)

    def substituted(self, values: Mapping[Any, Any]) -> Expr:
        values = {key: value for key, value in values.items() if key in self.free}
        taken = [*self.free.difference(values), *(v for x in values.values() for v in free(x))]
        axes = fresh_axes([substitute(axis.extent, values) for axis in self.axes], *taken)
        body = substitute(self.body, values | dict(zip(self.axes, axes, strict=True)))
        return reduce(self.name, axes, body)

    @property
    def identity(self) -> Const:
        return identity(self.name, self.dtype)

    def __str__(self) -> str:
        name = {"add": "sum", "mul": "product"}.get(self.name, self.name)
        return f"{name}({self.body} for {', '.join(f'{a} < {a.extent}' for a in self.axes)})"


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Atom):
    """An index that comes from data. Outside 0 to `extent - 1` it is a fault: the call fails."""

    value: Expr
    extent: Size

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.value, self.extent

    def rebuilt(self, visit: Visit) -> Size:
        return lookup(visit(self.value), visit(self.extent))

    @property
    def span(self) -> Span:
        return 0, max(span(self.extent)[1] - 1, 0)

    def limits(self) -> tuple[Size, Size]:
        return 0, self.extent - 1

    @cached_property
    def varies(self) -> bool:
        return True

    def __str__(self) -> str:
        return f"checked({self.value}, {self.extent})"


def const(value: Number, dtype: DType) -> Const:
    """The value of `dtype` that a cast of `value` gives."""
    if dtype.is_float:
        with np.errstate(over="ignore"):
            rounded = float(dtype.numpy.type(value))
        # `repr` drops the sign of a NaN, which `copysign` can see.
        return Const("-" * bool(np.signbit(rounded)) + repr(abs(rounded)), dtype)
    if dtype.kind == "bool":
        return Const(repr(bool(value)), dtype)
    if isinstance(value, float):
        value = int(convert(np.array(value, float64.numpy), dtype))
    lowest, highest = map(int, dtype.limits)
    return Const(repr((value - lowest) % (highest - lowest + 1) + lowest), dtype)


TRUE, FALSE = const(True, boolean), const(False, boolean)


def identity(name: str, dtype: DType) -> Const:
    """The result of reducing nothing."""
    lowest, highest = dtype.limits
    return const({"add": 0, "mul": 1, "max": lowest, "min": highest}[name], dtype)


@remembered
def index(size: Size) -> Expr:
    return const(size, int64) if isinstance(size, int) else Index(size)


def as_size(value: Expr) -> Size | None:
    """The inverse of `index`."""
    if isinstance(value, Const) and value.dtype is int64:
        return int(value.value)
    return value.size if isinstance(value, Index) else None


def as_expr(value: Operand, dtype: DType) -> Expr:
    """Numbers and sizes take the given type. An expression keeps its own."""
    if isinstance(value, Expr):
        return value
    return cast(Index(value), dtype) if isinstance(value, Sym) else const(value, dtype)


def memlet(container: str, indices: Iterable[Size], dtype: DType, guard: Expr = TRUE) -> Expr:
    return const(0, dtype) if guard is FALSE else Memlet(container, tuple(indices), dtype, guard)


def lookup(value: Expr, extent: Size) -> Size:
    value = cast(value, int64)
    known = as_size(value)
    return known if known is not None and within(known, extent) is TRUE else Lookup(value, extent)


def fault_if(condition: Expr) -> Expr:
    """An int64 zero. Where the condition holds, the call fails as for an index out of range."""
    return index(lookup(cast(condition, int64) * 2, 2))


def op(name: str, *operands: Operand) -> Expr:
    """Apply a primitive to operands of one type."""
    typed = [x.dtype for x in operands if isinstance(x, Expr)]
    dtype = typed[0] if typed else int64
    values = tuple(as_expr(x, dtype) for x in operands)
    if any(other is not dtype for other in typed):
        raise GraphError(f"{name} needs operands of one type, but got {typed}")
    if dtype.kind not in PRIMITIVES[name].kinds or dtype.is_half:
        raise GraphError(f"{name} is not defined for {dtype}")
    return _simplified(name, values, boolean if name in COMPARISONS else dtype)


def equal(a: Operand, b: Operand) -> Expr:
    return op("eq", a, b)


def select(condition: Expr, a: Operand, b: Operand) -> Expr:
    dtype = next((x.dtype for x in (a, b) if isinstance(x, Expr)), int64)
    a, b = as_expr(a, dtype), as_expr(b, dtype)
    if condition.dtype is not boolean or a.dtype is not b.dtype:
        raise GraphError(f"cannot select between {a.dtype} and {b.dtype} by {condition.dtype}")
    return _simplified("select", (condition, a, b), dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    """A conversion that the program asked for. No pass drops it."""
    if value.dtype is dtype:
        return value
    if value.dtype.is_half != dtype.is_half or value.dtype.is_half:
        # Half precision converts to and from float32 only, as in PyTorch.
        wide = (value.dtype if value.dtype.is_half else dtype).arithmetic
        if wide not in (value.dtype, dtype):
            return cast(cast(value, wide), dtype)
    return _simplified("cast", (value,), dtype)


def narrow(value: Expr, dtype: DType) -> Expr:
    """Round an operator's float32 result for storage. Fast math skips it within a kernel."""
    if dtype.is_half and value.dtype is dtype.arithmetic:
        return _simplified("narrow", (value,), dtype)
    return cast(value, dtype)


def widen(value: Expr) -> Expr:
    return cast(value, value.dtype.arithmetic)


def bitcast(value: Expr, dtype: DType) -> Expr:
    """The same bits, read as another type of the same size."""
    return value if value.dtype is dtype else Op("bitcast", (value,), dtype)


def reduce(name: str, axes: Iterable[Axis], body: Expr) -> Expr:
    axes = tuple(axes)
    body = substitute(body, {axis: 0 for axis in axes if axis.extent == 1})
    stage = Reduce(name, tuple(axis for axis in axes if axis.extent != 1), body, body.dtype)
    if any(axis.extent == 0 for axis in axes):
        return stage.identity
    if stage.axes:
        return stage
    # A sum starts from +0.0, which a single term of -0.0 does not change.
    return body + 0.0 if name == "add" and body.dtype.is_float else body


def fresh_axes(shape: Sequence[Size], *in_use: object) -> tuple[Axis, ...]:
    """Axes for a reduction, named unlike every variable of `in_use`."""
    taken = {str(variable) for term in in_use for variable in free(term)}
    names = (name for n in itertools.count() if (name := f"r{n}") not in taken)
    return tuple(Axis(next(names), extent) for extent in shape)


def within(position: Size, extent: Size) -> Expr:
    return op("le", 0, position) & op("lt", position, extent)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = result & condition
    return result


def guarded(value: Expr, condition: Expr, otherwise: Operand = 0) -> Expr:
    """`value` where `condition` holds. Elsewhere it touches no memory and gives `otherwise`."""
    if condition is TRUE:
        return value

    def guard(term: Term, visit: Visit) -> Expr | None:
        if isinstance(term, Memlet):
            indices = map(visit, term.indices)
            return memlet(term.container, indices, term.dtype, condition & visit(term.guard))
        return None

    safe, otherwise = rewrite(value, guard), as_expr(otherwise, value.dtype)
    if isinstance(value, Memlet) and otherwise is const(0, value.dtype):
        return safe
    return select(condition, safe, otherwise)


def memlets(*roots: object) -> list[Memlet]:
    return [term for term in walk(*roots) if isinstance(term, Memlet)]


def stages(*roots: object) -> list[Reduce]:
    """The reductions in an expression, each after those that it needs."""
    return [term for term in walk(*roots) if isinstance(term, Reduce)]


def may_fault(*roots: object) -> bool:
    return any(
        isinstance(term, Lookup) or (isinstance(term, Op) and _divides_unsafely(term))
        for term in walk(*roots)
    )


def _divides_unsafely(term: Op) -> bool:
    if term.name not in FAULTING:
        return False
    divisor = term.operands[1]
    return not isinstance(divisor, Const) or divisor.value == 0


@remembered
def _simplified(name: str, operands: tuple[Expr, ...], dtype: DType) -> Expr:
    """Only rewrites that keep every bit: `x + 0.0` stays, since it turns -0.0 into 0.0."""
    result = Op(name, operands, dtype)
    first, last = operands[0], operands[-1]
    if name == "select":
        return operands[1] if first is TRUE else last if first is FALSE else result
    if name not in PRIMITIVES and name not in ("cast", "narrow"):
        return result
    if all(isinstance(x, Const) for x in operands) and not _divides_unsafely(result):
        return _folded(result)
    if name in ("and", "or") and dtype is boolean:
        neutral = TRUE if name == "and" else FALSE
        if isinstance(first, Const) or isinstance(last, Const):
            known, other = (first, last) if isinstance(first, Const) else (last, first)
            return other if known is neutral else known
    if name in ("mul", "div") and isinstance(last, Const) and last.value == 1:
        return first
    a, b = as_size(first), as_size(last)
    if name in COMPARISONS and a is not None and b is not None:
        return _decided(name, a, b, result)
    return result


def _folded(term: Op) -> Expr:
    arrays = [np.array(x.value, x.dtype.numpy) for x in term.operands if isinstance(x, Const)]
    with np.errstate(all="ignore"):
        if term.name in PRIMITIVES:
            arrays = [PRIMITIVES[term.name].meaning(*arrays)]
        return const(convert(np.asarray(arrays[0]), term.dtype).item(), term.dtype)


def _decided(name: str, a: Size, b: Size, undecided: Expr) -> Expr:
    """A comparison of sizes, settled by their bounds if they can."""
    if name in ("lt", "le"):
        least = a + 1 if name == "lt" else a
        return TRUE if at_most(least, b) else FALSE if at_most(b + 1, least) else undecided
    if a == b or at_most(a + 1, b) or at_most(b + 1, a):
        return const((a == b) == (name == "eq"), boolean)
    return undecided
