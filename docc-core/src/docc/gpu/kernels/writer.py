"""What every GPU kernel is written with: a body, its grid, and ways for threads to meet."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from docc.codegen.body import Body
from docc.codegen.loops import Handle, Pointer, intrinsic
from docc.gpu.hardware import Gpu, MatrixInstruction
from docc.gpu.kernels import wide
from docc.passes.implement import Planned
from docc.schedule.reductions import accumulated
from docc.schedule.stores import after_epilogue
from docc.sdfg.dtypes import DType, dtype_named, int32, int64
from docc.sdfg.nodes import Field, Library
from docc.sdfg.reindex import stride
from docc.sdfg.scalar import TRUE, Expr, cast, op
from docc.sdfg.strides import unflatten
from docc.sdfg.symbolic import Axis, Size, ceil_div, smaller, volume

SCRATCH = Handle("scratch", "void *")
FAULTS = Handle("faults", "int32_t *")

WideStore = Callable[[Sequence[Size], Expr, Axis], None]
"""Takes the indices and the value of a result's elements, and the lanes that both run over."""


@dataclass(frozen=True)
class Group:
    """Threads of one block that share a piece of work. Its members lie `step` threads apart."""

    size: int = 1
    member: Size = 0
    step: int = 1
    active: Expr = TRUE
    """False in a group that has no work. It repeats another's, so as to reach every barrier."""


class Writer:
    def __init__(self, body: Body, gpu: Gpu) -> None:
        self.body, self.gpu = body, gpu
        self.blocks: Size = 1
        self.threads = 1
        self.thread: Size = 0
        self.scratch_bytes: Size = 0

    def launch(self, blocks: Size, threads: int) -> Size:
        """Fix the grid, and give the number of this block."""
        self.blocks, self.threads = blocks, threads
        self.thread = self.body.size(intrinsic("docc_thread", dtype=int64), threads, "thread")
        return self.body.size(intrinsic("docc_block", dtype=int64), blocks, "block")

    def launch_groups(
        self, shape: Sequence[Size], size: int, threads: int, adjacent: bool = True
    ) -> tuple[tuple[Size, ...], Group]:
        """Give each element of `shape` a group. Either its members are adjacent, or the groups."""
        count, per_block = volume(shape), threads // size
        block = self.launch(ceil_div(count, per_block), threads)
        if adjacent:
            item, member, step = self.thread // size, self.thread % size, 1
        else:
            item, member, step = self.thread % per_block, self.thread // per_block, per_block
        item = block * per_block + item
        at = self.indices(smaller(item, count - 1), shape)
        return at, Group(size, member, step, op("lt", item, count))

    @contextmanager
    def spread(
        self, shape: Sequence[Size], group: Group, kind: str = "serial"
    ) -> Iterator[Sequence[Size]]:
        """This member's part of a nest of loops. Neighbours take neighbouring elements."""
        count = volume(shape)
        if group.size == 1:
            with self.body.loops(shape) as at:
                yield at
        elif count % group.size == 0:
            with self.body.loop(count // group.size, kind, "turn") as turn:
                yield self.indices(turn * group.size + group.member, shape)
        else:
            with self.body.loop(count, kind, "item", start=group.member, step=group.size) as item:
                yield self.indices(item, shape)

    def indices(self, position: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
        position = self.body.size(position, volume(shape), "position")
        parts = zip(unflatten(position, shape), shape, strict=True)
        return tuple(self.body.size(index, extent, "i") for index, extent in parts)

    def scratch(self, dtype: DType, count: Size) -> Pointer:
        """Device memory that is the kernel's own while it runs."""
        self.scratch_bytes = count * dtype.bytes
        return self.body.pointer(SCRATCH, dtype, "scratch")

    def barrier(self) -> None:
        """Wait for the whole block, whose writes so far are then visible."""
        self.body.call("docc_barrier")

    def shuffle(self, value: Expr, mask: int) -> Expr:
        """The value in the lane whose number differs by these bits. The whole warp must call it."""
        return self.body.let(intrinsic("docc_shuffle", value, mask, dtype=value.dtype), "other")

    def publish(self, value: Expr) -> Callable[[Size], Expr]:
        """Give a way to read `value` of any thread. The whole block must call it."""
        # A bank of shared memory is four bytes wide.
        dtype = value.dtype if value.dtype.bytes >= int32.bytes else int32
        board = self.body.array(dtype, self.threads, "board", "shared")
        self.body.store(board.at(self.thread), cast(value, dtype))
        self.barrier()
        return lambda thread: cast(board.at(thread), value.dtype)


class Result:
    """The `WideStore` of a library node: it applies the epilogue, and writes the target."""

    def __init__(self, body: Body, node: Library) -> None:
        self._body, self._node = body, node

    def __call__(self, at: Sequence[Size], value: Expr, lane: Axis) -> None:
        wide.store(self._body, *after_epilogue(self._node, at, value), lane)

    def is_transposed(self) -> bool:
        """Whether the target's neighbours differ in the last axis but one, and not in the last."""
        *_, rows, columns = self._node.axes
        (offset,) = self._node.target.indices
        return rows.extent != 1 and stride(offset, rows) == 1 and stride(offset, columns) != 1


class GpuOperation(Planned):
    """A planned operation that writes its own kernel."""

    @abstractmethod
    def write(self, writer: Writer, operands: Sequence[Field], store: Result) -> None:
        """Launch a grid, compute each element of the result once, and hand it to `store`."""


class MatrixOperation(GpuOperation):
    """One that uses a matrix instruction. If the check of that fails, `formula` runs instead."""

    instruction: MatrixInstruction

    @abstractmethod
    def formula(self, *operands: Field) -> Field:
        """The result, as one expression for each element."""


def wrapping(name: str, *operands: Expr) -> Expr:
    """`op`, with signed arithmetic done unsigned: a device compiler may assume no overflow."""
    dtype = operands[0].dtype
    if dtype.kind != "int" or dtype.bytes < 4 or name not in ("add", "sub", "mul", "neg"):
        return op(name, *operands)
    unsigned = dtype_named(f"u{dtype.name}")
    return cast(op(name, *(cast(operand, unsigned) for operand in operands)), dtype)


def combined(name: str, total: Expr, term: Expr) -> Expr:
    """One step of a reduction, in which integers wrap."""
    return (accumulated if term.dtype.is_float else wrapping)(name, total, term)


def power_of_two_below(number: int) -> int:
    """The largest that is at most `number`, or else 1."""
    return 1 << max(number.bit_length() - 1, 0)
