"""Products that read their weights straight into registers, without matrix instructions.

With a few rows each weight is used once, so memory sets the pace. A group of threads has a small
tile of results, and its members share the depth:

    for each step:
      load a few chunks of 16 bytes of each column, all before the first is used
      add their products with the rows to this member's sums
    combine the members' sums by shuffles
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from docc.codegen.body import Body
from docc.codegen.loops import intrinsic
from docc.gpu.hardware import VECTOR_BYTES
from docc.gpu.kernels import wide
from docc.gpu.kernels.reductions import gather
from docc.gpu.kernels.writer import GpuOperation, Result, Writer
from docc.schedule.packing import transposed
from docc.sdfg.dtypes import DType, float32, int8, int32, uint8, uint32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.operations import GroupedMatmul, IntegerProduct, Matmul
from docc.sdfg.reindex import recombined
from docc.sdfg.scalar import Expr, Op, cast, const, guarded, index, op, select, widen
from docc.sdfg.symbolic import Size, ceil_div, hint, smaller

THREADS = 128
_CHUNKS_AT_ONCE = 8
"""Of weights, for each thread. Memory needs that many loads under way to reach its rate."""

Line = Sequence[Size]
"""The indices of a row or a column: all but that of the depth."""


@dataclass(frozen=True)
class Dots(GpuOperation):
    """a [*batch, m, k] and b [*batch, n, k] give [*batch, m, n].

    The lines of `b` start at multiples of 16 bytes, and zeros fill their last chunks.
    """

    rows: int
    columns: int
    members: int
    """Of the group that has those. Each result needs one to store it."""

    @abstractmethod
    def sum_type(self, operands: Sequence[Field]) -> DType:
        """Of the results."""

    @abstractmethod
    def of_row(self, body: Body, operands: Sequence[Field], row: Line, chunk: Size) -> list[Expr]:
        """Load what meets one chunk of the weights. Past the depth that is zeros."""

    @abstractmethod
    def of_column(
        self, body: Body, operands: Sequence[Field], column: Line, chunk: Size
    ) -> list[Expr]:
        """Load one chunk of the weights, likewise."""

    @abstractmethod
    def added(self, total: Expr, row: Sequence[Expr], column: Sequence[Expr]) -> Expr:
        """With the products of what those two have loaded."""

    def write(self, writer: Writer, operands: Sequence[Field], store: Result) -> None:
        (a, b, *_), body = operands, writer.body
        (*batch_shape, height, _), width = a.shape, b.shape[-2]
        # Neighbouring groups differ in their rows, and so share weights in the cache.
        grid = [*batch_shape, ceil_div(width, self.columns), ceil_div(height, self.rows)]
        (*batch, across, down), group = writer.launch_groups(grid, self.members, THREADS)
        top, left = down * self.rows, across * self.columns
        rows = [(*batch, smaller(top + i, height - 1)) for i in range(self.rows)]
        columns = [(*batch, smaller(left + j, width - 1)) for j in range(self.columns)]
        zero = const(0, self.sum_type(operands))
        totals = [body.variable(zero, "total") for _ in product(rows, columns)]

        turns = hint(ceil_div(chunks_of(b), self.members))
        steps = -(-turns * self.columns // _CHUNKS_AT_ONCE)
        at_once = -(-turns // steps)
        with body.loop(steps, "rolled", "step") as step:
            chunks = [(step * at_once + n) * self.members + group.member for n in range(at_once)]
            weights = [[self.of_column(body, operands, x, c) for x in columns] for c in chunks]
            for chunk, loaded in zip(chunks, weights, strict=True):
                pairs = product([self.of_row(body, operands, x, chunk) for x in rows], loaded)
                for total, pair in zip(totals, pairs, strict=True):
                    body.assign(total, self.added(total, *pair))

        own, *others = (gather(writer, "add", total, group) for total in totals)
        for n, other in enumerate(others, 1):
            own = select(op("eq", group.member, n), other, own)
        row, column = top + group.member // self.columns, left + group.member % self.columns
        has_one = op("lt", group.member, len(totals)) & group.active
        with body.when(has_one & op("lt", row, height) & op("lt", column, width)):
            at = body.size(row, height, "row"), body.size(column, width, "column")
            store((*batch, *at), own, wide.lanes(1))


@dataclass(frozen=True)
class FloatDots(Dots):
    """`a` may be any formula."""

    def expand(self, graph: Graph, *operands: Field) -> Field:
        return Matmul().expand(graph, operands[0], transposed(operands[1]))

    def sum_type(self, operands: Sequence[Field]) -> DType:
        return operands[0].dtype.arithmetic

    def of_row(self, body: Body, operands: Sequence[Field], row: Line, chunk: Size) -> list[Expr]:
        return wide.run_of(body, operands[0], row, chunk, VECTOR_BYTES // operands[1].dtype.bytes)

    def of_column(
        self, body: Body, operands: Sequence[Field], column: Line, chunk: Size
    ) -> list[Expr]:
        b, size = operands[1], VECTOR_BYTES // operands[1].dtype.bytes
        padded = Field.of((*b.shape[:-1], chunks_of(b) * size), b.at)
        return wide.run_of(body, padded, column, chunk, size)

    def added(self, total: Expr, row: Sequence[Expr], column: Sequence[Expr]) -> Expr:
        for x, weight in zip(row, column, strict=True):
            total = op("fma", x, weight, total)
        return total


@dataclass(frozen=True)
class ByteDots(Dots):
    """An `IntegerProduct`, four terms to an instruction. `a` is aligned as `b` is."""

    row_type: DType

    def expand(self, graph: Graph, *operands: Field) -> Field:
        return IntegerProduct(Matmul()).expand(graph, operands[0], transposed(operands[1]))

    def sum_type(self, operands: Sequence[Field]) -> DType:
        return int32

    def of_row(self, body: Body, operands: Sequence[Field], row: Line, chunk: Size) -> list[Expr]:
        return _words(body, operands[0], row, chunk)

    def of_column(
        self, body: Body, operands: Sequence[Field], column: Line, chunk: Size
    ) -> list[Expr]:
        return _words(body, operands[1], column, chunk)

    def added(self, total: Expr, row: Sequence[Expr], column: Sequence[Expr]) -> Expr:
        return _dot(self.row_type, row, column, total)


@dataclass(frozen=True)
class GroupedDots(Dots):
    """A `GroupedMatmul` whose weights and their steps are transposed.

    No chunk lies in two groups. Weights of 4 bits are those of `in_nibbles`.
    """

    product: GroupedMatmul

    def expand(self, graph: Graph, *operands: Field) -> Field:
        a, b, a_steps, b_steps = operands

        def nibble(column: Size, k: Size) -> Expr:
            byte = cast(b.at(column, k // 8 * 4 + k % 4), int32)
            return cast(op("shr", op("shl", byte, 28 - k // 4 % 2 * 4), 28), int8)

        weights = Field.of((b.shape[0], a.shape[1]), nibble) if self.product.bits == 4 else b
        return self.product.expand(graph, a, transposed(weights), a_steps, transposed(b_steps))

    def sum_type(self, operands: Sequence[Field]) -> DType:
        return float32

    def of_row(self, body: Body, operands: Sequence[Field], row: Line, chunk: Size) -> list[Expr]:
        count = 8 // self.product.bits
        runs = [_words(body, operands[0], row, chunk * count + n) for n in range(count)]
        return [*(word for run in runs for word in run), self._step(body, operands[2], row, chunk)]

    def of_column(
        self, body: Body, operands: Sequence[Field], column: Line, chunk: Size
    ) -> list[Expr]:
        words = _words(body, operands[1], column, chunk)
        if self.product.bits == 4:
            # In the high half of a byte, a nibble has its sign, and 16 times its value.
            words = [half & 0xF0F0F0F0 for word in words for half in (op("shl", word, 4), word)]
        return [*words, self._step(body, operands[3], column, chunk)]

    def added(self, total: Expr, row: Sequence[Expr], column: Sequence[Expr]) -> Expr:
        exact = op("shr", _dot(int8, row[:-1], column[:-1], const(0, int32)), 8 - self.product.bits)
        return op("fma", cast(exact, float32), row[-1] * column[-1], total)

    def _step(self, body: Body, steps: Field, line: Line, chunk: Size) -> Expr:
        at = chunk * (8 * VECTOR_BYTES // self.product.bits) // self.product.group
        return widen(body.let(guarded(steps.at(*line, at), op("lt", at, steps.shape[1])), "step"))


def chunks_of(matrix: Field) -> Size:
    return ceil_div(matrix.shape[-1] * matrix.dtype.bytes, VECTOR_BYTES)


def in_nibbles(weights: Field) -> Field:
    """Of each eight weights, four bytes hold the first four in their low halves, then the rest.

    A mask then gives the word that meets four neighbouring bytes of a row.
    """

    def byte(column: Size, n: Size) -> Expr:
        low, high = (cast(weights.at(column, n // 4 * 8 + n % 4 + k), uint8) for k in (0, 4))
        return low & 15 | op("shl", high, 4)

    return Field.of((weights.shape[0], weights.shape[1] // 2), byte)


def _words(body: Body, matrix: Field, line: Line, chunk: Size) -> list[Expr]:
    lane = wide.lanes(VECTOR_BYTES)
    access = recombined(matrix.at(*line, chunk * VECTOR_BYTES + lane))
    loaded = wide.widened(guarded(access, op("lt", chunk, chunks_of(matrix))), lane)
    assert loaded is not None, f"{access} is not aligned"
    vector = body.let(loaded, "bytes")
    return [Op("lane", (vector, index(n)), uint32) for n in range(VECTOR_BYTES // uint32.bytes)]


def _dot(row_type: DType, row: Sequence[Expr], column: Sequence[Expr], total: Expr) -> Expr:
    for pair in zip(row, column, strict=True):
        total = intrinsic(f"docc_dot_{row_type}", *pair, total, dtype=int32)
    return total
