"""The ways in which a GPU can compute each library node, with what each should cost.

The figures in the cost model are estimates for a data-centre card, and not measurements.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from docc.gpu.attention import FusedAttention
from docc.gpu.fragments import panel_depth
from docc.gpu.gemm import TiledMatmul
from docc.gpu.hardware import SHARED_BYTES, VECTOR_BYTES, Gpu, MatrixInstruction
from docc.gpu.ordered import MergeSort, SegmentedScan
from docc.gpu.target import Rounding
from docc.gpu.tiles import Tile
from docc.passes.implement import Plan, Site
from docc.sdfg.dtypes import float32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Library, Operation, axes_of, positions
from docc.sdfg.operations import Argsort, Attention, Conv, Matmul, Scan
from docc.sdfg.scalar import (
    TRUE,
    Expr,
    Memlet,
    all_of,
    fresh_axes,
    guarded,
    op,
    reduce,
    within,
)
from docc.sdfg.strides import unflatten
from docc.sdfg.symbolic import Size, ceil_div, coefficient, hint, span, volume

_SHAPES = ((128, 128), (128, 64), (64, 64), (32, 64), (32, 32), (16, 64))
_LOAD_CYCLES = 600
"""From asking for a step's operands to having them."""
_SHARED_BYTES_PER_CYCLE, _CACHE_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 128, 32, 12
"""What one processor gets while the others ask too."""
_LAUNCH_CYCLES = 4000
"""For one more kernel in a graph, with the wait for the last blocks of the one before."""
_RESIDENT_BLOCKS = 2
_OFFERED = 8
"""Plans for one product. Tuning compiles and times each."""


def plans_for(site: Site, gpu: Gpu, rounding: Rounding) -> Iterator[Plan]:
    node, dtype = site.node, site.node.operands[0].dtype
    if any(0 in operand.shape for operand in node.operands):
        return
    may_round = rounding.conv if isinstance(node.operation, Conv) else rounding.matmul
    instruction = gpu.instruction_for(dtype, may_round and site.fast_math)
    match node.operation:
        case Matmul() if dtype.is_float:
            yield from _matmul(site, gpu, instruction)
        case Conv() as conv if dtype.is_float and span(node.operands[1].shape[1])[0] >= 1:
            yield from _conv(site, conv, gpu, instruction)
        case Attention() as attention if dtype.arithmetic is float32 and site.fast_math:
            yield from _attention(node, attention, gpu, instruction)
        case Scan(name):
            yield _in_place("segmented", node, SegmentedScan(name))
        case Argsort(descending):
            yield _in_place("merge", node, MergeSort(descending))


def _in_place(name: str, node: Library, operation: Operation, cost: float = 0) -> Plan:
    return Plan(name, cost, lambda graph: graph.add(replace(node, operation=operation)))


def _matmul(site: Site, gpu: Gpu, instruction: MatrixInstruction) -> Iterator[Plan]:
    a, b = site.node.operands
    *batch, depth, columns = b.shape
    # A single column is a reduction for each row, which a map does better than a tile.
    if columns != 1:
        turned = Field.of((*batch, columns, depth), lambda *at: b.at(*at[:-2], at[-1], at[-2]))
        yield from _products(site, replace(site.node, operands=(a, turned)), gpu, instruction)


