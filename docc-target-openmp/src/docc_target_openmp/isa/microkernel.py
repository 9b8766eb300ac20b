"""The register tile at the heart of every matrix product.

    c[r, :] (+)= sum over s < segments, k < depth of  a[offsets[r] + s * gap + k] * b[s, k, :]

A row of `a` is found by its offset, so the same few routines serve matmul, convolution windows,
Winograd and attention. `b` is packed: one line of the tile's width for each (s, k), in order.

`grouped.py` has the form for weights that come in groups.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from docc.codegen.body import Body
from docc.codegen.loops import Function, Pointer, intrinsic, splat
from docc.sdfg.dtypes import DType, boolean, float32, int32, int64
from docc.sdfg.scalar import FALSE, Expr, Op, Var, const, equal, index, op
from docc.sdfg.symbolic import Size, ceil_div, hint, span, symbol
from docc_target_openmp.isa.cpu import Cpu
from docc_target_openmp.isa.dots import Dot

_MOST_ROWS = 10
"""Each row takes a general register for its address, and x86 has 16."""
_MOST_SUMS = 24
"""More gain nothing, and leave so few registers that Clang keeps some sums on the stack."""
_CACHE_LINE_PAIR = 128
"""In bytes. Processors fetch so much at once."""
# Wider tiles load less per product. These are the measured shares of the FMA peak, roughly.
_EFFICIENCY = {1: 0.6, 2: 0.92, 3: 0.98, 4: 1.0}


@dataclass(frozen=True)
class Tile:
    """`dtype` is that of `b`. Without a `dot`, `a` and `c` have its arithmetic type."""

    dtype: DType
    rows: int
    vectors: int
    lanes: int
    dot: Dot | None = None
    """It takes several steps of the depth at once. Each lane of `b` holds its elements for all."""
    is_turned: bool = False
    """Whether its rows are panels of `b` that all meet one row of `a`. Their offsets then count
    steps of the depth."""
    is_woven: bool = False
    """Whether a line of bfloat16 has four elements of each of its two vectors in turn. One
    instruction then loads and widens a vector."""

    @property
    def words(self) -> int:
        return self.dot.words if self.dot else 1

    @property
    def step(self) -> int:
        """What each depth must be a multiple of."""
        return self.dot.depth * self.words if self.dot else 1

    @property
    def line_bytes(self) -> int:
        """Of `b`, for each step of the depth."""
        return self.width * self.dtype.bytes

    def place(self, steps: Size) -> Size:
        """How many elements of `b` so many steps of the depth take."""
        return steps * self.width

    @property
    def row_type(self) -> DType:
        return self.dot.a if self.dot else self.dtype.arithmetic

    @property
    def sum_type(self) -> DType:
        return self.dot.sums if self.dot else self.dtype.arithmetic

    @property
    def longest_turn(self) -> int:
        """How much of the depth one turn of the inner loop may take.

        A core that also runs another thread starts about three instructions a cycle. With one
        step in a turn, the loop's own instructions would then cost a fifth of the speed.
        """
        return self.step * (2 if self.dot or self.rows * self.vectors > 12 else 4)

    @property
    def prefetch_interval(self) -> int:
        """How much of the depth a routine takes, at most, from one `prefetch` to the next."""
        return self.longest_turn

    @property
    def streams(self) -> int:
        """In how many places at once weights are prefetched: one for each pair of cache lines in an
        interval. The processor follows each stream by itself, so several come faster than one."""
        return hint(ceil_div(self.prefetch_interval * self.line_bytes, _CACHE_LINE_PAIR))

    def pace(self, body: Body, tiles: Size) -> Size:
        """The `Product.pace` at which so many tiles together prefetch as much as each reads."""
        share = ceil_div(self.line_bytes, self.streams * tiles)
        return body.size(share, self.line_bytes + 1, "pace")

    def turned(self, rows: int) -> Tile:
        return replace(self, rows=rows, is_turned=True)

    def routine(self, height: int, walk: Walk) -> Function:
        return _routine(self, height, walk)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: Size, columns: Size, depth: Size) -> float:
        """For a whole product, at one vector FMA a cycle."""
        vectors = ceil_div(hint(columns), self.width) * self.vectors
        return hint(vectors * rows * depth) / _EFFICIENCY[self.vectors]

    def __repr__(self) -> str:
        dot = f"_{self.dot.name}" if self.dot else ""
        form = "_woven" * self.is_woven + "_turned" * self.is_turned
        return f"{self.rows}x{self.width}{dot}{form}"


def tiles_for(cpu: Cpu, dtype: DType, columns: Size, dot: Dot | None = None) -> list[Tile]:
    """The best first. The number of rows is ignored, so all batch sizes pack a matrix alike."""
    lanes, spare = (cpu.lanes(dot.sums), dot.spare_registers) if dot else (cpu.lanes(dtype), 0)
    words = dot.words if dot else 1

    def rows(vectors: int) -> int:
        # Besides the accumulators, registers hold a line of b and an element of a for each word.
        free = cpu.registers - spare - words * (vectors + 1)
        return min(min(free, _MOST_SUMS) // vectors, _MOST_ROWS)

    widths = range(1, 5 if cpu.registers == 32 else 3)
    tiles = [Tile(dtype, rows(vectors), vectors, lanes, dot) for vectors in widths]
    if not isinstance(columns, int):
        return tiles[-1:]
    return sorted(tiles, key=lambda tile: tile.cycles(1, columns, 1))[:2]


@dataclass(frozen=True)
class Rows:
    """`total` rows, cut into tiles whose heights differ by one at most."""

    total: Size
    tallest: int

    @property
    def tiles(self) -> Size:
        return ceil_div(self.total, self.tallest)

    @property
    def heights(self) -> Iterable[int]:
        if isinstance(self.total, int):
            return sorted({self.total // hint(self.tiles), hint(ceil_div(self.total, self.tiles))})
        return range(1, int(min(self.tallest, span(self.total)[1])) + 1)

    def start(self, body: Body, tile: Size) -> Size:
        return body.size(tile * self.total // self.tiles, self.total + 1, "start")

    def bounds(self, body: Body, tile: Size) -> tuple[Size, Size]:
        """The first row of a tile, and its height."""
        only, *others = self.heights
        if isinstance(self.total, int) and not others:
            return tile * only, only
        start = self.start(body, tile)
        return start, body.size(self.start(body, tile + 1) - start, self.tallest + 1, "height")


@dataclass(frozen=True)
class Product:
    """The arguments of one call. With `ahead`, it prefetches `pace` bytes per step in each of
    the tile's streams. Those start evenly spread over as many bytes as the call reads of `b`."""

    a: Pointer
    offset: Callable[[Size], Size]
    """Of each of the tile's rows."""
    b: Pointer
    c: Pointer
    c_stride: Size
    depth: Size
    segments: Size = 1
    gap: Size = 0
    accumulate: Expr = FALSE
    ahead: Pointer | None = None
    pace: Size = 0
    panels: Size = 1
    """Whose results lie side by side in `c`. In `b` and from `ahead` on, they lie `pitch` apart."""
    pitch: Size = 0
    extras: tuple[Pointer | Size, ...] = ()
    """What the routine of a subclass of `Tile` takes besides."""


