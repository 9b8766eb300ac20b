"""Prints the loop IR in a language of the C family. It decides nothing.

A primitive without an operator in C is printed as a call such as `docc_exp_float32`, which
`include/docc_math.h` defines.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from docc.codegen import loops
from docc.codegen.loops import Function, Handle, Intrinsic, Name, Pointer
from docc.errors import GraphError
from docc.sdfg.dtypes import DType, boolean, int64
from docc.sdfg.scalar import INFIX, TRUE, Const, Index, Memlet, Op, Var
from docc.sdfg.symbolic import Axis, Division, Extreme, Poly, Quotient, Symbol, span
from docc.sdfg.terms import remembered


@dataclass(frozen=True)
class Dialect:
    """What differs between languages and compilers."""

    qualifiers: Mapping[str, str]
    """For each kind of function."""
    pragmas: Mapping[str, str]
    """The line before each kind of loop. A kind that has none is a plain loop."""
    spaces: Mapping[str, str]
    """What precedes an array, for each kind of storage."""
    restrict: str = "restrict"
    index: DType = int64
    """The type of axes. A narrower one is for functions whose every index is known to fit."""


C = Dialect(
    qualifiers={"entry": "DOCC_EXPORT", "routine": "DOCC_ROUTINE", "host": "static"},
    pragmas={kind: f"DOCC_{kind.upper()}" for kind in ("simd", "paired", "rolled", "unrolled")},
    spaces={"local": "DOCC_ALIGNED"},
)


def print_prototype(function: Function, dialect: Dialect) -> str:
    restrict = f"{dialect.restrict} " if dialect.restrict else ""
    parameters = ", ".join(_declaration(name, dialect, restrict) for name in function.parameters)
    result = "void" if function.result is None else _type(function.result)
    qualifiers = dialect.qualifiers.get(function.kind, "")
    return f"{qualifiers} {result} {function.name}({parameters or 'void'})".lstrip()


def print_function(function: Function, dialect: Dialect) -> str:
    # Comments quote users' names. A backslash, or its trigraph, would swallow the next line.
    comment = re.sub(r"[^\w .,:=()\[\]<>+*/%&|^!'\n-]", "_", function.comment, flags=re.ASCII)
    lines = [f"// {line}" for line in comment.splitlines()]
    lines += _braced(print_prototype(function, dialect), function.body, dialect)
    return "\n".join(lines) + "\n"


def _braced(head: str, block: loops.Block, dialect: Dialect) -> Iterator[str]:
    yield head + " {"
    for statement in block:
        yield from ("  " + line for line in _statement(statement, dialect))
    yield "}"


def _statement(statement: loops.Statement, dialect: Dialect) -> Iterator[str]:
    match statement:
        case loops.For(axis, start, stop, kind, body, step):
            if kind in dialect.pragmas:
                yield dialect.pragmas[kind]
            advance = f"{axis}++" if step == 1 else f"{axis} += {_bare(step)}"
            first = f"{_declaration(axis, dialect)} = {_bare(start)}"
            head = f"for ({first}; {axis} < {_bare(stop)}; {advance})"
            yield from _braced(head, body, dialect)
        case loops.Repeat(body):
            yield from _braced("for (;;)", body, dialect)
        case loops.If(condition, then, otherwise):
            yield from _braced(f"if ({_bare(condition)})", then, dialect)
            if otherwise:
                yield from _braced("else", otherwise, dialect)
        case loops.Break():
            yield "break;"
        case loops.Return(value):
            yield f"return {_bare(value)};"
        case loops.Let(Pointer() as name, value):
            yield f"{_declaration(name, dialect)} = ({_type(name.dtype)} *){_spell(value)};"
        case loops.Let(name, value):
            yield f"{_declaration(name, dialect)} = {_bare(value)};"
        case loops.Assign(target, value):
            yield f"{_spell(target)} = {_bare(value)};"
        case loops.Store(target, value):
            yield f"{_place(target)} = {_bare(value)};"
        case loops.Array(pointer, count, space):
            yield f"{dialect.spaces[space]} {_type(pointer.dtype)} {pointer.buffer}[{count}];"
        case loops.Do(call):
            yield f"{_spell(call)};"


def _type(dtype: DType) -> str:
    if dtype.lanes > 1 or dtype.is_half:
        return f"docc_{dtype}"
    return {"bool": "bool", "float32": "float", "float64": "double"}.get(dtype.name, f"{dtype}_t")


def _declaration(name: Name, dialect: Dialect, restrict: str = "") -> str:
    if isinstance(name, Pointer):
        return f"{_type(name.dtype)} *{restrict}{name.buffer}"
    if isinstance(name, Handle):
        return f"{name.type} {name.name}".replace("* ", "*")
    integer = dialect.index if isinstance(name, Axis) else int64
    return f"{_type(name.dtype if isinstance(name, Var) else integer)} {_spell(name)}"


def _bare(term: Any) -> str:
    """Without the outermost parentheses, where those enclose an operator."""
    text = _spell(term)
    infix = isinstance(term, Op) and term.name in INFIX and text.endswith(")")
    return text[1:-1] if isinstance(term, Poly) or (infix and not _is_promoted(term)) else text


@remembered
def _spell(term: Any) -> str:
    """Text that binds at least as tightly as a cast."""
    match term:
        case int():
            return _integer(term)
        case Symbol(name):
            return "size_" + re.sub(r"[^A-Za-z0-9]", lambda c: f"_{ord(c[0]):x}_", name)
        case Axis(name) | Var(name) | Handle(name):
            return name
        case Poly():
            return f"({term.spelt(_spell)})"
        case Division(a, b):
            name, operator = (
                ("floor_div", "/") if isinstance(term, Quotient) else ("floor_mod", "%")
            )
            if span(a)[0] >= 0:
                return f"({_spell(a)} {operator} {_spell(b)})"
            return f"docc_{name}_int64({_bare(a)}, {_bare(b)})"
        case Extreme(kind, a, b):
            return f"docc_{kind}_int64({_bare(a)}, {_bare(b)})"
        case Index(size):
            return _spell(size)
        case Const():
            return _constant(term)
        case Memlet():
            return _load(term)
        case Pointer(buffer, offset):
            return buffer if offset == 0 else f"&{buffer}[{_bare(offset)}]"
        case Intrinsic(name, arguments):
            return f"{name}({', '.join(map(_bare, arguments))})"
        case Op():
            return _operation(term)
    raise TypeError(f"{term} is not part of the loop IR")


def _integer(value: int) -> str:
    if not -(2**63) <= value < 2**64:  # GCC would keep the low bits.
        raise GraphError(f"the size {value} does not fit in 64 bits")
    if value == -(2**63):
        return "INT64_MIN"
    return f"({value})" if value < 0 else f"{value}u" if value >= 2**63 else str(value)


def _constant(term: Const) -> str:
    dtype, value = term.dtype, term.value
    if dtype.lanes > 1:
        return f"docc_splat({_type(dtype)}, {_constant(Const(term.text, dtype.vector(1)))})"
    if dtype.is_half:
        return hex(dtype.numpy.type(value).view("uint16"))
    if dtype is boolean:
        return term.text.lower()
    if not dtype.is_float:
        return f"({_type(dtype)}){_integer(int(value))}"
    if not math.isfinite(value):
        sign = "-" * term.text.startswith("-")
        return f"({_type(dtype)}){sign}DOCC_{'NAN' if math.isnan(value) else 'INFINITY'}"
    text = f"{dtype.numpy.type(value)!s}{'f' * (dtype.bytes == 4)}"
    return f"({text})" if text.startswith("-") else text


def _place(access: Memlet) -> str:
    text = f"{access.container}[{_bare(access.indices[0])}]"
    return f"*({_type(access.dtype)} *)&{text}" if access.dtype.lanes > 1 else text


def _load(access: Memlet) -> str:
    text = _place(access)
    if access.dtype is boolean:
        # Any byte but 0 is true, as in Pillow's masks. C takes a `bool` to hold 0 or 1.
        text = f"(bool)*(const uint8_t *)&{text}"
    if access.guard is TRUE:
        return text
    zero = "docc_zero({})" if access.dtype.lanes > 1 else "({})0"
    return f"({_spell(access.guard)} ? {text} : {zero.format(_type(access.dtype))})"


def _is_promoted(term: Op) -> bool:
    """Whether C computes this in `int`, so that a cast must bring it back."""
    return term.dtype.bytes < 4 and not (term.dtype is boolean and term.name not in ("add", "mul"))


def _operation(term: Op) -> str:
    name, dtype, source = term.name, term.dtype, term.operands[0].dtype
    operands = [*map(_spell, term.operands)]
    arguments = ", ".join(map(_bare, term.operands))
    back = f"({_type(dtype)})" if _is_promoted(term) else ""
    if name in INFIX:
        return f"{back}({operands[0]} {INFIX[name]} {operands[1]})"
    match name:
        case "neg" | "not":
            sign = "-" if name == "neg" else "!" if dtype is boolean else "~"
            return f"{back}({sign}{operands[0]})"
        case "select":
            return "({} ? {} : {})".format(*operands)
        case "splat":
            return f"docc_splat({_type(dtype)}, {arguments})"
        case "bitcast":
            return f"docc_bitcast({_type(source)}, {_type(dtype)}, {arguments})"
        case "cast" | "narrow":
            truncates = source.is_float and dtype.kind in ("int", "uint")
            if source.is_half or dtype.is_half or truncates:
                return f"docc_{source}_to_{dtype}({arguments})"
            return f"({_type(dtype)}){operands[0]}"
    return f"docc_{name}{'_vector' if dtype.lanes > 1 else f'_{dtype}'}({arguments})"
