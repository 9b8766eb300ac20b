"""Depthwise convolution, and groups of a few channels: a strip of pixels stays in registers.

for each strip of pixels and block of channels that this thread has:
  list the address of each pixel under the strip's windows; those in the padding point at zeros,
  and rows that lie wholly in the padding are left out
  for each vector of channels:
    for each listed row of the window, and each channel of a group:
      load each pixel once, and add it to every sum that it belongs to
  apply the epilogue
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from docc.codegen.body import Body
from docc.codegen.loops import Function, Pointer, address_of, intrinsic, splat
from docc.schedule.packing import channels_first, channels_last
from docc.sdfg.dtypes import DType, int64
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Shape
from docc.sdfg.operations import Conv
from docc.sdfg.scalar import Expr, Var, all_of, const, index, op, widen, within
from docc.sdfg.strides import unflatten
from docc.sdfg.symbolic import Size, ceil_div, hint, smaller, symbol, volume
from docc_target_openmp.writer import CpuOperation, StoreCallback, Writer

WIDEST_WINDOW = 32
"""In taps. The loop over a row of the window is unrolled, so the code grows with it."""
_LONGEST_STRIP = 16
_SUMS_IN_FLIGHT = 8
"""Two multiply-adds start in each cycle, and take four. A shorter strip is no faster."""
_WIDEST_BLOCK = 256
"""In channels. A strip's sums then fit in the first-level cache."""
_SMALL_IMAGE = 64
"""In pixels. Threads share so small an image by channel, as they do in the layers around it."""


def by_vector(weight: Field, lanes: int) -> Field:
    """[c, group, *tall, wide] as [vector, *tall, group, wide, lane], the order of reading."""
    channels, group, *tall, wide = weight.shape

    def tap(vector: Size, *at: Size) -> Expr:
        *row, member, column, lane = at
        return widen(weight.at(_start(vector, lanes, channels) + lane, member, *row, column))

    return Field.of((ceil_div(channels, lanes), *tall, group, wide, lanes), tap)


def _start(vector: Size, lanes: int, channels: Size) -> Size:
    """The last vector starts early enough to be whole."""
    return vector * lanes if channels % lanes == 0 else smaller(vector * lanes, channels - lanes)