def _conv(site: Site, conv: Conv, gpu: Gpu, instruction: MatrixInstruction) -> Iterator[Plan]:
    node, (image, weight) = site.node, site.node.operands
    (n, _, *pixels), (filters, channels, *window) = node.shape, weight.shape
    if channels == 1 and conv.groups > 1:
        yield Plan("depthwise", 0, lambda graph: _expand_depthwise(graph, site))
        return
    columns = filters // conv.groups
    rows, depth = volume([n, *pixels]), volume([*window, channels])

    def sample(g: Size, row: Size, k: Size) -> Expr:
        (batch, *place), (*tap, c) = unflatten(row, [n, *pixels]), unflatten(k, [*window, channels])
        pixel = conv.pixel(place, tap)
        sides = zip(pixel, image.shape[2:], conv.padding, strict=True)
        inside = all_of(within(i, extent) for i, extent, padding in sides if padding)
        return guarded(image.at(batch, g * channels + c, *pixel), inside)

    def tap(g: Size, column: Size, k: Size) -> Expr:
        *place, c = unflatten(k, [*window, channels])
        return weight.at(g * columns + column, c, *place)

    axes = axes_of((conv.groups, rows, columns))
    g, row, column = positions(axes)
    batch, *place = unflatten(row, [n, *pixels])
    operands = (
        Field.of((conv.groups, rows, depth), sample),
        Field.of((conv.groups, columns, depth), tap),
    )
    moved = replace(node.over(axes, (batch, g * columns + column, *place)), operands=operands)
    yield from _products(site, moved, gpu, instruction)


def _expand_depthwise(graph: Graph, site: Site) -> None:
    """The reference expansion is the right kernel, once the weights have their channels inside."""
    image, weight = site.node.operands
    if site.is_constant(weight):
        weight = graph.pack(weight, [*range(1, len(weight.shape)), 0])
    graph.expand(replace(site.node, operands=(image, weight)))


def _products(
    site: Site, node: Library, gpu: Gpu, instruction: MatrixInstruction
) -> Iterator[Plan]:
    """For a node that has the operands of a `TiledMatmul`."""
    a, b = node.operands
    depth = a.shape[-1]

    def plan(operation: TiledMatmul, splits: int) -> Plan:
        def apply(graph: Graph) -> None:
            operands = [_packed(graph, x) if site.is_constant(x) else x for x in (a, b)]
            if splits == 1:
                graph.add(replace(node, operation=operation, operands=tuple(operands)))
            else:
                graph.finish_with(node, _split(graph, operation, operands, splits))

        name = f"{operation.tile.rows}x{operation.tile.columns} in {splits}"
        return Plan(name, _cycles(gpu, operation, node, splits), apply)

    plans = []
    for operation in tilings(gpu, instruction, hint(depth)):
        plans.append(plan(operation, 1))
        if site.fast_math and isinstance(depth, int) and depth % operation.depth == 0:
            steps = depth // operation.depth
            plans += [plan(operation, n) for n in range(2, min(steps, 65)) if steps % n == 0]
    yield from sorted(plans, key=lambda plan: plan.cost)[:_OFFERED]


def tilings(gpu: Gpu, instruction: MatrixInstruction, depth: int) -> Iterator[TiledMatmul]:
    """Each shape of tile, with the deepest step that shared memory holds and the depth fills."""
    for rows, columns in _SHAPES:
        # Few warps with large parts read shared memory least, but each sum takes a register.
        registers = rows * columns * instruction.dtype.arithmetic.bytes // 4
        is_crowded = instruction.is_plain and registers > 4 * gpu.warp * 64
        warps = (1, 4) if rows == 16 else (2, 4) if is_crowded else (2, 2)
        if registers > 128 * 128:
            continue
        for panels in (4, 2, 1):
            operation = TiledMatmul(instruction, Tile(rows, columns, warps), panels)
            if (panels == 1 or operation.depth <= depth) and operation.shared_bytes <= SHARED_BYTES:
                yield operation
                break


