"""Multiply integers, where a model that arrives quantised multiplies the floats they stand for.

    y[m, n] = matmul((p[m, k] - zero) * step, q[k, n] * unit[n] + offset[n])

becomes

    y[m, n] = (integer_matmul(p, q) - zero * total[n]) * step * unit[n] + sum[m] * offset[n]

with the sums of `q` and of the first operand over k. If only the weights are quantised, the first
operand is written in digits of 8 bits, each of which is a row of the product.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from docc.passes.dequantized.affine import Affine, as_affine, limits
from docc.passes.quantize.steps import in_groups, over_rest, padded, row_and_column, two_to_a_byte
from docc.passes.simplify import remove_dead_nodes
from docc.passes.usage import Usage, constants
from docc.schedule.packing import transposed
from docc.sdfg.dtypes import bfloat16, float32, int8, int32, uint8
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import SDFG, Field, Library, Map, Node, Operation, axes_of, positions
from docc.sdfg.operations import Conv, GroupedMatmul, IntegerProduct, Matmul
from docc.sdfg.scalar import (
    Expr,
    Memlet,
    Op,
    cast,
    const,
    equal,
    fresh_axes,
    memlets,
    op,
    reduce,
    select,
    widen,
)
from docc.sdfg.symbolic import Size, span, volume

_DEEPEST = 1 << 15
"""A sum of this many products of 255 and 128 fits in int32."""
_GROUPS = (64, 32, 16)
_RADIX = 254
"""What a digit leaves is at most half of its step, which the next counts from -127 to 127."""


def integer_products(rounds_activations: bool) -> Callable[[SDFG], SDFG]:
    """Float activations get two digits, which hold them to 1 part in 64,000, unless it `rounds`."""

    def multiply_integers(sdfg: SDFG) -> SDFG:
        if not any(c.dtype in (int8, uint8) for c in sdfg.containers.values()):
            return sdfg
        graph, usage, constant = Graph.refilling(sdfg), Usage(sdfg), constants(sdfg)
        for node in sdfg.body:
            graph.origin = node.origin
            if isinstance(node, Library) and (
                result := _product(graph, usage, node, constant, 2 - rounds_activations)
            ):
                graph.finish_with(node, result)
            else:
                graph.add(node)
        return remove_dead_nodes(graph.finish())

    return multiply_integers


@dataclass(frozen=True)
class _Operand:
    """Its axes are those of the result that it spans, then the channels, then any window."""

    floats: Field
    form: Affine

    def field(self, value: Expr) -> Field:
        return Field(self.floats.axes, value)

    @property
    def integers(self) -> Field:
        return self.field(self.form.integer)

    def stored(self, graph: Graph) -> _Operand:
        """With its integers in a container of int8, which whatever makes them can then write."""
        return replace(
            self, form=replace(self.form, integer=graph.store(self.integers).field.value)
        )

    def is_uniform(self, rank: int) -> bool:
        """Whether all terms of a sum are scaled alike."""
        terms = self.form.zero, self.form.step, self.form.offset
        return all(term.free.isdisjoint(self.floats.axes[rank:]) for term in terms)

    def leading(self, value: Expr, at: Sequence[Size]) -> Expr:
        """A value that depends only on the first axes."""
        return self.field(value).at(*at, *[0] * (len(self.floats.axes) - len(at)))

    @property
    def whole_offset(self) -> Expr | None:
        """What is added to `integer * step`."""
        if not self.form.has_zero:
            return self.form.offset if self.form.has_offset else None
        return self.form.offset - cast(self.form.zero, float32) * self.form.step


def _product(
    graph: Graph, usage: Usage, node: Library, constant: set[str], digits: int
) -> Field | None:
    """The node's result, from nodes that it adds. If it gives None, those are dead."""
    product = node.operation
    if not isinstance(product, Matmul | Conv) or getattr(product, "groups", 1) != 1:
        return None
    if constant.issuperset(node.reads):
        return None
    x, weight = node.operands
    rank = 1 if isinstance(product, Conv) else len(node.axes) - 1
    weight = weight if isinstance(product, Conv) else transposed(weight)
    x_form, weight_form = (as_affine(usage, operand.value) for operand in (x, weight))
    if not weight_form or span(volume(weight.shape[rank:]))[1] > _DEEPEST:
        return None
    columns, rows = _Operand(weight, weight_form), x_form and _Operand(x, x_form)
    if rows and (rows.form.has_offset or not rows.is_uniform(rank)):
        rows = None

    if node.result.dtype is int32:
        is_plain = rows and rows.form.is_integer and weight_form.is_integer
        if rows and is_plain and columns.whole_offset is None and isinstance(product, Matmul):
            return _exact_sums(graph, node, product, rows.stored(graph), columns, rank)
        return None
    if node.result.dtype is not float32:
        return None
    if not rows and weight_form.is_integer and not _is_scaled(usage, node, constant):
        return None  # Nobody has quantised such a matrix, so its product keeps all precision.
    is_constant = all(access.container in constant for access in memlets(weight.value))
    is_uniform = rows and columns.is_uniform(rank)
    group = next((size for size in _GROUPS if _has_groups(columns, size)), None)
    if group and is_constant and (weight_form.bits == 4 or not is_uniform):
        return _in_groups(graph, rows or x, columns, group, digits)
    if not rows or not is_uniform:
        return None
    if isinstance(product, Conv) and any(product.padding):
        low, high = limits(usage, rows.form.zero)
        if low < -128 or high > 127:
            return None
        rows = _padded(rows, product.padding)
        product = replace(product, padding=(0,) * len(product.padding))
    return _in_one_sum(graph, node, product, rows.stored(graph), columns, rank)


