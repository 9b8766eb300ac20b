"""The precision of each layer of a graph, and what its rounding adds to the error."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from docc.compiler.progress import stage
from docc.passes.layers import Noted, layers
from docc.passes.quantize import quantize_products
from docc.passes.usage import constants
from docc.report.records import Layer, Rounding
from docc.sdfg import SDFG, Library, Node
from docc.sdfg.operations import Conv, GroupedMatmul, IntegerProduct, Matmul


def measure_rounding(sdfg: SDFG, mode: str, error: Callable[[Sequence[bool]], float]) -> Rounding:
    """`error` runs the graph of `with_switches`, and compares it with a run that rounds nothing."""
    numbers = {position: number for number, (position, _) in enumerate(layers(sdfg))}
    rounded = {node.writes: node for node in quantize_products(sdfg, mode).body}
    constant, found = constants(sdfg), []
    for position, node in enumerate(sdfg.body):
        if not isinstance(node, Library) or not isinstance(node.operation, Matmul | Conv | Noted):
            continue
        if constant.isdisjoint(node.reads) or constant.issuperset(node.reads):
            continue
        alone = 0.0
        if position in numbers:
            stage(f"rounding layer {numbers[position] + 1} of {len(numbers)}")
            alone = error([other == position for other in numbers])
        found.append(Layer(node.origin, _precision(rounded[node.writes]), alone))
    return Rounding(tuple(found), error([True] * len(numbers)) if numbers else 0)


def _precision(node: Node) -> str:
    assert isinstance(node, Library)
    match node.operation:
        case IntegerProduct():
            return "int8"
        case GroupedMatmul(group, bits):
            return f"int{bits} in groups of {group}"
    return node.operands[1].dtype.name
