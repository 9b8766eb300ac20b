"""The SDFG as text. Equal texts mean equal programs, so the cache is keyed by this."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from textwrap import indent

from docc.sdfg.measured import Measured
from docc.sdfg.nodes import (
    SDFG,
    Call,
    Computation,
    Container,
    Extern,
    Field,
    Library,
    Map,
    Measure,
    Native,
    Node,
)
from docc.sdfg.scalar import Expr, Op, Reduce, Var
from docc.sdfg.strides import dense_strides
from docc.sdfg.symbolic import Axis, Symbol
from docc.sdfg.terms import replace_terms, walk

_UPDATES = {None: "=", "set": ":=", "add": "+=", "mul": "*=", "max": "max=", "min": "min="}


def print_sdfg(sdfg: SDFG) -> str:
    lines = [*map(_symbol, sdfg.symbols), *map(_container, sdfg.containers.values())]
    lines += map(print_node, sdfg.body)
    lines += [f"to undo, {print_node(node)}" for node in sdfg.undo]
    listing = f"sdfg {sdfg.name}\n" + indent("\n".join(lines), "  ")
    return "\n".join([listing, *map(print_sdfg, sdfg.packers)])


def print_node(node: Node) -> str:
    if isinstance(node, Call):
        kind = type(node).__name__ + (f" {node.index}" if isinstance(node, Extern) else "")
        kind += f" {node.name}" if isinstance(node, Extern | Native) else ""
        kind += f" {node.symbol}" if isinstance(node, Measure) and node.symbol else ""
        head = f"{', '.join(node.writes)} = {kind.lower()}({', '.join(node.reads)})".lstrip(" =")
        return "\n".join([head, *(indent(print_sdfg(inner), "  ") for inner, _ in node.bindings)])
    lines = list(_tasklet(node))
    if isinstance(node, Library):
        operands = [f"  {_field(operand)}" for operand in node.operands]
        lines = [f"result = {node.operation}", *operands, *lines]
    return f"map {_axes(node.axes)}\n" + indent("\n".join(lines), "  ")


def _symbol(symbol: Symbol) -> str:
    multiple = f", a multiple of {symbol.multiple_of}" if symbol.multiple_of > 1 else ""
    most = f", measured, at most {symbol.most}" if isinstance(symbol, Measured) else ""
    return f"symbol {symbol}: {symbol.low} to {symbol.high}{multiple}{most}"


def _container(container: Container) -> str:
    line = f"{container.role.value} {container.name}: {container.dtype}{list(container.shape)}"
    if container.strides not in (None, dense_strides(container.shape)):
        line += f" strides {list(container.layout)}"
    line += " table" if container.is_table else ""
    return f"{line} reuses {container.reuses}" if container.reuses else line


def _axes(axes: tuple[Axis, ...]) -> str:
    return f"[{', '.join(f'{axis} < {axis.extent}' for axis in axes)}]"


def _field(field: Field) -> str:
    return f"{_axes(field.axes)} {field.value}"


def _tasklet(node: Computation) -> Iterator[str]:
    """Values that are used twice get a line and a name of their own."""
    terms = list(walk(node.value))
    uses = Counter(part for term in terms for part in term.parts if isinstance(part, Op | Reduce))
    bound = {axis for term in terms if isinstance(term, Reduce) for axis in term.axes}
    names: dict[Expr, Var] = {}
    for term in terms:
        if isinstance(term, Op | Reduce) and uses[term] > 1:
            name = f"v{len(names)}"
            if inner := sorted(map(str, term.free & bound)):
                name += f"({', '.join(inner)})"
            yield f"{name} = {replace_terms(term, names)}"
            names[term] = Var(name, term.dtype)
    update = _UPDATES[node.update if isinstance(node, Map) else None]
    yield f"{node.target} {update} {replace_terms(node.value, names)}"