def _is_scaled(usage: Usage, node: Node, constant: set[str]) -> bool:
    """Whether its result is only multiplied by weights, which are then the product's steps."""
    match [usage.nodes[at] for at in usage.readers[node.writes[0]]]:
        case [Map(value=Op("mul", _) | Op("narrow", (Op("mul", _),))) as scaling]:
            return not constant.isdisjoint(scaling.reads)
        case [Map(value=Memlet() | Op("cast" | "narrow", _)) as copy]:
            return _is_scaled(usage, copy, constant)
    return False


# With one step for each row and each column


def _exact_sums(
    graph: Graph, node: Library, product: Matmul | Conv, x: _Operand, weight: _Operand, rank: int
) -> Field:
    """Of `(integer - zero) * integer`."""
    matrix = weight.integers if isinstance(product, Conv) else transposed(weight.integers)
    sums = graph.call(IntegerProduct(product), [x.integers, matrix], node.shape, int32)
    if not x.form.has_zero:
        return sums
    row, column = row_and_column(node)
    totals = graph.store(_sums(weight.field(cast(weight.form.integer, int32)), rank))
    return Field(node.axes, sums.value - x.leading(x.form.zero, row) * totals.at(*column))


def _in_one_sum(
    graph: Graph, node: Library, product: Matmul | Conv, x: _Operand, weight: _Operand, rank: int
) -> Field:
    row, column = row_and_column(node)
    exact = _exact_sums(graph, node, product, x, weight, rank).value
    value = cast(exact, float32) * weight.leading(weight.form.step, column)
    if (offset := weight.whole_offset) is not None:
        centred = x.field(cast(x.form.integer, int32) - x.form.zero)
        if isinstance(product, Conv):
            sums = _window_sums(graph, product, centred, weight.floats.shape[2:])
            total = sums.at(*row, 0, *positions(node.axes)[2:])
        else:
            total = graph.store(_sums(centred, rank)).at(*row)
        value += cast(total, float32) * weight.leading(offset, column)
    return Field(node.axes, value * x.leading(x.form.step, row))


def _window_sums(graph: Graph, conv: Conv, image: Field, window: Sequence[Size]) -> Field:
    def pixel(n: Size, _: Size, *place: Size) -> Expr:
        (c,) = fresh_axes(image.shape[1:2])
        return reduce("add", [c], image.at(n, c, *place))

    pixels = graph.store(Field.of((image.shape[0], 1, *image.shape[2:]), pixel)).field
    ones = Field.of((1, 1, *window), lambda *_: const(1, int32))
    return graph.store(conv.expand(graph, pixels, ones)).field


def _padded(image: _Operand, padding: Sequence[int]) -> _Operand:
    """With the integer that stands for 0.0."""
    integers = padded(image.integers, padding, image.field(image.form.zero))
    return _Operand(integers, replace(image.form, integer=integers.value))


# With a step for each group of a column's weights


@dataclass(frozen=True)
class _FloatMatmul(Operation):
    """It becomes a `Matmul` only after `quantize`, which must not round it."""

    def expand(self, graph: Graph, *operands: Field) -> Field:
        a, b = operands
        return graph.call(Matmul(), operands, (a.shape[0], b.shape[1]), float32)


def _has_groups(weight: _Operand, size: int) -> bool:
    if len(weight.floats.axes) != 2 or weight.floats.shape[1] % size != 0:
        return False
    form = weight.form
    fields = (in_groups(weight.field(term), size) for term in (form.zero, form.step, form.offset))
    return all(field.axes[2] not in field.value.free for field in fields)


