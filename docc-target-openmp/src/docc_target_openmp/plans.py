"""The ways in which a CPU can compute each library node, with what each should cost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from docc.passes.implement import Plan, Site
from docc.sdfg.dtypes import float32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Library, axes_of, positions
from docc.sdfg.operations import Argsort, Conv, Matmul, Scan
from docc.sdfg.scalar import Expr, all_of, guarded, within
from docc.sdfg.symbolic import Size, ceil_div, hint, span, volume
from docc_target_openmp import winograd
from docc_target_openmp.cpu import Cpu
from docc_target_openmp.gemm import TiledMatmul
from docc_target_openmp.microkernel import tile_for
from docc_target_openmp.ordered import MergeSort, RunningScan
from docc_target_openmp.packing import pack, panels, weight_type, with_contiguous_rows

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
        case Conv() as conv if is_float and span(node.operands[1].shape[1])[0] >= 1:
            yield from _direct(site, conv, cpu)
            yield from _winograd(site, conv, cpu)
        case Scan(name):
            yield Plan("running", 0, lambda g: g.add(replace(node, operation=RunningScan(name))))
        case Argsort(descending):
            yield Plan("merge", 0, lambda g: g.add(replace(node, operation=MergeSort(descending))))


def _matmul(site: Site, cpu: Cpu) -> Iterator[Plan]:
    node, (a, b) = site.node, site.node.operands
    rows, columns = a.shape[-2], b.shape[-1]
    # Copying b costs more than a few rows gain from it, and a single column fills one lane.
    if columns == 1 or (span(rows)[1] <= 2 and not site.is_constant(b)):
        return
    tile = tile_for(cpu, weight_type(b.dtype), columns)

    def apply(graph: Graph) -> None:
        operands = with_contiguous_rows(graph, a), pack(graph, panels(b, tile.width), kept=3)
        operation = TiledMatmul(len(a.shape) - 2, 1, columns, tile)
        graph.add(replace(node, operation=operation, operands=operands))

    yield Plan("tiled", tile.cycles(volume(a.shape[:-1]), columns, a.shape[-1]), apply)


def _direct(site: Site, conv: Conv, cpu: Cpu) -> Iterator[Plan]:
    node, (image, weight) = site.node, site.node.operands
    (n, _, *pixels), (filters, channels, *window) = node.shape, weight.shape
    columns = filters // conv.groups
    if channels == 1 and conv.groups > 1:
        yield Plan("depthwise", 0, lambda graph: _expand_depthwise(graph, node))
        return
    tile, rank = tile_for(cpu, weight_type(weight.dtype), columns), len(window)

    def apply(graph: Graph) -> None:
        source = with_contiguous_rows(graph, _padded(_channels_last(image), conv.padding))
        unpadded = replace(conv, padding=(0,) * rank)

        def sample(g: Size, n: Size, *at: Size) -> Expr:
            return source.at(n, *unpadded.pixel(at[:rank], at[rank:-1]), g * channels + at[-1])

        def tap(g: Size, *at: Size) -> Expr:
            return weight.at(g * columns + at[-1], at[-2], *at[:-2])

        windows = Field.of((conv.groups, n, *pixels, *window, channels), sample)
        matrix = Field.of((conv.groups, *window, channels, columns), tap)
        packed = pack(graph, panels(matrix, tile.width, rank + 1), kept=rank + 3)
        axes = axes_of((conv.groups, n, *pixels, columns))
        g, batch, *place, o = positions(axes)
        moved = node.over(axes, (batch, g * columns + o, *place))
        operation = TiledMatmul(1, rank + 1, columns, tile)
        graph.add(replace(moved, operation=operation, operands=(windows, packed)))

    products = tile.cycles(conv.groups * n * volume(pixels), columns, volume(window) * channels)
    yield Plan(
        "direct", _overlapped(products, hint(volume(weight.shape)) * tile.dtype.bytes), apply
    )


def _expand_depthwise(graph: Graph, node: Library) -> None:
    """The reference expansion is the right loop nest, once channels are innermost in both operands."""
    order = node.operation.preferred_order(len(node.shape))
    image, weight = node.operands
    weight = pack(graph, weight, [*range(1, len(weight.shape)), 0])
    graph.expand(replace(node, operands=(with_contiguous_rows(graph, image, order), weight)))


def _winograd(site: Site, conv: Conv, cpu: Cpu) -> Iterator[Plan]:
    node, (image, weight) = site.node, site.node.operands
    filters, channels, *window = weight.shape
    is_plain = window == [3, 3] and {*conv.stride, *conv.dilation, conv.groups} == {1}
    if not (site.fast_math and is_plain and weight.dtype is float32 and site.is_constant(weight)):
        return
    if channels % cpu.lanes(float32) != 0:
        return
    tile = tile_for(cpu, float32, filters)

    def plan(operation: winograd.Winograd) -> Plan:
        def apply(graph: Graph) -> None:
            matrix = Field.of((3, 3, channels, filters), lambda y, x, c, o: weight.at(o, c, y, x))
            taps = pack(graph, panels(matrix, tile.width, 3), kept=5)
            packed = graph.pack(winograd.transformed_weights(taps, operation.m))
            source = with_contiguous_rows(graph, _channels_last(image))
            axes = axes_of((node.shape[0], *node.shape[2:], filters))
            n, y, x, o = positions(axes)
            moved = node.over(axes, (n, o, y, x))
            graph.add(replace(moved, operation=operation, operands=(source, packed)))

        points = volume(operation.patches(_channels_last(image))) * operation.points
        # Each vector of each point is loaded, combined about four times, and stored.
        transforms = 8 * hint(points * ceil_div(channels + filters, tile.lanes))
        traffic = hint(operation.points * channels * filters) * float32.bytes
        cost = _overlapped(tile.cycles(points, filters, channels), traffic) + transforms
        return Plan(f"winograd {operation.m}", cost, apply)

    for m in winograd.SIZES:
        yield plan(winograd.Winograd(m, conv.padding, filters, tile))


def _overlapped(cycles: float, weight_bytes: int) -> float:
    """Prefetching hides most of the shorter of arithmetic and the fetching of weights."""
    shorter, longer = sorted([cycles, weight_bytes / _BYTES_PER_CYCLE])
    return longer + shorter / 4


def _channels_last(image: Field) -> Field:
    n, channels, *pixels = image.shape
    return Field.of((n, *pixels, channels), lambda n, *at: image.at(n, at[-1], *at[:-1]))


def _padded(image: Field, padding: Sequence[int]) -> Field:
    n, *pixels, channels = image.shape

    def element(n: Size, *at: Size) -> Expr:
        pixel = [i - pad for i, pad in zip(at, padding, strict=False)]
        return guarded(image.at(n, *pixel, at[-1]), all_of(map(within, pixel, pixels)))

    extents = (size + 2 * pad for size, pad in zip(pixels, padding, strict=True))
    return Field.of((n, *extents, channels), element)
