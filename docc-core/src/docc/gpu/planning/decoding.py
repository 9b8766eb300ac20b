"""The plans for a few rows, as in decoding a token, and for products of integers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from docc.gpu.hardware import VECTOR_BYTES, Gpu
from docc.gpu.kernels import dots
from docc.gpu.kernels.choice import FEW_ROWS, ByRows
from docc.gpu.kernels.few_queries import AttentionInParts, MergedParts, lanes_for_key
from docc.gpu.kernels.maps import RESIDENT_THREADS
from docc.gpu.kernels.writer import GpuOperation, power_of_two_below
from docc.passes.implement import Plan, Planned, Site
from docc.schedule.packing import pack, plain_offset, transposed
from docc.sdfg.dtypes import float32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Library
from docc.sdfg.operations import Attending, GroupedMatmul
from docc.sdfg.scalar import guarded, op
from docc.sdfg.symbolic import Size, ceil_div, coefficient, hint, span, volume

_FEWEST_MEMBERS = 8
"""They read 128 neighbouring bytes, which is a line of the cache."""
_MANY_COLUMNS = 4096
"""With these the GPU is busy even if each load of a row serves two columns."""
_TILE = 4
"""The side of a group's results, for many rows of integers."""
_MOST_PARTS, _WARPS_PER_PROCESSOR = 64, 16


def has_few_rows(x: Field) -> bool:
    return span(x.shape[-2])[1] <= FEW_ROWS


def may_have_few_rows(x: Field) -> bool:
    """A second kernel is worth compiling only for a size that can be 1, as that of tokens can."""
    return has_few_rows(x) or span(x.shape[-2])[0] <= 1


def aligned(graph: Graph, matrix: Field) -> Field:
    """With lines of whole chunks along the depth. The weights of a linear layer are so already."""
    offset, chunk = plain_offset(graph, matrix), VECTOR_BYTES // matrix.dtype.bytes
    (*outer, depth), k = matrix.shape, matrix.axes[-1]
    is_contiguous = offset is not None and coefficient(offset, k) == 1
    if offset is not None and is_contiguous and depth % chunk == 0 and (offset - k) % chunk == 0:
        return matrix
    padded = Field.of(
        (*outer, ceil_div(depth, chunk) * chunk),
        lambda *at: guarded(matrix.at(*at), op("lt", at[-1], depth)),
    )
    return Field.of(matrix.shape, pack(graph, padded, kept=1).at)


def _with_dots(
    many: GpuOperation, kind: Callable[..., dots.Dots], gpu: Gpu, a: Field, b: Field
) -> Planned:
    """`many`, with dots of this kind in its place on the calls that have few rows."""
    if not may_have_few_rows(a):
        return many
    # If their number is not fixed, each row has groups of its own.
    rows = a.shape[-2] if isinstance(a.shape[-2], int) else 1
    columns = 2 if hint(b.shape[-2]) >= _MANY_COLUMNS else 1
    few = kind(rows, columns, _members(gpu, b, volume(b.shape[:-1]) // columns, rows * columns))
    return few if has_few_rows(a) else ByRows(few, many)


def _members(gpu: Gpu, b: Field, groups: Size, results: int) -> int:
    """As many as keep the GPU busy, if each still gets two chunks."""
    useful = min(gpu.processors * RESIDENT_THREADS // max(hint(groups), 1), dots.THREADS)
    least = max(_FEWEST_MEMBERS, 2 * results - 1)
    return power_of_two_below(max(min(useful, hint(dots.chunks_of(b)) // 2), least))


def float_plan(node: Library, many: GpuOperation, gpu: Gpu) -> Plan:
    """For a node that has the operands of `Dots`, with constant weights."""
    a, b = node.operands

    def apply(graph: Graph) -> None:
        operation = _with_dots(many, dots.FloatDots, gpu, a, b)
        graph.add(replace(node, operation=operation, operands=(a, aligned(graph, b))))

    return Plan("dots" if has_few_rows(a) else "dots or tiles", 0, apply)


def integer_plans(site: Site, gpu: Gpu) -> Iterator[Plan]:
    """For a `GroupedMatmul`, or an `IntegerProduct` of matrices."""
    node, product = site.node, site.node.operation
    a, b, *steps = node.operands
    b = transposed(b)
    if not isinstance(b.shape[-1], int):
        return
    kind: Callable[..., dots.Dots] = partial(dots.ByteDots, row_type=a.dtype)
    if isinstance(product, GroupedMatmul):
        if product.bits not in (4, 8) or product.group * product.bits % (8 * VECTOR_BYTES):
            return
        kind, steps = partial(dots.GroupedDots, product=product), [steps[0], transposed(steps[1])]
        b = dots.in_nibbles(b) if product.bits == 4 else b
    groups = volume(node.shape) // _TILE**2
    many = kind(_TILE, _TILE, _members(gpu, b, groups, _TILE**2))

    def apply(graph: Graph) -> None:
        operands = aligned(graph, a), aligned(graph, b), *steps
        graph.add(replace(node, operation=_with_dots(many, kind, gpu, a, b), operands=operands))

    yield Plan("dots", 0, apply)


def suits_parts(attention: Attending, gpu: Gpu, operands: Sequence[Field]) -> bool:
    """Whether it may be a few queries over a cache, of which a warp can hold a key."""
    q, k, v, *_ = operands
    is_cached = not attention.causal and q.shape[-2] != k.shape[-2]
    return is_cached and may_have_few_rows(q) and lanes_for_key(k, v) <= gpu.warp


def attend_in_parts(
    graph: Graph, node: Library, gpu: Gpu, many: GpuOperation | None = None
) -> None:
    """`many` is for calls with more than a few queries, if there can be such."""
    attention, (q, _, v, *_) = node.operation, node.operands
    assert isinstance(attention, Attending)
    busy = gpu.processors * _WARPS_PER_PROCESSOR // max(hint(volume(q.shape[:-2])), 1)
    parts = power_of_two_below(int(min(busy, _MOST_PARTS, span(v.shape[-2])[1] / 8)))
    first, second = AttentionInParts(attention, parts), MergedParts(attention)
    sums = graph.call(ByRows(first) if many else first, node.operands, first.shape(q, v), float32)
    if many:
        graph.add(replace(node, operation=ByRows(second, many, 1), operands=(*node.operands, sums)))
    else:
        graph.add(replace(node, operation=second, operands=(sums,)))
