"""The ways in which a GPU can compute each library node, with what each should cost.

The figures in the cost model are estimates for a data-centre card, and not measurements.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from docc.gpu.hardware import SHARED_BYTES, Gpu, MatrixInstruction, Rounding
from docc.gpu.kernels.attention import FusedAttention
from docc.gpu.kernels.fetching import copies_ahead
from docc.gpu.kernels.fragments import panel_depth
from docc.gpu.kernels.gemm import TiledMatmul
from docc.gpu.kernels.ordered import MergeSort, SegmentedScan
from docc.gpu.kernels.tiles import BlockTile
from docc.gpu.planning import decoding
from docc.passes.implement import Plan, Site
from docc.schedule.convolution import as_product
from docc.schedule.packing import transposed
from docc.schedule.splitting import reduce_parts
from docc.sdfg.dtypes import float32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Library, Operation, axes_of, positions
from docc.sdfg.operations import (
    Argsort,
    Attending,
    Conv,
    GroupedMatmul,
    IntegerProduct,
    Matmul,
    Scan,
)
from docc.sdfg.strides import unflatten
from docc.sdfg.symbolic import ceil_div, hint, span, volume

_SHAPES = ((128, 128), (128, 64), (64, 64), (32, 64), (32, 32), (16, 64))
_SCORE_SHAPES = ((128, 64), (64, 64), (64, 32), (32, 32), (32, 16))
_WIDEST_VALUE = 128
_LOAD_CYCLES = 600
"""From asking for a step's operands to having them."""
_SHARED_BYTES_PER_CYCLE, _CACHE_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 128, 32, 12
"""What one processor gets while the others ask too."""
_LAUNCH_CYCLES = 4000
"""For one more kernel in a graph, with the wait for the last blocks of the one before."""
_SCORE_RATE = 16
"""Scores that one processor turns into weights in a cycle."""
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
        case GroupedMatmul() | IntegerProduct(Matmul()):
            yield from decoding.integer_plans(site, gpu)
        case Attending() as attention if dtype.arithmetic is float32 and site.fast_math:
            yield from _attention(node, attention, gpu, instruction)
        case Scan(name):
            yield _in_place("segmented", node, SegmentedScan(name))
        case Argsort(descending):
            yield _in_place("merge", node, MergeSort(descending))


def _in_place(name: str, node: Library, operation: Operation, cost: float = 0) -> Plan:
    return Plan(name, cost, lambda graph: graph.add(replace(node, operation=operation)))


def _matmul(site: Site, gpu: Gpu, instruction: MatrixInstruction) -> Iterator[Plan]:
    a, b = site.node.operands
    # A single column is a reduction for each row, which a map does better than a tile.
    if b.shape[-1] == 1:
        return
    b = transposed(b)
    node = replace(site.node, operands=(a, b))
    # Dots want their weights aligned, which costs nothing only if those are constant.
    if not (site.is_constant(b) and decoding.may_have_few_rows(a)):
        yield from _products(site, node, gpu, instruction)
        return
    tiled = tilings(gpu, instruction, hint(a.shape[-1]))
    many = min(tiled, key=lambda operation: _cycles(gpu, operation, node, 1))
    yield decoding.float_plan(node, many, gpu)


