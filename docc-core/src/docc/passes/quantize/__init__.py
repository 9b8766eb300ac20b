"""Compute the products with constant weights in a lower precision.

    y[m, n] = matmul(x, w)

becomes, with "int8",

    p[m, k] = round(x[m, k] / step[m]) + zero[m]        on each call
    q[k, n] = round(w[k, n] / unit[n])                  in `prepare`, as is total[n], its sum over k
    y[m, n] = (integer_matmul(p, q) - zero[m] * total[n]) * unit[n] * step[m]

All are ordinary nodes, so the interpreter defines the result and any target can compute it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from docc.passes.layers import Calibrated, Noted, channel_axis, is_layer, layers, reads_colours
from docc.passes.quantize.activations import (
    Activations,
    round_activation_groups,
    round_activations,
)
from docc.passes.quantize.colours import rows_as_channels
from docc.passes.quantize.fixed import FixedSteps
from docc.passes.quantize.steps import row_and_column
from docc.passes.quantize.tables import table_reader
from docc.passes.quantize.weights import round_weight_groups, round_weights
from docc.passes.usage import constants
from docc.schedule.packing import transposed
from docc.sdfg.dtypes import bfloat16, float32, int32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import SDFG, Field, Library, positions, result_of
from docc.sdfg.operations import Conv, GroupedMatmul, IntegerProduct, Matmul
from docc.sdfg.scalar import Expr, cast, narrow, widen
from docc.sdfg.symbolic import hint
from docc.sdfg.terms import replace_terms

_GROUP = 32
"""Weights that share a step, where a row has several. The step adds half a bit to each."""
_SMALLEST_VOCABULARY = 16_384


def quantize_products(sdfg: SDFG, mode: str) -> SDFG:
    graph, constant = Graph.refilling(sdfg), constants(sdfg)
    matrices = (_matrix(node) for _, node in layers(sdfg))
    choice = _Choice(mode, frozenset(matrix for matrix in matrices if matrix))
    read_rounded = table_reader(graph, lambda table: _rounded_table(graph, table, choice))
    fixed = FixedSteps(sdfg, graph)
    for node in sdfg.body:
        graph.origin = tuple(replace(origin, operator="quantize") for origin in node.origin[:1])
        if not constant.issuperset(node.writes):
            node = read_rounded(node)
        if isinstance(node, Library) and isinstance(node.operation, Calibrated):
            node = _with_fixed_steps(graph, node, node.operation, fixed)
        elif isinstance(node, Library) and isinstance(node.operation, Noted):
            node = replace(node, operation=node.operation.product)
        elif isinstance(node, Library) and is_layer(node, constant):
            node = _rounded_layer(graph, node, choice)
        graph.add(node)
    return graph.finish()


@dataclass(frozen=True)
class _Choice:
    """Which weights are rounded in groups. `matrices` are those of all layers, as [n, k]."""

    mode: str
    matrices: frozenset[Field]

    def group_bits(self, matrix: Field | None) -> int | None:
        """None if each of its rows has one step."""
        if matrix is None or matrix.shape[1] % _GROUP != 0:
            return None
        if self.mode == "int4":
            # The errors of the layer that scores the tokens go straight out.
            return 8 if _is_vocabulary(matrix) else 4
        # A language model has a few channels that are hundreds of times larger than the rest.
        return 8 if any(map(_is_vocabulary, self.matrices)) else None


def _matrix(node: Library) -> Field | None:
    is_plain = isinstance(node.operation, Matmul) and len(node.axes) == 2
    return transposed(node.operands[1]) if is_plain else None


def _is_vocabulary(matrix: Field) -> bool:
    rows, depth = map(hint, matrix.shape)
    return rows >= max(_SMALLEST_VOCABULARY, 6 * depth)


def _rounded_layer(graph: Graph, node: Library, choice: _Choice) -> Library:
    if choice.mode == "bf16":
        return _in_bfloat16(graph, node)
    bits = choice.group_bits(_matrix(node))
    return _in_groups(graph, node, bits) if bits else _in_int8(graph, node)


def _rounded_table(graph: Graph, table: Field, choice: _Choice) -> Field:
    """One that is also a layer's weights is rounded as those are, and the two share the result."""
    if choice.mode == "bf16":
        return table if table.dtype.is_half else _as_bfloat16(graph, table)
    if table in choice.matrices:
        bits = choice.group_bits(table)
    else:
        bits = 4 if choice.mode == "int4" and _is_vocabulary(table) else 8
    if bits and table.shape[1] % _GROUP == 0:
        return round_weight_groups(graph, table, _GROUP, bits).floats
    return round_weights(graph, table, 1).floats


