"""The plans for a convolution: direct, depthwise, in narrow or joined groups, or by Winograd."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from docc.passes.implement import Plan, Site
from docc.schedule.convolution import as_product
from docc.schedule.packing import channels_first, channels_last, pack
from docc.sdfg.dtypes import float32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Library, axes_of, positions
from docc.sdfg.operations import Conv
from docc.sdfg.scalar import Expr, all_of, equal, guarded, widen, within
from docc.sdfg.symbolic import Size, ceil_div, hint, round_up, span, volume
from docc_target_openmp.isa.cpu import Cpu
from docc_target_openmp.isa.microkernel import tiles_for
from docc_target_openmp.kernels.depthwise import WIDEST_WINDOW, Depthwise, by_vector
from docc_target_openmp.kernels.gemm import JoinedGroups, TiledMatmul
from docc_target_openmp.kernels.staged import tiled_matmul
from docc_target_openmp.kernels.winograd.kernel import Winograd
from docc_target_openmp.kernels.winograd.outliers import channel_gains
from docc_target_openmp.kernels.winograd.transforms import FORMS, transformed_weights
from docc_target_openmp.planning.operands import unrounded
from docc_target_openmp.planning.packing import (
    packed_panels,
    panels,
    tile_choices,
    with_contiguous_rows,
)

_BYTES_PER_CYCLE = 4
"""What one core reads from memory while the others do the same."""
_WIDEST_GROUP = 24
"""In channels, for the depthwise kernel. Wider groups fill the product's tile well."""


def convolution_plans(site: Site, conv: Conv, cpu: Cpu) -> Iterator[Plan]:
    weight = site.node.operands[1]
    channels = weight.shape[1]
    if conv.groups > 1 and channels == 1:
        yield _depthwise(site.node, conv, cpu)
    elif span(channels)[0] >= 1:
        in_strips = _suits_depthwise(weight, conv, cpu)
        yield from (_narrow_groups if in_strips else _joined_groups)(site, conv, cpu)
        yield from _direct(site, conv, cpu)
        yield from _winograd(site, conv, cpu)


def _direct(site: Site, conv: Conv, cpu: Cpu) -> Iterator[Plan]:
    node, weight = site.node, site.node.operands[1]
    (n, _, *pixels), (filters, channels, *window) = node.shape, weight.shape
    columns = filters // conv.groups
    for tile in tile_choices(site, cpu, columns, channels):
        cycles = tile.cycles(conv.groups * n * volume(pixels), columns, volume(window) * channels)
        cost = _overlapped(cycles, hint(volume(weight.shape)) * tile.dtype.bytes)
        operation = tiled_matmul(1, len(window) + 1, columns, tile)
        yield Plan(f"direct {tile}", cost, partial(add_direct_product, node, conv, operation))


def add_direct_product(node: Library, conv: Conv, operation: TiledMatmul, graph: Graph) -> None:
    (image, weight), tile = node.operands, operation.tile
    # The register tile cannot test for padding, so the image gets a border of zeros.
    padded = _padded(channels_last(image), conv.padding)
    source = channels_first(with_contiguous_rows(graph, padded, narrow=bool(tile.dot)))
    unpadded = replace(conv, padding=(0,) * len(conv.padding))
    product = as_product(replace(node, operands=(source, weight)), unpadded)
    windows, taps = product.operands
    packed = packed_panels(graph, taps, tile, len(weight.shape) - 1)
    graph.add(replace(product, operation=operation, operands=(windows, packed)))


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
    tile = tile_choices(site, cpu, columns * joined, channels * joined)[0]
    operation = JoinedGroups(1, len(window) + 1, columns * joined, tile, joined)
    apply = partial(add_direct_product, node, replace(conv, groups=fewer), operation)
    yield Plan(f"joined groups {tile}", 0, apply)


def _suits_depthwise(weight: Field, conv: Conv, cpu: Cpu) -> bool:
    if not all(isinstance(extent, int) for extent in weight.shape):
        return False
    (filters, group, *window), lanes = map(hint, weight.shape), cpu.lanes(weight.dtype)
    is_narrow = group <= _WIDEST_GROUP and (lanes % group == 0 or group % lanes == 0)
    is_square = conv.groups > 1 and filters == conv.groups * group
    return is_square and is_narrow and filters >= lanes and window[-1] <= WIDEST_WINDOW


