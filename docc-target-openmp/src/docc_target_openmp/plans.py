"""The ways in which a CPU can compute each library node, with what each should cost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from docc.passes.implement import Plan, Site
from docc.sdfg.dtypes import bfloat16, float32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Library, axes_of, positions
from docc.sdfg.operations import Argsort, Attention, Conv, Matmul, Scan
from docc.sdfg.scalar import Expr, all_of, equal, guarded, widen, within
from docc.sdfg.symbolic import Size, ceil_div, hint, span, volume
from docc_target_openmp.attention import DecodeAttention, TiledAttention
from docc_target_openmp.cpu import Cpu
from docc_target_openmp.depthwise import WIDEST_WINDOW, Depthwise
from docc_target_openmp.gemm import JoinedGroups, TiledMatmul
from docc_target_openmp.microkernel import Tile, tiles_for
from docc_target_openmp.ordered import MergeSort, RunningScan
from docc_target_openmp.outliers import channel_gains
from docc_target_openmp.packing import (
    channels_last,
    pack,
    packed_panels,
    panels,
    weight_type,
    with_contiguous_rows,
)
from docc_target_openmp.winograd import Winograd
from docc_target_openmp.winograd_transforms import FORMS, transformed_weights

_BYTES_PER_CYCLE = 4
"""What one core reads from memory while the others do the same."""


def plans_for(site: Site, cpu: Cpu) -> Iterator[Plan]:
    node = site.node
    if any(0 in operand.shape for operand in node.operands):
        return
    is_float = node.operands[0].dtype.is_float
    match node.operation:
        case Matmul() if is_float:
            yield from _matmul(site, cpu)
        case Conv() as conv if is_float and conv.groups > 1 and node.operands[1].shape[1] == 1:
            yield from _depthwise(site, conv, cpu)
        case Conv() as conv if is_float and span(node.operands[1].shape[1])[0] >= 1:
            yield from _joined_groups(site, conv, cpu)
            yield from _direct(site, conv, cpu)
            yield from _winograd(site, conv, cpu)
        case Attention() as attention:
            yield from _attention(site, attention, cpu)
        case Scan(name):
            yield Plan("running", 0, lambda g: g.add(replace(node, operation=RunningScan(name))))
        case Argsort(descending):
            yield Plan("merge", 0, lambda g: g.add(replace(node, operation=MergeSort(descending))))


def _tiles(site: Site, cpu: Cpu, columns: Size, run: Size) -> list[Tile]:
    """For a product whose depth is contiguous in stretches of `run`."""
    dtype = site.node.operands[1].dtype
    # The instruction for pairs takes subnormal numbers for zero.
    paired = dtype is bfloat16 and cpu.multiplies_pairs and site.fast_math and run % 2 == 0
    return tiles_for(cpu, weight_type(dtype), columns, paired)


def _matmul(site: Site, cpu: Cpu) -> Iterator[Plan]:
    node, (a, b) = site.node, site.node.operands
    rows, columns = a.shape[-2], b.shape[-1]
    # Copying b costs more than a few rows gain from it, and a single column fills one lane.
    if columns == 1 or (span(rows)[1] <= 2 and not site.is_constant(b)):
        return

    def apply(tile: Tile, graph: Graph) -> None:
        operands = with_contiguous_rows(graph, a, narrow=tile.paired), packed_panels(graph, b, tile)
        operation = TiledMatmul(len(a.shape) - 2, 1, columns, tile)
        graph.add(replace(node, operation=operation, operands=operands))

    for tile in _tiles(site, cpu, columns, a.shape[-1]):
        cycles = tile.cycles(volume(a.shape[:-1]), columns, a.shape[-1])
        yield Plan(f"tiled {tile}", cycles, partial(apply, tile))


def _attention(site: Site, attention: Attention, cpu: Cpu) -> Iterator[Plan]:
    node, (q, k, v, *biases) = site.node, site.node.operands
    keys, features = v.shape[-2:]

    def decode(graph: Graph) -> None:
        graph.add(replace(node, operation=DecodeAttention(attention, keys, features)))

    def tiled(graph: Graph) -> None:
        tiles = [tiles_for(cpu, weight_type(k.dtype), columns)[0] for columns in (keys, features)]
        turned = Field.of(
            (*k.shape[:-2], k.shape[-1], keys), lambda *at: k.at(*at[:-2], at[-1], at[-2])
        )
        packed = (packed_panels(graph, x, t) for x, t in zip((turned, v), tiles, strict=True))
        operands = (with_contiguous_rows(graph, q), *packed, *biases)
        operation = TiledAttention(attention, keys, features, *tiles)
        graph.add(replace(node, operation=operation, operands=operands))

    yield Plan("decode", 0, decode) if span(q.shape[-2])[1] <= 3 else Plan("tiled", 0, tiled)


def _direct(site: Site, conv: Conv, cpu: Cpu) -> Iterator[Plan]:
    node, weight = site.node, site.node.operands[1]
    (n, _, *pixels), (filters, channels, *window) = node.shape, weight.shape
    columns = filters // conv.groups
    for tile in _tiles(site, cpu, columns, channels):
        cycles = tile.cycles(conv.groups * n * volume(pixels), columns, volume(window) * channels)
        cost = _overlapped(cycles, hint(volume(weight.shape)) * tile.dtype.bytes)
        operation = TiledMatmul(1, len(window) + 1, columns, tile)
        yield Plan(f"direct {tile}", cost, partial(_add_product, node, conv, operation))


def _add_product(node: Library, conv: Conv, operation: TiledMatmul, graph: Graph) -> None:
    (image, weight), tile = node.operands, operation.tile
    (n, _, *pixels), (filters, channels, *window) = node.shape, weight.shape
    columns, rank = filters // conv.groups, len(window)
    padded = _padded(channels_last(image), conv.padding)
    source = with_contiguous_rows(graph, padded, narrow=tile.paired)
    unpadded = replace(conv, padding=(0,) * rank)

    def sample(g: Size, n: Size, *at: Size) -> Expr:
        return source.at(n, *unpadded.pixel(at[:rank], at[rank:-1]), g * channels + at[-1])

    def tap(g: Size, *at: Size) -> Expr:
        return weight.at(g * columns + at[-1], at[-2], *at[:-2])

    windows = Field.of((conv.groups, n, *pixels, *window, channels), sample)
    matrix = Field.of((conv.groups, *window, channels, columns), tap)
    packed = packed_panels(graph, matrix, tile, rank + 1)
    axes = axes_of((conv.groups, n, *pixels, columns))
    g, batch, *place, o = positions(axes)
    moved = node.over(axes, (batch, g * columns + o, *place))
    graph.add(replace(moved, operation=operation, operands=(windows, packed)))


def _joined_groups(site: Site, conv: Conv, cpu: Cpu) -> Iterator[Plan]:
    """Groups that fill part of a vector are joined, with weights of zero between them."""
    image, weight = site.node.operands
    if not site.is_constant(weight):
        return
    filters, channels, *window = weight.shape
    columns = hint(filters) // conv.groups
    fitting = range(1, cpu.lanes(weight.dtype) // columns + 1)
    joined = max((count for count in fitting if conv.groups % count == 0), default=1)
    if joined == 1:
        return

    def tap(o: Size, c: Size, *at: Size) -> Expr:
        return guarded(weight.at(o, c % channels, *at), equal(o // columns % joined, c // channels))

    wider = Field.of((filters, channels * joined, *window), tap)
    node, fewer = replace(site.node, operands=(image, wider)), conv.groups // joined
    tile = _tiles(site, cpu, columns * joined, channels * joined)[0]
    operation = JoinedGroups(1, len(window) + 1, columns * joined, tile, joined)
    apply = partial(_add_product, node, replace(conv, groups=fewer), operation)
    yield Plan(f"joined groups {tile}", 0, apply)


def _depthwise(site: Site, conv: Conv, cpu: Cpu) -> Iterator[Plan]:
    node, (image, weight) = site.node, site.node.operands
    filters, _, *window = weight.shape

    def tiled(graph: Graph) -> None:
        taps = Field.of((*window, filters), lambda *at: widen(weight.at(at[-1], 0, *at[:-1])))
        operands = with_contiguous_rows(graph, channels_last(image)), graph.pack(taps)
        graph.add(replace(_channels_last(node), operation=Depthwise(conv), operands=operands))

    def expanded(graph: Graph) -> None:
        """The reference is the right loop nest, once channels are innermost in both operands."""
        source = with_contiguous_rows(graph, image, conv.preferred_order(len(node.shape)))
        taps = pack(graph, weight, [*range(1, len(weight.shape)), 0])
        graph.expand(replace(node, operands=(source, taps)))

    is_static = all(isinstance(extent, int) for extent in weight.shape)
    fits = hint(filters) >= cpu.lanes(weight.dtype) and hint(window[-1]) <= WIDEST_WINDOW
    if is_static and fits and filters == conv.groups:
        yield Plan("depthwise", 0, tiled)
    else:
        yield Plan("channels last", 0, expanded)


def _channels_last(node: Library) -> Library:
    axes = axes_of((node.shape[0], *node.shape[2:], node.shape[1]))
    n, *place, o = positions(axes)
    return node.over(axes, (n, o, *place))


def _winograd(site: Site, conv: Conv, cpu: Cpu) -> Iterator[Plan]:
    node, (image, weight) = site.node, site.node.operands
    filters, channels, *window = weight.shape
    is_plain = window == [3, 3] and {*conv.stride, *conv.dilation, conv.groups} == {1}
    if not (site.fast_math and is_plain and weight.dtype is float32 and site.is_constant(weight)):
        return
    if channels % cpu.lanes(float32) != 0:
        return
    tile = tiles_for(cpu, float32, filters)[0]

    def plan(operation: Winograd) -> Plan:
        def apply(graph: Graph) -> None:
            matrix = Field.of((3, 3, channels, filters), lambda y, x, c, o: weight.at(o, c, y, x))
            taps = packed_panels(graph, matrix, tile, 3)
            packed = graph.pack(transformed_weights(taps, operation.m))
            source = with_contiguous_rows(graph, channels_last(image))
            gains = graph.pack(channel_gains(weight))
            operands = source, packed, gains, panels(matrix, tile.width, 3)
            graph.add(replace(_channels_last(node), operation=operation, operands=operands))

        points = volume(operation.patches(channels_last(image))) * operation.points
        # Each vector of each point is loaded, combined about four times, and stored.
        transforms = 8 * hint(points * ceil_div(channels + filters, tile.lanes))
        traffic = hint(operation.points * channels * filters) * float32.bytes
        cost = _overlapped(tile.cycles(points, filters, channels), traffic) + transforms
        return Plan(f"winograd {operation.m}", cost, apply, points * channels * filters)

    for m in FORMS:
        yield plan(Winograd(m, conv.padding, filters, tile))


def _overlapped(cycles: float, weight_bytes: int) -> float:
    """Prefetching hides most of the shorter of arithmetic and the fetching of weights."""
    shorter, longer = sorted([cycles, weight_bytes / _BYTES_PER_CYCLE])
    return longer + shorter / 4


def _padded(image: Field, padding: Sequence[int]) -> Field:
    n, *pixels, channels = image.shape

    def element(n: Size, *at: Size) -> Expr:
        pixel = [i - pad for i, pad in zip(at, padding, strict=False)]
        return guarded(image.at(n, *pixel, at[-1]), all_of(map(within, pixel, pixels)))

    extents = (size + 2 * pad for size, pad in zip(pixels, padding, strict=True))
    return Field.of((n, *extents, channels), element)
