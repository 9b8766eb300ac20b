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

from docc.passes.layers import Calibrated, Noted, is_layer
from docc.passes.rounding import (
    round_activations,
    round_groups_to_int4,
    round_groups_to_int8,
    round_to_fixed_steps,
    round_weights,
)
from docc.passes.usage import constants
from docc.sdfg.dtypes import bfloat16, float32, int32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import SDFG, Field, Library, positions, result_of
from docc.sdfg.operations import Conv, GroupedMatmul, IntegerProduct, Matmul
from docc.sdfg.scalar import Expr, cast, widen
from docc.sdfg.symbolic import hint
from docc.sdfg.terms import replace_terms

_GROUP = 32
"""Weights that share a step in int4. With that step, each takes 4.5 bits."""
_SMALLEST_VOCABULARY = 16_384
"""A product this wide, and far wider than deep, scores tokens. Its errors go straight out."""


def quantize_products(sdfg: SDFG, mode: str) -> SDFG:
    graph, constant = Graph.refilling(sdfg), constants(sdfg)
    for node in sdfg.body:
        graph.origin = tuple(replace(origin, operator="quantize") for origin in node.origin[:1])
        if isinstance(node, Library) and isinstance(note := node.operation, Noted):
            fixed = node.operands[2:]
            node = replace(node, operation=note.product, operands=node.operands[:2])
            node = _in_int8(graph, node, *fixed) if isinstance(note, Calibrated) else node
        elif isinstance(node, Library) and is_layer(node, constant):
            node = {"bf16": _in_bfloat16, "int8": _in_int8, "int4": _in_int4}[mode](graph, node)
        graph.add(node)
    return graph.finish()


def _in_bfloat16(graph: Graph, node: Library) -> Library:
    if node.operands[1].dtype.is_half or _suits_winograd(node):
        return node
    rounded = (graph.store(Field(x.axes, cast(x.value, bfloat16))).field for x in node.operands)
    return replace(node, operands=tuple(rounded))


def _suits_winograd(node: Library) -> bool:
    """Winograd's method saves more than bfloat16 does, and needs the precision of float32."""
    conv, window = node.operation, node.operands[1].shape[2:]
    return isinstance(conv, Conv) and window == (3, 3) and {*conv.stride, *conv.dilation} == {1}


def _in_int8(graph: Graph, node: Library, *fixed: Field) -> Library:
    """Each column or filter has a step. So has each row or image, unless `Calibrated` fixes it."""
    (x, weight), at, product = node.operands, positions(node.axes), node.operation
    assert isinstance(product, Matmul | Conv)
    if isinstance(product, Conv):
        # The integer 0 does not stand for 0.0, so the image is padded before it is rounded.
        padding, row, column = product.padding, at[:1], at[1:2]
        product = replace(product, padding=(0,) * len(padding))
    else:
        padding, row, column, weight = (), at[:-1], (*at[:-2], at[-1]), _transposed(weight)
    # In both operands, the channels now follow the axes that have steps of their own.
    rank = len(row)
    if fixed:
        steps, zero = fixed
        rows = round_to_fixed_steps(graph, x, rank, padding, steps, zero)
        weight = Field(weight.axes, widen(weight.value) * steps.at(positions(weight.axes)[rank]))
    else:
        rows = round_activations(graph, x, rank, padding)
    columns = round_weights(graph, weight, rank)
    integers = columns.integers if isinstance(product, Conv) else _transposed(columns.integers)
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
    depth, columns = map(hint, weight.shape)
    if columns >= max(_SMALLEST_VOCABULARY, 6 * depth):
        return _in_int8(graph, node)
    a, a_steps = round_groups_to_int8(graph, x, _GROUP)
    b, b_steps = map(_transposed, round_groups_to_int4(graph, _transposed(weight), _GROUP))
    return replace(node, operation=GroupedMatmul(_GROUP), operands=(a, b, a_steps, b_steps))


def _transposed(x: Field) -> Field:
    return Field.of((*x.shape[:-2], *x.shape[:-3:-1]), lambda *at: x.at(*at[:-2], *at[:-3:-1]))
