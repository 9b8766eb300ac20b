"""The least arithmetic and memory traffic that a node needs, and what to call its algorithm."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from docc.sdfg import SDFG, Library, Map
from docc.sdfg.dtypes import DType, float32
from docc.sdfg.scalar import Const, Lookup, Memlet, Op, Reduce, stages
from docc.sdfg.symbolic import Axis, Size, Symbol, evaluate, volume
from docc.sdfg.terms import walk

_MOVES = ("cast", "narrow", "bitcast", "select")


def flops(node: Map | Library) -> Size:
    """A multiply-add counts as two, and each other operation on floats as one, even `exp`.

    A term counts once for each value of the axes that it depends on.
    """
    total: Size = 0
    for term in walk(node.value):
        if isinstance(term, Op) and term.dtype.is_float and term.name not in _MOVES:
            points = _points(term.free, node)
            total = total + (2 * points if term.name == "fma" else points)
        elif isinstance(term, Reduce) and term.dtype.is_float:
            total = total + _points({*term.free, *term.axes}, node)
    return total + 2 * node.products if isinstance(node, Library) else total


def traffic(node: Map | Library, sdfg: SDFG, sizes: Mapping[Symbol, int]) -> dict[str, int]:
    """The bytes of each container that the node touches. What it reads twice counts once."""
    touched: Counter[str] = Counter()
    for access in (node.target, *node.memlets):
        touched[access.container] += evaluate(_points(access.free), sizes) * access.dtype.bytes
    # A planned operation may read its operands' neighbours, but never more than the container.
    return {n: min(x, evaluate(sdfg.containers[n].bytes, sizes)) for n, x in touched.items()}


def multiplied_type(node: Map | Library) -> DType:
    """The type whose peak rate bounds the node. Only library nodes use matrix instructions."""
    operands = node.operands if isinstance(node, Library) else ()
    floats = (operand.dtype for operand in operands if operand.dtype.is_float)
    return min(floats, key=lambda dtype: dtype.bytes, default=float32)


def algorithm(node: Map | Library) -> str:
    if isinstance(node, Library):
        return node.plan or type(node.operation).__name__.lower()
    if node.update:
        return "scatter"
    if reductions := stages(node.value):
        names = ("sum" if stage.name == "add" else stage.name for stage in reductions)
        return f"reduction: {', '.join(dict.fromkeys(names))}"
    if any(isinstance(term, Lookup) for term in walk(node.value)):
        return "gather"
    if isinstance(node.value, Const):
        return "fill"
    return "copy" if isinstance(node.value, Memlet) else "elementwise"


def _points(variables: Iterable[Any], node: Map | Library | None = None) -> Size:
    """A library node's epilogue runs on each element of the result, whatever axes it names."""
    axes = {x for x in variables if isinstance(x, Axis)}
    if isinstance(node, Library):
        axes.update(node.axes)
    return volume(axis.extent for axis in axes)
