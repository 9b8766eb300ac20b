"""All that the kernels know about a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from docc.sdfg.dtypes import DType, uint32
from docc.sdfg.symbolic import Size

SHARED_BYTES = 48 * 1024
"""What a block may declare on every GPU, without asking the driver for more."""
VECTOR_BYTES = 16
"""The widest access of one thread. Every buffer starts at a multiple of it."""

Layout = Callable[[Size], Sequence[tuple[Size, Size]]]
"""For a lane, the two indices of what each of its registers holds."""


@dataclass(frozen=True, repr=False)
class MatrixInstruction:
    """One warp does `c[row, column] += a[row, k] * b[column, k]`, summed over k.

    k counts registers, each of which holds two half-precision elements or one of another type.
    Device code calls `docc_<name>(c, a0, a1, ..., b0, ...)`, where `c` points to the lane's sums.
    """

    name: str
    dtype: DType
    rows: int
    columns: int
    depth: int
    a: Layout
    b: Layout
    c: Layout
    rate: int
    """Products of elements that one processor does in a cycle. It only ranks plans."""
    rounding: str | None = None
    """For TF32: the primitive that drops the bits which the instruction would ignore."""
    loads_fragments: bool = False
    """Whether the target has `docc_load_fragments(registers, chunk)`, which the warp calls as one.

    Register j of lane l gets word l % 4 of the 16 bytes at which lane 8 * j + l // 4 points.
    If not, the registers that a lane has of one line must follow each other in k.
    """
    loads_turned: bool = False
    """Whether it also has `docc_load_turned_fragments`, for half precision.

    Register j of lane l gets element l // 4 of the chunks at which lanes 8 * j + l % 4 * 2 and the
    next one point.
    """

    @property
    def takes_its_sums(self) -> bool:
        """Whether a lane's sums of neighbouring instructions can be its `a` of another product."""
        lanes = range(self.rows * self.columns // len(self.c(0)))
        if not self.loads_fragments:
            # The lane meets the depth in an order of its own: see `depth_of_sum` in fragments.py.
            return all(
                [*self.c(lane)] == [(row, k // len(self.a(0)) * 4 + i) for i in range(4)]
                for lane in lanes
                for row, k in self.a(lane)
            )
        starts = range(0, 2 * self.depth, self.columns)
        return self.dtype.is_half and all(
            [(row, 2 * k + half) for row, k in self.a(lane) for half in (0, 1)]
            == [(row, start + column) for start in starts for row, column in self.c(lane)]
            for lane in lanes
        )

    @property
    def register(self) -> DType:
        return uint32 if self.dtype.is_half else self.dtype

    @property
    def is_plain(self) -> bool:
        return self.name == "fma"

    def __repr__(self) -> str:
        return f"{self.name}_{self.dtype}" if self.is_plain else self.name


@dataclass(frozen=True)
class Rounding:
    matmul: bool = False
    conv: bool = False
    """Which float32 operations may round their operands to TF32, under fast math."""
    repeatable: bool = False
    """Whether equal inputs must give equal bits, which atomic sums of floats do not."""


@dataclass(frozen=True)
class Gpu:
    name: str
    warp: int
    """The threads that run in step, which some vendors call a wave."""
    processors: int
    """Of a typical card. It only steers the choice of tiles."""
    instructions: tuple[MatrixInstruction, ...] = ()
    copies_ahead: bool = False
    """Whether the target has the asynchronous copies that `docc_gpu.h` describes."""

    def instruction_for(self, dtype: DType, may_round: bool) -> MatrixInstruction:
        for instruction in self.instructions:
            if instruction.dtype is dtype and (may_round or instruction.rounding is None):
                return instruction
        return self.plain(dtype.arithmetic)

    def plain(self, dtype: DType) -> MatrixInstruction:
        """A fused multiply-add in each lane is the smallest matrix instruction."""
        rate = 512 // dtype.bytes
        return MatrixInstruction("fma", dtype, self.warp // 8, 8, 1, _row, _column, _both, rate)


def _row(lane: Size) -> list[tuple[Size, Size]]:
    return [(lane // 8, 0)]


def _column(lane: Size) -> list[tuple[Size, Size]]:
    return [(lane % 8, 0)]


def _both(lane: Size) -> list[tuple[Size, Size]]:
    return [(lane // 8, lane % 8)]