def _depthwise(node: Library, conv: Conv, cpu: Cpu) -> Plan:
    """A channel that has several filters is first repeated for each."""
    image, weight = node.operands
    (n, channels, *pixels), filters = image.shape, weight.shape[0]
    single = replace(conv, groups=hint(filters))
    if not _suits_depthwise(weight, single, cpu):
        return Plan("channels last", 0, partial(_add_expanded, node, conv))
    each = filters // channels
    repeated = Field.of((n, filters, *pixels), lambda n, o, *at: image.at(n, o // each, *at))
    wider = replace(node, operands=(repeated, weight))
    return Plan("depthwise", 0, partial(_add_depthwise, wider, single, cpu))


def _narrow_groups(site: Site, conv: Conv, cpu: Cpu) -> Iterator[Plan]:
    node, weight = site.node, site.node.operands[1]
    group, lanes = hint(weight.shape[1]), cpu.lanes(weight.dtype)
    if group >= lanes and tile_choices(site, cpu, group, group)[0].dot:
        return  # The direct product then does two multiply-adds in each lane.
    # The direct product reads a few channels of each pixel for each group, and is half as fast.
    yield Plan("narrow groups", 0, partial(_add_depthwise, node, conv, cpu))


def _add_depthwise(node: Library, conv: Conv, cpu: Cpu, graph: Graph) -> None:
    image, weight = node.operands
    taps = graph.pack(by_vector(weight, cpu.lanes(weight.dtype)))
    operands = with_contiguous_rows(graph, channels_last(image)), taps
    graph.add(replace(_by_pixel(node), operation=Depthwise(conv), operands=operands))


def _add_expanded(node: Library, conv: Conv, graph: Graph) -> None:
    """The reference expansion vectorises well once the channels are innermost in memory."""
    image, weight = node.operands
    source = with_contiguous_rows(graph, image, conv.preferred_order(len(node.shape)))
    taps = pack(graph, weight, [*range(1, len(weight.shape)), 0])
    graph.expand(replace(node, operands=(source, taps)))


def _by_pixel(node: Library) -> Library:
    """The node over [n, *pixels, channel]."""
    axes = axes_of((node.shape[0], *node.shape[2:], node.shape[1]))
    n, *place, o = positions(axes)
    return node.over(axes, (n, o, *place))


def _winograd(site: Site, conv: Conv, cpu: Cpu) -> Iterator[Plan]:
    """It widens half precision, and still saves more than anything but a matrix unit."""
    weight = site.node.operands[1]
    is_plain = weight.shape[2:] == (3, 3) and {*conv.stride, *conv.dilation} == {1}
    if not (site.fast_math and is_plain and weight.dtype.arithmetic is float32):
        return
    if not (site.is_constant(weight) and all(isinstance(extent, int) for extent in weight.shape)):
        return
    image, weight = (Field(x.axes, widen(x.value)) for x in unrounded(site).node.operands)
    product = as_product(replace(site.node, operands=(image, weight)), conv)
    (n, _, *pixels), used = image.shape, weight.shape[1]
    grouped = Field.of(
        (conv.groups, n, *pixels, used), lambda g, n, y, x, c: image.at(n, g * used + c, y, x)
    )
    lanes, columns = cpu.lanes(float32), product.shape[-1]
    source, matrix = _filled(grouped, -1, lanes), _filled(product.operands[1], -2, lanes)
    channels, tile = source.shape[-1], tiles_for(cpu, float32, columns)[0]

    def plan(operation: Winograd) -> Plan:
        def apply(graph: Graph) -> None:
            taps = packed_panels(graph, matrix, tile, 3)
            packed = graph.pack(transformed_weights(taps, operation.m))
            rows, gains = with_contiguous_rows(graph, source), graph.pack(channel_gains(matrix))
            operands = rows, packed, gains, panels(matrix, tile.width, 3)
            graph.add(replace(product, operation=operation, operands=operands))

        points = conv.groups * volume(operation.patches(source)) * operation.points
        # Each vector of each point is loaded, combined about four times, and stored.
        transforms = 8 * hint(points * ceil_div(channels + columns, tile.lanes))
        traffic = hint(conv.groups * operation.points * channels * columns) * float32.bytes
        cost = _overlapped(tile.cycles(points, columns, channels), traffic) + transforms
        return Plan(f"winograd {operation.m}", cost, apply, points * channels * columns)

    for m in FORMS:
        yield plan(Winograd(m, conv.padding, columns, tile))


def _filled(field: Field, d: int, lanes: int) -> Field:
    """With zeros that make dimension `d` a whole number of vectors."""
    shape = list(field.shape)
    shape[d] = round_up(shape[d], lanes)
    return Field.of(shape, lambda *at: guarded(field.at(*at), within(at[d], field.shape[d])))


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
