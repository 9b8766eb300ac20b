"""The SDFG for other tools: as JSON, and as DOT for Graphviz. Nothing reads these back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from docc.sdfg import SDFG, Call, Container, Extern, Library, Native, Node, Role
from docc.sdfg.printer import print_node
from docc.sdfg.symbolic import Size


def as_json(sdfg: SDFG) -> dict[str, Any]:
    """A size is a number or, if it is symbolic, a formula as text."""
    return {
        "name": sdfg.name,
        "symbols": [symbol.name for symbol in sdfg.symbols],
        "containers": {name: _container(c) for name, c in sdfg.containers.items()},
        "nodes": list(map(_node, sdfg.body)),
    }


def _container(container: Container) -> dict[str, Any]:
    return {
        "role": container.role.value,
        "dtype": container.dtype.name,
        "shape": _sizes(container.shape),
        "strides": None if container.strides is None else _sizes(container.strides),
    }


def _node(node: Node) -> dict[str, Any]:
    return {
        "kind": type(node).__name__.lower(),
        "label": _label(node),
        "reads": node.reads,
        "writes": node.writes,
        "origin": list(map(asdict, node.origin)),
        "text": print_node(node),
        "nested": [as_json(inner) for inner in _nested(node)],
    }


def _sizes(sizes: Iterable[Size]) -> list[int | str]:
    return [size if isinstance(size, int) else str(size) for size in sizes]


def _label(node: Node) -> str:
    if isinstance(node, Library):
        return node.plan or type(node.operation).__name__.lower()
    return node.name if isinstance(node, Extern | Native) else type(node).__name__.lower()


def _nested(node: Node) -> list[SDFG]:
    return [inner for inner, _ in node.bindings] if isinstance(node, Call) else []


def as_dot(sdfg: SDFG) -> str:
    """Containers are ellipses and nodes are boxes. A nested SDFG is a cluster."""
    lines = ["node [fontname=monospace fontsize=10]", *_statements(sdfg, "g")]
    return f"digraph {_quoted(sdfg.name)} {{\n" + "".join(f"  {x}\n" for x in lines) + "}\n"


def _statements(sdfg: SDFG, scope: str) -> Iterator[str]:
    ids = {name: f"{scope}_c{n}" for n, name in enumerate(sdfg.containers)}
    for name, container in sdfg.containers.items():
        label = _quoted(name, f"{container.dtype}{list(container.shape)}")
        style = "dashed" if container.role.is_weight else "bold"
        style = "solid" if container.role is Role.TRANSIENT else style
        yield f"{ids[name]} [label={label} style={style}]"
    for position, node in enumerate(sdfg.body):
        box = f"{scope}_n{position}"
        origins = dict.fromkeys(f"{o.operator} {o.module}".strip() for o in node.origin)
        yield f"{box} [label={_quoted(_label(node), *origins)} shape=box style=filled]"
        yield from (f"{ids[name]} -> {box}" for name in node.reads)
        yield from (f"{box} -> {ids[name]}" for name in node.writes)
        for which, (inner, passed) in enumerate(node.bindings if isinstance(node, Call) else []):
            within = f"{box}_{which}"
            yield f"subgraph cluster_{within} {{ label={_quoted(inner.name)}"
            yield from (f"  {line}" for line in _statements(inner, within))
            yield "}"
            numbers = {name: n for n, name in enumerate(inner.containers)}
            for argument, name in zip(inner.arguments, passed, strict=True):
                ends = [ids[name], f"{within}_c{numbers[argument.name]}"]
                source, target = ends[::-1] if argument.role is Role.OUTPUT else ends
                yield f"{source} -> {target} [style=dotted]"


def _quoted(*lines: str) -> str:
    # Graphviz reads both backslash escapes and HTML entities in a label.
    escapes = {ord("\\"): "\\\\", ord('"'): '\\"', ord("&"): "&amp;", ord("\n"): " "}
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'
