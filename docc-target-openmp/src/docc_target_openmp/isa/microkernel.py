"""The register tile at the heart of every matrix product.

    c[r, :] (+)= sum over s < segments, k < depth of  a[offsets[r] + s * gap + k] * b[s, k, :]

A row of `a` is found by its offset, so the same few routines serve matmul, convolution windows,
Winograd and attention. `b` is packed: one line of the tile's width for each (s, k), in order.

For weights of four bits, each lane of a line holds eight steps of the depth, which are unpacked in
registers. The integer sums of each group of steps are then scaled, and added to `c` as floats.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache

from docc.codegen.body import Body
from docc.codegen.loops import Function, Pointer, intrinsic, splat
from docc.sdfg.dtypes import DType, bfloat16, boolean, float32, int32, int64
from docc.sdfg.scalar import FALSE, Expr, Op, Var, const, equal, index, op
from docc.sdfg.symbolic import Size, ceil_div, hint, span, symbol
from docc_target_openmp.isa.cpu import Cpu
from docc_target_openmp.isa.dots import Dot

NIBBLES = 8
"""Weights of four bits in one lane."""
_MOST_ROWS = 10
"""Each row takes a general register for its address, and x86 has 16."""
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
    group: int = 0
    """For weights of four bits: how many steps of the depth share a factor."""

    @property
    def step(self) -> int:
        """What each depth must be a multiple of."""
        return self.group or (self.dot.depth if self.dot else 1)

    @property
    def line_bytes(self) -> int:
        """Of `b`, for each step of the depth."""
        return self.width * self.dtype.bytes // (NIBBLES if self.group else 1)

    def place(self, steps: Size) -> Size:
        """How many elements of `b` so many steps of the depth take."""
        return (steps // NIBBLES if self.group else steps) * self.width

    @property
    def row_type(self) -> DType:
        return self.dot.a if self.dot else self.dtype.arithmetic

    @property
    def sum_type(self) -> DType:
        if self.group:
            return float32
        return self.dot.sums if self.dot else self.dtype.arithmetic

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: Size, columns: Size, depth: Size) -> float:
        """For a whole product, at one vector FMA a cycle."""
        vectors = ceil_div(hint(columns), self.width) * self.vectors
        return hint(vectors * rows * depth) / _EFFICIENCY[self.vectors]

    def __repr__(self) -> str:
        dot = f"_{self.dot.name}" if self.dot else ""
        return f"{self.rows}x{self.width}{dot}" + (f"_by_{self.group}" if self.group else "")


def tiles_for(
    cpu: Cpu, dtype: DType, columns: Size, dot: Dot | None = None, group: int = 0
) -> list[Tile]:
    """The best first. The number of rows is ignored, so all batch sizes pack a matrix alike."""
    lanes, spare = (cpu.lanes(dot.sums), dot.spare_registers) if dot else (cpu.lanes(dtype), 0)
    lines = 2 if group else 1  # Packed and unpacked.
    tiles = [
        # Besides the accumulators, registers hold one line of b and one element of a.
        Tile(
            dtype,
            min((cpu.registers - spare - lines * n - 1) // n, _MOST_ROWS),
            n,
            lanes,
            dot,
            group,
        )
        for n in range(1, 5 if cpu.registers == 32 else 3)
    ]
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
class Factors:
    """Of each group: for `a` in rows that lie `a_stride` apart, and for `b` in packed lines."""

    a: Pointer
    a_stride: Size
    b: Pointer


@dataclass(frozen=True)
class Product:
    """The arguments of one call. With `ahead`, it prefetches `pace` bytes from there per step."""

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
    factors: Factors | None = None


def multiply(body: Body, tile: Tile, rows: Rows, height: Size, product: Product) -> None:
    offsets = body.array(int64, tile.rows, "offsets")
    with body.loop(tile.rows, "rolled", "row", stop=height) as row:
        body.store(offsets.at(row), index(product.offset(row)))
    p = product
    own = (p.factors.a, p.factors.a_stride, p.factors.b) if p.factors else (p.segments, p.gap)
    arguments = (p.a, offsets, *own, p.depth, p.b, p.c, p.c_stride, p.accumulate)
    routine = _grouped_routine if tile.group else _routine
    for exactly in rows.heights:
        with body.when(equal(height, exactly)):
            body.call(
                routine(tile, exactly), *arguments, p.b if p.ahead is None else p.ahead, p.pace
            )


@cache
def _routine(tile: Tile, height: int) -> Function:
    wide, lanes = tile.sum_type, tile.lanes
    a, b, c = Pointer("a", 0, tile.row_type), Pointer("b", 0, tile.dtype), Pointer("c", 0, wide)
    offsets, ahead = Pointer("offsets", 0, int64), Pointer("ahead", 0, tile.dtype)
    segments, gap, depth, c_stride, pace = map(
        symbol, ("segments", "gap", "depth", "stride", "pace")
    )
    accumulate = Var("accumulate", boolean)
    places = [(r, v) for r in range(height) for v in range(tile.vectors)]

    body = Body()
    sums = {at: body.variable(const(0, wide.vector(lanes)), "sum") for at in places}
    with body.loop(segments, "rolled", "segment") as s:
        starts = [body.size(offsets.at(r), symbol("any"), "start") for r in range(height)]
        rows = [body.pointer(a.moved(start + s * gap), a.dtype, "row") for start in starts]
        with body.loop(depth, "rolled", "k", step=tile.step) as k:
            step = s * depth + k
            for n in range(min(tile.step, -(-tile.step * tile.line_bytes // 64))):
                body.call("docc_prefetch", ahead, (step + n) * pace)
            places_in_b = (step * tile.width + v * lanes * tile.step for v in range(tile.vectors))
            line = [body.let(_vector(tile, b.moved(place)), "b") for place in places_in_b]
            _add_products(body, tile, [row.moved(k) for row in rows], line, sums)
    # Each call sums from zero, so a long product is a sum of short sums, and stays accurate.
    with body.when(accumulate):
        for r, v in places:
            body.assign(sums[r, v], sums[r, v] + c.at(r * c_stride + v * lanes, lanes))
    for r, v in places:
        body.store(c.at(r * c_stride + v * lanes, lanes), sums[r, v])
    parameters = (a, offsets, segments, gap, depth, b, c, c_stride, accumulate, ahead, pace)
    return body.function(
        f"multiply_{tile.dtype}_{replace(tile, rows=height)}", parameters, "routine"
    )


@cache
def _grouped_routine(tile: Tile, height: int) -> Function:
    """There is one segment. Sums are in registers for a group, and between groups in `c`."""
    assert tile.dot
    dot, lanes = tile.dot, tile.lanes
    a, b, c = Pointer("a", 0, dot.a), Pointer("b", 0, tile.dtype), Pointer("c", 0, float32)
    offsets, ahead = Pointer("offsets", 0, int64), Pointer("ahead", 0, tile.dtype)
    a_factors, b_factors = Pointer("a_factors", 0, float32), Pointer("b_factors", 0, bfloat16)
    a_stride, depth, c_stride, pace = map(symbol, ("a_stride", "depth", "stride", "pace"))
    accumulate, integers, floats = (
        Var("accumulate", boolean),
        int32.vector(lanes),
        float32.vector(lanes),
    )
    places = {
        (r, v): c.at(r * c_stride + v * lanes, lanes)
        for r in range(height)
        for v in range(tile.vectors)
    }

    body = Body()
    with body.when(~accumulate):
        for total in places.values():
            body.store(total, const(0, floats))
    starts = [body.size(offsets.at(r), symbol("any"), "start") for r in range(height)]
    rows = [body.pointer(a.moved(start), a.dtype, "row") for start in starts]
    with body.loop(depth // tile.group, "rolled", "group") as g:
        sums = {at: body.variable(const(0, integers), "sum") for at in places}
        with body.loop(tile.group // NIBBLES, "rolled", "word") as word:
            k = g * tile.group + word * NIBBLES
            for n in range(0, NIBBLES, 64 // tile.line_bytes):
                body.call("docc_prefetch", ahead, (k + n) * pace)
            packed = [
                body.let(b.at(tile.place(k) + v * lanes, lanes), "packed")
                for v in range(tile.vectors)
            ]
            for n in range(NIBBLES // dot.depth):
                line = [
                    body.let(intrinsic(f"docc_{dot.a}_nibbles", x, n, dtype=integers), "b")
                    for x in packed
                ]
                _add_products(
                    body, tile, [row.moved(k + n * dot.depth) for row in rows], line, sums
                )
        for (r, v), total in places.items():
            of_b = Op("cast", (b_factors.at(g * tile.width + v * lanes, lanes),), floats)
            factor = splat(a_factors.at(r * a_stride + g), lanes) * of_b
            exact = intrinsic("docc_to_floats", sums[r, v], dtype=floats)
            body.store(total, op("fma", exact, factor, total))
    parameters = (
        a,
        offsets,
        a_factors,
        a_stride,
        b_factors,
        depth,
        b,
        c,
        c_stride,
        accumulate,
        ahead,
        pace,
    )
    return body.function(f"multiply_int4_{replace(tile, rows=height)}", parameters, "routine")


def _add_products(
    body: Body, tile: Tile, rows: list[Pointer], line: list[Var], sums: dict[tuple[int, int], Var]
) -> None:
    for r, row in enumerate(rows):
        element = body.let(_broadcast(tile, row), "a")
        for v, vector in enumerate(line):
            body.assign(sums[r, v], _added(tile, element, vector, sums[r, v]))


def _vector(tile: Tile, b: Pointer) -> Expr:
    if tile.dot:
        return intrinsic(f"docc_{tile.dot.name}_line", b, dtype=int32.vector(tile.lanes))
    vector, wide = b.at(0, tile.lanes), b.dtype.arithmetic.vector(tile.lanes)
    return Op("cast", (vector,), wide) if b.dtype.is_half else vector


def _broadcast(tile: Tile, a: Pointer) -> Expr:
    if tile.dot:
        return intrinsic("docc_same_word", a, dtype=int32.vector(tile.lanes))
    return splat(a.at(0), tile.lanes)


def _added(tile: Tile, a: Expr, b: Expr, total: Expr) -> Expr:
    if tile.dot:
        return intrinsic(f"docc_{tile.dot.name}", a, b, total, dtype=total.dtype)
    return op("fma", a, b, total)