@dataclass(frozen=True)
class Walk:
    """The loops over the depth that a routine has. Short products gain from each that it lacks."""

    turn: int
    has_rest: bool
    """Whether single steps follow the whole turns."""
    has_segments: bool

    @staticmethod
    def of(product: Product, tile: Tile) -> Walk:
        turns = range(tile.longest_turn, tile.longest_turn // 2, -tile.step)
        even = [turn for turn in turns if product.depth % turn == 0]
        return Walk((even or turns)[0], not even, product.segments != 1)

    def __str__(self) -> str:
        return f"by_{self.turn}" + "_and_rest" * self.has_rest + "_in_segments" * self.has_segments


def multiply(body: Body, tile: Tile, rows: Rows, height: Size, product: Product) -> None:
    offsets = body.array(int64, tile.rows, "offsets")
    with body.loop(tile.rows, "rolled", "row", stop=height) as row:
        body.store(offsets.at(row), index(product.offset(row)))
    p, ahead = product, product.b if product.ahead is None else product.ahead
    arguments = p.a, offsets, p.segments, p.gap, p.depth, p.b, p.c, p.c_stride, p.accumulate
    for exactly in rows.heights:
        with body.when(equal(height, exactly)):
            routine = tile.routine(exactly, Walk.of(p, tile))
            body.call(routine, *arguments, ahead, p.pace, p.panels, p.pitch, *p.extras)


@cache
def _routine(tile: Tile, height: int, walk: Walk) -> Function:
    wide, lanes = tile.sum_type, tile.lanes
    a, b, c = Pointer("a", 0, tile.row_type), Pointer("b", 0, tile.dtype), Pointer("c", 0, wide)
    offsets, ahead = Pointer("offsets", 0, int64), Pointer("ahead", 0, tile.dtype)
    names = "segments", "gap", "depth", "stride", "pace", "panels", "pitch"
    segments, gap, depth, c_stride, pace, panels, pitch = map(symbol, names)
    accumulate, body = Var("accumulate", boolean), Body()
    places = [(r, v) for r in range(height) for v in range(tile.vectors)]
    whole = depth // walk.turn * walk.turn if walk.has_rest else depth
    stretches = [(0, whole, walk.turn)] + [(whole, depth, tile.step)] * walk.has_rest

    runs = segments if walk.has_segments else 1
    starts = [body.size(offsets.at(r), symbol("any"), "start") for r in range(height)]
    rows = operand_rows(body, tile, starts, a, b)
    with body.loop(panels, "rolled", "panel") as panel:
        sums = {at: body.variable(const(0, wide.vector(lanes)), "sum") for at in places}
        # GCC would multiply for each address.
        fetched = body.variable(index(panel * pitch * tile.dtype.bytes), "fetched")
        with body.loop(runs, "rolled", "segment") as s:
            for start, stop, step in stretches:
                with body.loop(depth, "rolled", "k", start=start, stop=stop, step=step) as k:
                    if step == walk.turn:
                        prefetch(body, tile, ahead, fetched, runs * depth)
                        body.assign(fetched, fetched + index(step * pace))
                    for n in range(0, step, tile.step):
                        in_a, in_b = s * gap + k + n, panel * pitch + tile.place(s * depth + k + n)
                        here = [(x.moved(in_a), y.moved(in_b)) for x, y in rows]
                        _add_step(body, tile, here, sums)
        part = c.moved(panel * tile.width)
        totals = {(r, v): part.at(r * c_stride + v * lanes, lanes) for r, v in places}
        # Each call sums from zero, so a long product is a sum of short sums, and stays accurate.
        with body.when(accumulate):
            for at in places:
                body.assign(sums[at], sums[at] + totals[at])
        for at in places:
            body.store(totals[at], sums[at])
    parameters = (
        a,
        offsets,
        segments,
        gap,
        depth,
        b,
        c,
        c_stride,
        accumulate,
        ahead,
        pace,
        panels,
        pitch,
    )
    name = f"multiply_{tile.dtype}_{replace(tile, rows=height)}_{walk}"
    return body.function(name, parameters, "routine")


def _add_step(
    body: Body,
    tile: Tile,
    rows: Sequence[tuple[Pointer, Pointer]],
    sums: dict[tuple[int, int], Var],
) -> None:
    words = range(0, tile.step, tile.step // tile.words)
    line = cache(partial(_line, body, tile))
    element = cache(lambda a: body.let(broadcast(tile, a), "a"))
    for r, (row, panel) in enumerate(rows):
        lines = [line(panel.moved(tile.place(n))) for n in words]
        elements = [element(row.moved(n)) for n in words]
        for v, vectors in enumerate(zip(*lines, strict=True)):
            body.assign(sums[r, v], added(tile, elements, vectors, sums[r, v]))


def operand_rows(
    body: Body, tile: Tile, starts: Sequence[Size], a: Pointer, b: Pointer
) -> list[tuple[Pointer, Pointer]]:
    """Where each row of the tile finds its part of `a`, and its part of `b`."""
    if tile.is_turned:
        return [(a, body.pointer(b.moved(tile.place(start)), b.dtype, "panel")) for start in starts]
    return [(body.pointer(a.moved(start), a.dtype, "row"), b) for start in starts]


def prefetch(body: Body, tile: Tile, ahead: Pointer, done: Expr, depth: Size) -> None:
    """Once in each of the streams over so many steps, `done` bytes from its start."""
    apart = tile.line_bytes // tile.streams * depth
    # The processor follows the few long streams of a turned tile better by itself.
    for n in range(0 if tile.is_turned else tile.streams):
        body.call("docc_prefetch", ahead, done + index(n * apart))


def _line(body: Body, tile: Tile, b: Pointer) -> list[Var]:
    def vector(v: int) -> Expr:
        if tile.dot:
            words = b.moved(v * tile.lanes * tile.dot.depth)
            return intrinsic(f"docc_{tile.dot.name}_line", words, dtype=int32.vector(tile.lanes))
        if tile.is_woven:
            return intrinsic(f"docc_woven_{v}", b, dtype=float32.vector(tile.lanes))
        loaded, wide = b.at(v * tile.lanes, tile.lanes), b.dtype.arithmetic.vector(tile.lanes)
        return Op("cast", (loaded,), wide) if b.dtype.is_half else loaded

    return [body.let(vector(v), "b") for v in range(tile.vectors)]


def broadcast(tile: Tile, a: Pointer) -> Expr:
    if tile.dot:
        return intrinsic("docc_same_word", a, dtype=int32.vector(tile.lanes))
    return splat(a.at(0), tile.lanes)


def added(tile: Tile, a: Sequence[Expr], b: Sequence[Expr], total: Expr) -> Expr:
    """`a` and `b` have a vector for each word that the tile's instruction takes."""
    factors = [x for pair in zip(a, b, strict=True) for x in pair]
    if tile.dot:
        return intrinsic(f"docc_{tile.dot.name}", *factors, total, dtype=total.dtype)
    return op("fma", *factors, total)
