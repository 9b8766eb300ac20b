"""Compute the products with constant weights in a lower precision.

    y[m, n] = matmul(x, w)

becomes, with "int8",

    p[m, k] = round(x[m, k] / step[m]) + zero[m]        on each call
    q[k, n] = round(w[k, n] / unit[n])                  in `prepare`, as is total[n], its sum over k
    y[m, n] = (integer_matmul(p, q) - zero[m] * total[n]) * unit[n] * step[m]

All are ordinary nodes, so the interpreter defines the result and any target can compute it.
"""

from __future__ import annotations

from dataclasses import replace

from docc.passes.rounding import (
    round_activations,
    round_groups_to_int4,
    round_groups_to_int8,
    round_weights,
)
from docc.passes.usage import constants
from docc.sdfg.dtypes import bfloat16, float32, int32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import SDFG, Field, Library, positions, result_of
from docc.sdfg.operations import Conv, GroupedMatmul, IntegerProduct, Matmul
from docc.sdfg.scalar import Expr, cast, memlets
from docc.sdfg.symbolic import Symbol, hint, volume
from docc.sdfg.terms import free, replace_terms

_DEEPEST = 1 << 16
"""A sum of this many terms of at most 255 * 127 still fits in int32."""
_FEWEST_CHANNELS = 8
"""A convolution over fewer reads raw data, such as colours. It is cheap, and its errors spread."""
_GROUP = 32
"""Weights that share a step in int4. With that step, each takes 4.5 bits."""


def quantize_products(sdfg: SDFG, mode: str) -> SDFG:
    graph, constant = Graph.refilling(sdfg), constants(sdfg)
    for node in sdfg.body:
        graph.origin = tuple(replace(origin, operator="quantize") for origin in node.origin[:1])
        if isinstance(node, Library) and _is_layer(node, constant):
            node = {"bf16": _in_bfloat16, "int8": _in_int8, "int4": _in_int4}[mode](graph, node)
        graph.add(node)
    return graph.finish()


def _is_layer(node: Library, constant: set[str]) -> bool:
    """Whether the node multiplies what changes from call to call by weights, and may be rounded."""
    if not isinstance(node.operation, Matmul | Conv) or node.result.dtype is not float32:
        return False
    x, weight = node.operands
    if _is_constant(x, constant) or not _is_constant(weight, constant):
        return False
    if isinstance(node.operation, Matmul):
        return hint(weight.shape[-2]) <= _DEEPEST
    # Depthwise filters have few weights, and channels whose ranges differ too much for one step.
    is_dense = node.operation.groups == 1 and hint(weight.shape[1]) >= _FEWEST_CHANNELS
    return is_dense and hint(volume(weight.shape[1:])) <= _DEEPEST


def _is_constant(operand: Field, constant: set[str]) -> bool:
    sized = any(isinstance(v, Symbol) for x in (*operand.axes, operand.value) for v in free(x))
    return not sized and all(access.container in constant for access in memlets(operand.value))


def _in_bfloat16(graph: Graph, node: Library) -> Library:
    if node.operands[1].dtype.is_half or _suits_winograd(node):
        return node
    rounded = (graph.store(Field(x.axes, cast(x.value, bfloat16))).field for x in node.operands)
    return replace(node, operands=tuple(rounded))


def _suits_winograd(node: Library) -> bool:
    """Winograd's method saves more than bfloat16 does, and needs the precision of float32."""
    conv, window = node.operation, node.operands[1].shape[2:]
    return isinstance(conv, Conv) and window == (3, 3) and {*conv.stride, *conv.dilation} == {1}


def _in_int8(graph: Graph, node: Library) -> Library:
    """Each row of a matrix, or each image, has a step of its own. So has each column, or filter."""
    (x, weight), at, product = node.operands, positions(node.axes), node.operation
    if isinstance(product, Conv):
        # The integer 0 does not stand for 0.0, so the image is padded before it is rounded.
        rows = round_activations(graph, x, 1, product.padding)
        columns = round_weights(graph, weight, 1)
        row, column, integers = at[:1], at[1:2], columns.integers
        product = replace(product, padding=(0,) * len(product.padding))
    else:
        assert isinstance(product, Matmul)
        rows = round_activations(graph, x, len(at) - 1)
        columns = round_weights(graph, _transposed(weight), len(at) - 1)
        row, column, integers = at[:-1], (*at[:-2], at[-1]), _transposed(columns.integers)
    result = result_of(int32)
    exact: Expr = result - rows.zeros.at(*row) * columns.totals.at(*column)
    scaled = cast(exact, float32) * columns.steps.at(*column) * rows.steps.at(*row)
    return replace(
        node,
        operation=IntegerProduct(product),
        operands=(rows.integers, integers),
        result=result,
        value=replace_terms(node.value, {node.result: scaled}),
    )


def _in_int4(graph: Graph, node: Library) -> Library:
    """Activations keep 8 bits. What is not a plain matrix of whole groups gets int8 weights."""
    x, weight = node.operands
    if not isinstance(node.operation, Matmul) or len(x.shape) > 2 or weight.shape[0] % _GROUP != 0:
        return _in_int8(graph, node)
    a, a_steps = round_groups_to_int8(graph, x, _GROUP)
    b, b_steps = map(_transposed, round_groups_to_int4(graph, _transposed(weight), _GROUP))
    return replace(node, operation=GroupedMatmul(_GROUP), operands=(a, b, a_steps, b_steps))


def _transposed(x: Field) -> Field:
    return Field.of((*x.shape[:-2], *x.shape[:-3:-1]), lambda *at: x.at(*at[:-2], *at[:-3:-1]))