def _in_groups(
    graph: Graph, x: _Operand | Field, weight: _Operand, group: int, digits: int
) -> Field:
    def by_group(operand: _Operand, value: Expr) -> Field:
        groups = in_groups(operand.field(value), group)
        return Field.of(groups.shape[:2], lambda *at: groups.at(*at, 0))

    if isinstance(x, Field):
        floats, (integers, steps) = x, _in_digits(graph, x, group, digits)
    else:
        floats, digits = x.floats, 1
        integers, steps = graph.store(x.integers).field, by_group(x, x.form.step)
    matrix = two_to_a_byte(graph, weight.integers) if weight.form.bits == 4 else weight.integers
    units = by_group(weight, weight.form.step)
    shape = floats.shape[0], matrix.shape[0]

    def multiplied(factors: Field) -> Field:
        operands = integers, transposed(matrix), steps, transposed(factors)
        product = GroupedMatmul(group, weight.form.bits)
        rows = graph.call(product, operands, (integers.shape[0], shape[1]), float32)
        return Field.of(
            shape, lambda m, n: _total(rows.at(m * digits + d, n) for d in range(digits))
        )

    if units.axes[1] in units.value.free:
        is_narrow = all(access.dtype is bfloat16 for access in memlets(units.value))
        stored = cast(units.value, bfloat16 if is_narrow else float32)
        terms = [multiplied(Field(units.axes, stored)).value]
    else:
        sums = multiplied(Field(units.axes, const(1, bfloat16)))
        terms = [sums.value * units.at(positions(sums.axes)[1], 0)]
    m, n = positions(axes := axes_of(shape))

    if isinstance(x, _Operand) and x.form.has_zero:
        totals = graph.store(_sums(weight.field(cast(matrix.value, float32) * weight.form.step), 1))
        terms.append(x.leading(cast(x.form.zero, float32) * -x.form.step, [m]) * totals.at(n))
    if (offset := weight.whole_offset) is not None:

        def rounded_sum(row: Size, g: Size) -> Expr:
            # The offset cancels most of the product, so it must meet the same rounded values.
            places = [(row * digits + d, g) for d in range(digits)]
            return _total(cast(whole.at(*at), float32) * steps.at(*at) for at in places)

        if isinstance(x, Field):
            whole = _sums(in_groups(Field(integers.axes, cast(integers.value, int32)), group), 2)
            exact = Field.of((shape[0], steps.shape[1]), rounded_sum)
        else:
            exact = _sums(in_groups(Field(floats.axes, widen(floats.value)), group), 2)
        sums = graph.store(exact).field
        offsets = graph.store(by_group(weight, offset)).field
        terms.append(graph.call(_FloatMatmul(), [sums, transposed(offsets)], shape, float32).value)
    return Field(axes, _total(iter(terms)))


def _in_digits(graph: Graph, x: Field, group: int, count: int) -> tuple[Field, Field]:
    """`count` rows of integers for each of its own, and their steps. An infinity gives NaN."""
    groups = in_groups(Field(x.axes, widen(x.value)), group)
    rows, width, _ = groups.shape

    def first_step(row: Size, g: Size) -> Expr:
        (k,) = fresh_axes([group])
        return op("max", reduce("max", [k], op("abs", groups.at(row, g, k))) / 127, 2.0**-118)

    def integer(row: Size, d: Size, g: Size, k: Size) -> Expr:
        exact = groups.at(row, g, k) * (1 / first.at(row, g))
        rest = (exact - op("rint", exact)) * _RADIX
        return cast(op("rint", select(equal(d, 0), exact, rest)), int8)

    def step(row: Size, g: Size) -> Expr:
        return first.at(row // count, g) * select(
            equal(row % count, 0), const(1, float32), 1 / _RADIX
        )

    first = graph.pack(Field.of((rows, width), first_step))
    digits = graph.pack(Field.of((rows, count, width, group), integer))
    integers = Field.of(
        (rows * count, x.shape[1]),
        lambda row, k: digits.at(row // count, row % count, k // group, k % group),
    )
    return integers, Field.of((rows * count, width), step)


def _sums(x: Field, rank: int) -> Field:
    """Over all but the first `rank` axes."""
    return Field.of(x.shape[:rank], lambda *at: over_rest("add", x, at, lambda term: term))


def _total(terms: Iterator[Expr]) -> Expr:
    first = next(terms)
    return sum(terms, first)
