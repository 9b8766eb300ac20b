"""Depthwise convolution: vectors run along the channels, and a strip of pixels stays in registers.

for each strip of pixels and block of channels that this thread has:
  list the address of each pixel under the strip's windows; those in the padding point at zeros
  for each vector of channels, for each row of the window:
    load each pixel once, and add it to every sum that it belongs to
  apply the epilogue
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from docc.codegen.body import Body
from docc.codegen.loops import Function, Pointer, address_of
from docc.schedule.packing import channels_first, channels_last
from docc.sdfg.dtypes import DType, int64
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Shape
from docc.sdfg.operations import Conv
from docc.sdfg.scalar import const, op
from docc.sdfg.strides import unflatten
from docc.sdfg.symbolic import Size, ceil_div, hint, smaller, symbol, volume
from docc_target_openmp.writer import CpuOperation, StoreCallback, Writer

WIDEST_WINDOW = 32
"""In taps. The loop over a row of the window is unrolled, so the code grows with it."""
_LONGEST_STRIP = 16
_WIDEST_BLOCK = 256
"""In channels. A strip's sums then fit in the first-level cache."""
_SMALL_IMAGE = 256
"""In pixels. Threads share so small an image by channel, as they do in the layers around it."""


@dataclass(frozen=True)
class Depthwise(CpuOperation):
    """An image [n, *pixels, c] and weights [*window, c] give [n, *pixels', c].

    Both are plain memory, and have at least one vector of contiguous channels. Weights are dense.
    """

    conv: Conv

    def expand(self, graph: Graph, *operands: Field) -> Field:
        return channels_last(self.conv.expand(graph, *_as_conv_takes_them(*operands)))

    def write(self, writer: Writer, operands: Sequence[Field], store: StoreCallback) -> None:
        (image, weights), body, conv = operands, writer.body, self.conv
        dtype, lanes = image.dtype, writer.cpu.lanes(image.dtype)
        *tall, wide, channels = map(hint, weights.shape)
        n, _, *heights, width = conv.shape(*(x.shape for x in _as_conv_takes_them(*operands)))
        strip = _strip_length(width, min(max(writer.cpu.registers - wide - 2, 4), _LONGEST_STRIP))
        block = _block_width(channels, lanes)
        # Each (column, p, k) says that output p takes that column of the image with tap k.
        taps = [(p, k) for p in range(strip) for k in range(wide)]
        meets = tuple((p * conv.stride[-1] + k * conv.dilation[-1], p, k) for p, k in taps)
        reach, rows = meets[-1][0] + 1, hint(volume(tall))
        sums, zeros = writer.scratch(dtype, strip * block, "sums"), writer.zeros(dtype, block)
        table = writer.scratch(int64, rows * reach, "addresses")

        places: Shape = (n, *heights, ceil_div(width, strip))
        blocks, pixels = ceil_div(channels, block), n * volume(heights) * width
        by_channel = hint(pixels) <= _SMALL_IMAGE
        shape = (blocks, *places) if by_channel else (*places, blocks)
        with writer.shared_loops(shape, pixels * rows * wide * channels // lanes) as at:
            b, (batch, *ys, x) = (at[0], at[1:]) if by_channel else (at[-1], at[:-1])
            # The last block starts early enough to be whole, and stores only its new channels.
            start = body.size(smaller(b * block, channels - block), channels, "channel")
            with body.loop(rows, "rolled", "row") as row, body.loop(reach, "simd") as column:
                *line, left = conv.pixel([*ys, x * strip], [*unflatten(row, tall), 0])
                pixel = (batch, *line, left + column, start)
                writer.list_address(table.at(row * reach + column), image, pixel, zeros)
            taken = weights.at(*[0] * (len(tall) + 1), start)
            routine = _routine(dtype, lanes, conv.stride[-1], conv.dilation[-1], meets)
            body.call(routine, table, rows, address_of(taken), channels, block, sums)
            count = strip if width % strip == 0 else smaller(strip, width - x * strip)
            with (
                body.loop(strip, "rolled", "pixel", stop=count) as p,
                body.loop(block, "simd", "lane", start=b * block - start) as c,
            ):
                store((batch, *ys, x * strip + p, start + c), sums.at(p * block + c))


def _as_conv_takes_them(image: Field, weights: Field) -> tuple[Field, Field]:
    *window, channels = weights.shape
    filters = Field.of((channels, 1, *window), lambda c, _, *tap: weights.at(*tap, c))
    return channels_first(image), filters


def _strip_length(width: Size, longest: int) -> int:
    return hint(ceil_div(width, ceil_div(width, longest))) if isinstance(width, int) else longest


def _block_width(channels: int, lanes: int) -> int:
    if channels <= _WIDEST_BLOCK:
        return channels
    return min(range(_WIDEST_BLOCK, 4 * lanes - 1, -lanes), key=lambda block: -channels % block)


@cache
def _routine(
    dtype: DType, lanes: int, stride: int, dilation: int, meets: tuple[tuple[int, int, int], ...]
) -> Function:
    table, weights = Pointer("addresses", 0, int64), Pointer("weights", 0, dtype)
    target = Pointer("sums", 0, dtype)
    rows, channels, block = symbol("rows"), symbol("channels"), symbol("block", low=lanes)
    reach, strip, wide = (last + 1 for last in meets[-1])

    body = Body()
    with body.loop(block, "rolled", "vector", step=lanes) as vector:
        c = body.size(smaller(vector, block - lanes), block, "c")
        sums = [body.variable(const(0, dtype.vector(lanes)), "sum") for _ in range(strip)]
        with body.loop(rows, "rolled", "row") as row:
            line = weights.moved(row * wide * channels + c)
            taps = [body.let(line.at(k * channels, lanes), "tap") for k in range(wide)]
            for column, met in groupby(sorted(meets), key=lambda meeting: meeting[0]):
                source = body.pointer(table.at(row * reach + column), dtype, "source")
                pixel = body.let(source.at(c, lanes), "pixel")
                for _, p, k in met:
                    body.assign(sums[p], op("fma", pixel, taps[k], sums[p]))
        for p, total in enumerate(sums):
            body.store(target.at(p * block + c, lanes), total)
    name = f"depthwise_{dtype}_{strip}_by_{wide}_stride_{stride}_dilation_{dilation}"
    return body.function(name, [table, rows, weights, channels, block, target], "routine")
