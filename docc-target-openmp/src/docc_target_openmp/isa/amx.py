"""The tile for Intel's matrix unit, AMX, which multiplies bytes or bfloat16.

Each of its eight registers holds 16 rows of 64 bytes. Four hold the sums of 32 x 32 results, two a
stretch of the rows of `a`, and two the same stretch of `b`. That is packed as for the tile's `dot`,
so the vector instructions can take over: for a single row, and where Linux withholds the unit.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from docc.codegen.body import Body
from docc.codegen.loops import Function, Pointer
from docc.sdfg.dtypes import DType, boolean
from docc.sdfg.scalar import Var, index, op
from docc.sdfg.symbolic import Size, ceil_div, hint, symbol
from docc_target_openmp.isa.cpu import Cpu
from docc_target_openmp.isa.dots import BFLOAT16_PAIRS, UINT8_QUADS, Dot
from docc_target_openmp.isa.microkernel import Tile, prefetch

ROW_BYTES = 64
_ROWS = 16
_A, _B = 4, 6
"""The first of the two registers for each factor. The sums have those before."""


@dataclass(frozen=True, repr=False)
class MatrixTile(Tile):
    dot: Dot

    @property
    def longest_turn(self) -> int:
        return ROW_BYTES // self.row_type.bytes

    @property
    def prefetch_interval(self) -> int:
        """It makes four streams. The sixteen of a whole turn would be slower."""
        return self.longest_turn // 4

    @property
    def in_vectors(self) -> Tile:
        """A quarter of its rows, in vector registers."""
        return Tile(self.dtype, self.rows // 4, self.vectors, self.lanes, self.dot)

    def turned(self, rows: int) -> Tile:
        return self.in_vectors.turned(rows)

    def cycles(self, rows: Size, columns: Size, depth: Size) -> float:
        """A turn takes an eighth of the time that two vectors would. The copy of `a` costs as much
        as one more panel, and starting and ending a panel as much as two more turns.

        It counts no idle rows, so that all batch sizes choose one tile, and pack a matrix alike.
        """
        panels, turns = ceil_div(hint(columns), self.width), ceil_div(depth, self.longest_turn)
        return hint(rows * (panels + 1) * (turns + 2)) * self.longest_turn / 4

    def __repr__(self) -> str:
        return f"{super().__repr__()}_amx"


def matrix_tiles(cpu: Cpu, dtype: DType, dot: Dot | None, run: Size) -> list[Tile]:
    """One or none, for a product whose depth is contiguous in stretches of `run`."""
    if not (cpu.has_amx and dot and dot in (UINT8_QUADS, BFLOAT16_PAIRS)):
        return []
    if hint(run) * dot.a.bytes < ROW_BYTES:
        return []  # Copying such short stretches takes as long as vectors do to multiply them.
    return [MatrixTile(dtype, 2 * _ROWS, 2, cpu.lanes(dot.sums), dot)]


@cache
def matrix_routine(tile: MatrixTile) -> Function:
    """Computes a `Product` of one segment. The rows of `a` lie evenly apart and end in zeros up to
    a whole turn, and both `a` and `c` have room for all of the tile's rows."""
    a, b = Pointer("a", 0, tile.row_type), Pointer("b", 0, tile.dtype)
    c, ahead = Pointer("c", 0, tile.sum_type), Pointer("ahead", 0, tile.dtype)
    names = "height", "a_stride", "depth", "stride", "pace", "panels", "pitch"
    height, a_stride, depth, c_stride, pace, panels, pitch = map(symbol, names)
    accumulate, body, turn = Var("accumulate", boolean), Body(), tile.longest_turn
    whole, word = depth // turn * turn, tile.dot.depth
    # Whatever follows a panel's last line may be no number, or no memory.
    last_lines = body.array(tile.dtype, hint(tile.place(turn)), "last_lines")
    with body.when(op("lt", whole, depth)):
        body.call("docc_clear", last_lines, turn * tile.line_bytes)

    def add_turn(halves: int, k: Size, lines: Pointer) -> None:
        for r in range(halves):
            rows = a.moved(r * _ROWS * a_stride + k)
            body.call("docc_amx_load", _A + r, rows, a_stride * a.dtype.bytes)
            for v in range(2):
                if r == 0:
                    columns = lines.moved(v * tile.lanes * word)
                    body.call("docc_amx_stream", _B + v, columns, word * tile.line_bytes)
                body.call(f"docc_amx_{tile.dot.name}", 2 * r + v, _A + r, _B + v)

    def multiply_panels(halves: int) -> None:
        with body.loop(panels, "rolled", "panel") as panel:
            lines, part = b.moved(panel * pitch), c.moved(panel * tile.width)
            following, row_bytes = ahead.moved(panel * pitch), c_stride * c.dtype.bytes
            sums = [
                (2 * r + v, part.moved(r * _ROWS * c_stride + v * tile.lanes), row_bytes)
                for r in range(halves)
                for v in range(2)
            ]
            with body.when(op("lt", whole, depth)):
                left, rest = (depth - whole) * tile.line_bytes, lines.moved(tile.place(whole))
                body.call("docc_copy_words", last_lines, rest, left)
            with body.when(accumulate):
                for place in sums:
                    body.call("docc_amx_load", *place)
            with body.otherwise():
                for register, *_ in sums:
                    body.call("docc_amx_zero", register)
            with body.loop(depth, "rolled", "k", stop=whole, step=turn) as k:
                for done in range(0, turn, tile.prefetch_interval):
                    prefetch(body, tile, following, index((k + done) * pace), depth)
                add_turn(halves, k, lines.moved(tile.place(k)))
            with body.when(op("lt", whole, depth)):
                add_turn(halves, whole, last_lines)
            for place in sums:
                body.call("docc_amx_store", *place)

    with body.when(op("lt", _ROWS, height)):
        multiply_panels(2)
    with body.otherwise():
        multiply_panels(1)
    parameters = a, height, a_stride, depth, b, c, c_stride, accumulate, ahead, pace, panels, pitch
    return body.function(f"multiply_{tile.dtype}_{tile}", parameters, "routine")