@dataclass(frozen=True)
class Depthwise(CpuOperation):
    """An image [n, *pixels, c] and weights `by_vector` give [n, *pixels', c].

    Both are plain memory. The image has at least one vector of contiguous channels, and the
    weights are dense. A group's width divides that of a vector, or is a multiple of it.
    """

    conv: Conv

    def expand(self, graph: Graph, *operands: Field) -> Field:
        return channels_last(self.conv.expand(graph, *_as_conv_takes_them(*operands)))

    def write(self, writer: Writer, operands: Sequence[Field], store: StoreCallback) -> None:
        (image, weights), body, conv = operands, writer.body, self.conv
        dtype, channels = image.dtype, hint(image.shape[-1])
        vectors, *tall, group, wide, lanes = map(hint, weights.shape)
        n, _, *heights, width = conv.shape(*(x.shape for x in _as_conv_takes_them(*operands)))
        # Besides the sums, registers hold a row of taps and one pixel.
        length = _strip_length(width, min(max(writer.cpu.registers - wide - 1, 4), _LONGEST_STRIP))
        rows, steps = hint(volume(tall)), (conv.stride[-1], conv.dilation[-1])
        strip = _Strip(dtype, lanes, length, rows, wide, *steps, group)
        block = _even_part(vectors, _WIDEST_BLOCK // lanes) * lanes
        # The last vector may start before its block does.
        sums = writer.scratch(dtype, lanes + length * block, "sums").moved(lanes)
        table = writer.scratch(int64, rows * strip.entries, "table")
        zeros = writer.zeros(dtype, channels)

        places: Shape = (n, *heights, ceil_div(width, length))
        blocks, pixels = ceil_div(channels, block), n * volume(heights) * width
        by_channel = hint(pixels) <= _SMALL_IMAGE
        shape = (blocks, *places) if by_channel else (*places, blocks)
        with writer.shared_loops(shape, pixels * volume(weights.shape[:-1])) as at:
            b, (batch, *ys, x) = (at[0], at[1:]) if by_channel else (at[-1], at[:-1])
            listed = body.variable(index(0), "listed")
            with body.loop(rows, "rolled", "row") as row:
                *line, left = conv.pixel([*ys, x * length], [*unflatten(row, tall), 0])
                with body.when(all_of(map(within, line, image.shape[1:-2]))):
                    entry = table.moved(body.size(listed, rows, "entry") * strip.entries)
                    with body.loop(strip.reach, "simd") as column:
                        pixel = (batch, *line, left + column, 0)
                        writer.list_address(entry.at(column), image, pixel, zeros)
                    body.store(entry.at(strip.reach), index(row))
                    body.assign(listed, listed + 1)
            taps, count = (
                weights.at(b * block // lanes, *[0] * (len(tall) + 3)),
                _part(channels, block, b),
            )
            body.call(
                _routine(strip), table, listed, address_of(taps), b * block, count, sums, block
            )
            with (
                body.loop(length, "rolled", "pixel", stop=_part(width, length, x)) as p,
                writer.lanes(block, count) as c,
            ):
                store((batch, *ys, x * length + p, b * block + c), sums.at(p * block + c))


def _part(total: Size, size: int, number: Size) -> Size:
    """The size of one of the parts into which `total` is cut. Only the last may be short."""
    return size if total % size == 0 else smaller(size, total - number * size)


def _as_conv_takes_them(image: Field, weights: Field) -> tuple[Field, Field]:
    channels, (_, *tall, group, wide, lanes) = image.shape[-1], weights.shape

    def tap(c: Size, member: Size, *at: Size) -> Expr:
        lane = c - _start(c // lanes, hint(lanes), channels)
        return weights.at(c // lanes, *at[:-1], member, at[-1], lane)

    return channels_first(image), Field.of((channels, group, *tall, wide), tap)


def _even_part(total: int, longest: int) -> int:
    return hint(ceil_div(total, ceil_div(total, longest)))


def _strip_length(width: Size, longest: int) -> int:
    """The longest of those that waste the least on the last strip."""
    if not isinstance(width, int):
        return longest
    lengths = (_even_part(width, limit) for limit in range(longest, 0, -1))
    return min(lengths, key=lambda n: hint(ceil_div(width, n)) * max(n, _SUMS_IN_FLIGHT))


@dataclass(frozen=True)
class _Strip:
    """`length` outputs side by side, each with a window of `rows` by `wide` taps."""

    dtype: DType
    lanes: int
    length: int
    rows: int
    wide: int
    stride: int
    dilation: int
    group: int

    def column(self, output: int, tap: int) -> int:
        return output * self.stride + tap * self.dilation

    @property
    def reach(self) -> int:
        return self.column(self.length - 1, self.wide - 1) + 1

    @property
    def entries(self) -> int:
        """For one row in the table: the address of each pixel, then the row's place in a window."""
        return self.reach + 1


@cache
def _routine(strip: _Strip) -> Function:
    """Writes the sums of `count` channels from `first` on. Pixels are `pitch` elements apart."""
    dtype, lanes = strip.dtype, strip.lanes
    table, weights = Pointer("table", 0, int64), Pointer("weights", 0, dtype)
    target, count, pitch = Pointer("sums", 0, dtype), symbol("count"), symbol("pitch")
    listed, first, body = symbol("listed", low=0), symbol("first", low=0), Body()
    with body.loop(count, "rolled", "done", step=lanes) as done:
        channel = body.size(first + smaller(done, count - lanes), first + count, "channel")
        taps = weights.moved(done * strip.rows * strip.group * strip.wide)
        for p, total in enumerate(_sums(body, strip, table, listed, taps, channel)):
            body.store(target.at(p * pitch + channel - first, lanes), total)
    name = (
        f"depthwise_{dtype}_{strip.length}_of_{strip.rows}_by_{strip.wide}_stride_{strip.stride}"
        f"_dilation_{strip.dilation}_group_{strip.group}"
    )
    return body.function(name, [table, listed, weights, first, count, target, pitch], "routine")


def _sums(
    body: Body, strip: _Strip, table: Pointer, listed: Size, weights: Pointer, channel: Size
) -> list[Var]:
    """Those of the vector at `channel`, for each output of the strip."""
    dtype, lanes, group = strip.dtype, strip.lanes, strip.group
    outputs, taps = range(strip.length), range(strip.wide)
    meets = sorted((strip.column(p, k), p, k) for p in outputs for k in taps)
    sums = [body.variable(const(0, dtype.vector(lanes)), "sum") for _ in outputs]
    # A shuffle's pattern is a constant, so each member of a group within a vector has its own loop.
    firsts, members = (range(group), 1) if group < lanes else (range(1), group)
    for first in firsts:
        with body.loop(listed, "rolled", "row") as row:
            entry = table.moved(row * strip.entries)
            place = body.size(entry.at(strip.reach), strip.rows, "place")
            with body.loop(members, "rolled", "member") as further:
                line = weights.moved((place * group + first + further) * strip.wide * lanes)
                factors = [body.let(line.at(k * lanes, lanes), "tap") for k in taps]
                for column, met in groupby(meets, key=lambda meeting: meeting[0]):
                    # Given all addresses first, Clang loads all pixels first, and spills them.
                    source = body.pointer(entry.at(column), dtype, "source")
                    pixel = body.let(
                        _of_each_group(strip, source, channel, first + further), "pixel"
                    )
                    for _, p, k in met:
                        body.assign(sums[p], op("fma", pixel, factors[k], sums[p]))
    return sums


def _of_each_group(strip: _Strip, pixel: Pointer, channel: Size, member: Size) -> Expr:
    """For each lane of the vector at `channel`, that member of the lane's own group."""
    group, lanes = strip.group, strip.lanes
    if group >= lanes:
        return splat(pixel.at(channel // group * group + member), lanes)
    vector = pixel.at(channel, lanes)
    picks = (lane // group * group + member for lane in range(lanes))
    return vector if group == 1 else intrinsic("docc_shuffle", vector, *picks, dtype=vector.dtype)