def _cycles(gpu: Gpu, operation: TiledMatmul, node: Library, splits: int) -> float:
    *batch, rows, columns = node.shape
    tile = operation.tile
    tiles = hint(volume([*batch, ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)]))
    waves = -(-tiles * splits // gpu.processors)
    steps = hint(ceil_div(node.operands[0].shape[-1], operation.depth * splits))
    step = max(waves * _busy_cycles(operation), _LOAD_CYCLES * -(-waves // _RESIDENT_BLOCKS))
    results = tiles * splits * tile.rows * tile.columns * float32.bytes / gpu.processors
    writing = results / _MEMORY_BYTES_PER_CYCLE
    return steps * step + writing + (splits > 1) * (_LAUNCH_CYCLES + writing)


def _busy_cycles(operation: TiledMatmul) -> float:
    """For one step of one block. Half of the fetching is taken to overlap with the rest."""
    tile, instruction = operation.tile, operation.instruction
    line = operation.depth * instruction.dtype.bytes
    fetched = (tile.rows + tile.columns) * line
    read = (tile.rows * tile.warps[1] + tile.columns * tile.warps[0]) * line
    # Lanes that read one chunk are served together, but not as fast as a single lane.
    shared = (fetched + read * (3 if instruction.is_plain else 1)) / _SHARED_BYTES_PER_CYCLE
    products = tile.rows * tile.columns * operation.depth / instruction.rate
    return max(products, shared) + fetched / _CACHE_BYTES_PER_CYCLE / 2


def _split(graph: Graph, operation: TiledMatmul, operands: list[Field], splits: int) -> Field:
    """Few tiles leave most processors idle. Parts of the depth then become one more batch axis."""

    def parts(x: Field) -> Field:
        depth = x.shape[-1] // splits
        shape = (splits, *x.shape[:-1], depth)
        return Field.of(shape, lambda part, *at: x.at(*at[:-1], part * depth + at[-1]))

    a, b = map(parts, operands)
    partial = graph.call(operation, [a, b], (*a.shape[:-1], b.shape[-2]), a.dtype.arithmetic)
    (part,) = fresh_axes([splits])
    return Field.of(partial.shape[1:], lambda *at: reduce("add", [part], partial.at(part, *at)))


def _packed(graph: Graph, matrix: Field) -> Field:
    """Weights with aligned lines along the depth. Those of a linear layer are so already."""
    value, chunk = matrix.value, VECTOR_BYTES // matrix.dtype.bytes
    *outer, depth = matrix.shape
    if isinstance(value, Memlet) and value.guard is TRUE and depth % chunk == 0:
        offset = graph.containers[value.container].offset(value.indices)
        if coefficient(offset, matrix.axes[-1]) == 1 and (offset - matrix.axes[-1]) % chunk == 0:
            return matrix
    # Broadcast axes stay broadcast.
    stored = [axis in value.free for axis in matrix.axes[:-1]]
    shape = [extent if is_stored else 1 for extent, is_stored in zip(outer, stored, strict=True)]
    padded = Field.of(
        (*shape, ceil_div(depth, chunk) * chunk),
        lambda *at: guarded(matrix.at(*at), op("lt", at[-1], depth)),
    )
    copy = graph.pack(padded)
    return Field.of(
        matrix.shape,
        lambda *at: copy.at(*(i * s for i, s in zip(at, stored, strict=False)), at[-1]),
    )


def _attention(
    node: Library, attention: Attention, gpu: Gpu, instruction: MatrixInstruction
) -> Iterator[Plan]:
    q, _, v, *_ = node.operands
    features = q.shape[-1], v.shape[-1]
    if not (isinstance(features[0], int) and isinstance(features[1], int)) or features[1] > 128:
        return
    for queries, keys in ((64, 64), (32, 64), (32, 32)):
        operation = FusedAttention(
            attention, instruction, queries, keys, (features[0], features[1])
        )
        if operation.shared_bytes <= SHARED_BYTES and keys % panel_depth(instruction) == 0:
            blocks = hint(volume(q.shape[:-2]) * ceil_div(q.shape[-2], queries))
            products = queries * keys * (features[0] + features[1]) / instruction.rate
            step = -(-blocks // gpu.processors) * products + 2 * _LOAD_CYCLES
            cost = hint(ceil_div(v.shape[-2], keys)) * step
            yield _in_place(f"fused {queries}x{keys}", node, operation, cost)