def _in_bfloat16(graph: Graph, node: Library) -> Library:
    x, weight = node.operands
    if weight.dtype.is_half or reads_colours(node):
        return node
    matrix = _matrix(node)
    weight = transposed(_as_bfloat16(graph, matrix)) if matrix else _as_bfloat16(graph, weight)
    # A target that would only widen `x` again may skip this rounding, since it is no cast.
    rounded = graph.store(Field(x.axes, narrow(widen(x.value), bfloat16))).field
    return replace(node, operands=(rounded, weight))


def _as_bfloat16(graph: Graph, x: Field) -> Field:
    return graph.store(Field(x.axes, cast(x.value, bfloat16))).field


def _in_int8(graph: Graph, node: Library) -> Library:
    """Each row or image has a step, and so has each column or filter."""
    return _in_integers(graph, node, round_activations(graph, node.operands[0], channel_axis(node)))


def _with_fixed_steps(graph: Graph, node: Library, note: Calibrated, fixed: FixedSteps) -> Library:
    (x, weight, steps, *_), rows = node.operands, fixed.operand(node)
    channel = positions(weight.axes)[1 if isinstance(note.product, Conv) else -2]
    operands = x, Field(weight.axes, widen(weight.value) * steps.at(channel))
    plain = replace(node, operation=note.product, operands=operands, value=fixed.epilogue(node))
    return _in_integers(graph, plain, rows, has_fixed_zero=True)


def _in_integers(
    graph: Graph, node: Library, rows: Activations, has_fixed_zero: bool = False
) -> Library:
    weight, product = node.operands[1], node.operation
    assert isinstance(product, Matmul | Conv)
    row, column = row_and_column(node)
    if isinstance(product, Matmul):
        weight = transposed(weight)
    elif reads_colours(node):
        product, rows, weight = rows_as_channels(graph, product, rows, weight)
    else:
        # The integer 0 does not stand for 0.0, so the product cannot do the padding.
        rows = rows.padded(graph, product.padding)
        product = replace(product, padding=(0,) * len(product.padding))
    columns = round_weights(graph, weight, len(column))
    integers = columns.integers if isinstance(product, Conv) else transposed(columns.integers)
    result = result_of(int32)
    excess = rows.zeros.at(*row) * columns.totals.at(*column)
    if has_fixed_zero:
        totals = columns.totals
        excess = graph.pack(Field(totals.axes, totals.value * rows.zeros.value)).at(*column)
    exact: Expr = result - excess
    scaled = cast(exact, float32) * columns.steps.at(*column) * rows.steps.at(*row)
    return replace(
        node,
        operation=IntegerProduct(product, has_short_sums=True),
        operands=(rows.integers, integers),
        result=result,
        value=replace_terms(node.value, {node.result: scaled}),
    )


def _in_groups(graph: Graph, node: Library, bits: int) -> Library:
    """Activations have 8 bits, whatever the weights have."""
    a = round_activation_groups(graph, node.operands[0], _GROUP)
    b = round_weight_groups(graph, transposed(node.operands[1]), _GROUP, bits)
    operands = a.integers, transposed(b.integers), a.steps, transposed(b.steps)
    return replace(node, operation=GroupedMatmul(_GROUP, bits), operands=operands)