def _conv(site: Site, conv: Conv, gpu: Gpu, instruction: MatrixInstruction) -> Iterator[Plan]:
    if site.node.operands[1].shape[1] == 1 and conv.groups > 1:
        yield Plan("depthwise", 0, lambda graph: _expand_depthwise(graph, site))
        return
    node = as_product(site.node, conv)
    (windows, taps), (groups, *pixels, columns) = node.operands, node.shape
    window = taps.shape[1:-1]
    # The kernel takes one axis of rows, and one of depth.
    rows, depth = volume(pixels), volume(window)
    a = Field.of(
        (groups, rows, depth),
        lambda g, row, k: windows.at(g, *unflatten(row, pixels), *unflatten(k, window)),
    )
    b = Field.of((groups, columns, depth), lambda g, o, k: taps.at(g, *unflatten(k, window), o))
    axes = axes_of((groups, rows, columns))
    g, row, column = positions(axes)
    node = node.over(axes, (g, *unflatten(row, pixels), column))
    yield from _products(site, replace(node, operands=(a, b)), gpu, instruction)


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
            operands = [decoding.aligned(graph, x) if site.is_constant(x) else x for x in (a, b)]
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
    # A third stage lets a copy take two steps. Loads into registers get only one anyway.
    stages = 3 if copies_ahead(gpu, instruction) else 2
    for rows, columns in _SHAPES:
        # Few warps with large parts read shared memory least, but each sum takes a register.
        registers = rows * columns * instruction.dtype.arithmetic.bytes // 4
        is_crowded = instruction.is_plain and registers > 4 * gpu.warp * 64
        warps = (1, 4) if rows == 16 else (2, 4) if is_crowded else (2, 2)
        if registers > 128 * 128:
            continue
        for units in (4, 2, 1):
            tile, step = BlockTile(rows, columns, warps), units * panel_depth(instruction)
            operation = TiledMatmul(instruction, tile, step, stages)
            if (units == 1 or step <= depth) and operation.shared_bytes <= SHARED_BYTES:
                yield operation
                break


def _cycles(gpu: Gpu, operation: TiledMatmul, node: Library, splits: int) -> float:
    *batch, rows, columns = node.shape
    tile = operation.tile
    tiles = hint(volume([*batch, ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)]))
    waves = -(-tiles * splits // gpu.processors)
    steps = hint(ceil_div(node.operands[0].shape[-1], operation.depth * splits))
    waiting = _LOAD_CYCLES / (operation.stages - 1) * -(-waves // _RESIDENT_BLOCKS)
    step = max(waves * _busy_cycles(operation), waiting)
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
    return Field.of(partial.shape[1:], lambda *at: reduce_parts("add", partial, at))


def _attention(
    node: Library, attention: Attending, gpu: Gpu, instruction: MatrixInstruction
) -> Iterator[Plan]:
    q, _, v, *bias = node.operands
    features = q.shape[-1], v.shape[-1]
    if not (isinstance(features[0], int) and isinstance(features[1], int)):
        return
    decodes = decoding.suits_parts(attention, gpu, node.operands)
    in_parts = partial(decoding.attend_in_parts, node=node, gpu=gpu)
    if decodes and decoding.has_few_rows(q):
        yield Plan("in parts", 0, in_parts)
        return
    for operation in fusings(gpu, instruction, attention, (features[0], features[1]), bool(bias)):
        queries, keys = operation.queries, operation.keys
        blocks = hint(volume(q.shape[:-2]) * ceil_div(q.shape[-2], queries))
        elements = keys * sum(operation.features)
        # Each warp reads all keys and values.
        reading = operation.warps * elements * instruction.dtype.bytes / _SHARED_BYTES_PER_CYCLE
        busy = max(queries * elements / instruction.rate, reading) + queries * keys / _SCORE_RATE
        step = -(-blocks // gpu.processors) * busy + 2 * _LOAD_CYCLES
        cost = hint(ceil_div(v.shape[-2], keys)) * step
        plan = _in_place(f"fused {queries}x{keys}", node, operation, cost)
        yield replace(plan, apply=partial(in_parts, many=operation)) if decodes else plan


def fusings(
    gpu: Gpu,
    instruction: MatrixInstruction,
    attention: Attending,
    features: tuple[int, int],
    has_bias: bool = False,
) -> Iterator[FusedAttention]:
    """Each shape of tile that fits in shared memory, with sums, scores and bias in registers."""
    # What is left of a thread's 255 beside the operands, which plain products need most of.
    room = 128 if instruction.takes_its_sums else 64 if instruction.is_plain else 80
    for queries, keys in _SCORE_SHAPES if features[1] <= _WIDEST_VALUE else ():
        operation = FusedAttention(attention, instruction, queries, keys, features)
        row = operation.result_tile.columns + keys * (1 + has_bias)
        fits = queries * row <= room * operation.warps * gpu.warp
        if fits and operation.shared_bytes <= SHARED_BYTES and keys % panel_depth(instruction) == 0:
            yield operation
