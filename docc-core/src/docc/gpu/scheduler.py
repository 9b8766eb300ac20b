"""Writes a device function for each task, and host code that lists each batch's launches."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from docc.codegen import loops
from docc.codegen.body import Body
from docc.codegen.host import CALL, Scheduler
from docc.codegen.loops import Function, Name, intrinsic
from docc.codegen.tasks import Kernel, Launch, Task
from docc.gpu.hardware import Gpu, MatrixInstruction
from docc.gpu.kernels import wide
from docc.gpu.kernels.choice import ByRows
from docc.gpu.kernels.fragments import panel_depth
from docc.gpu.kernels.gemm import TiledMatmul
from docc.gpu.kernels.maps import write_map
from docc.gpu.kernels.reductions import reduce_in_group
from docc.gpu.kernels.tiles import BlockTile
from docc.gpu.kernels.updates import write_update
from docc.gpu.kernels.writer import (
    FAULTS,
    SCRATCH,
    GpuOperation,
    Group,
    MatrixOperation,
    Result,
    Writer,
    wrapping,
)
from docc.sdfg.dtypes import int32, int64
from docc.sdfg.nodes import Field, Library, Map
from docc.sdfg.scalar import Expr, Op, Var, cast, const, index, op
from docc.sdfg.symbolic import Axis, Size, Symbol, volume
from docc.sdfg.terms import Term, Visit, free, rewrite, substitute

_FAULT = Var("fault", int32)


@dataclass(frozen=True, eq=False)
class DeviceFunction(Function):
    threads: int = 1
    """In each block."""
    plain: DeviceFunction | None = None
    """Does the same on the same grid without a matrix instruction, if `check` fails."""
    check: DeviceFunction | None = None
    """One block of it reports a fault if the instruction is not as `hardware.py` was told."""


@dataclass(frozen=True)
class _GridKernel(Kernel):
    blocks: Size = 1
    others: tuple[_GridKernel, ...] = ()
    """For the same node. On any call, at most one of all these has blocks."""


class GpuScheduler(Scheduler):
    def __init__(self, gpu: Gpu, symbols: Sequence[Symbol], repeatable: bool) -> None:
        self.gpu, self.symbols, self.repeatable = gpu, symbols, repeatable
        self._batches = itertools.count()
        self._checks: dict[MatrixInstruction, DeviceFunction] = {}

    def kernel(self, task: Task, name: str) -> Kernel:
        node = task.node.rewritten(_with_wrapping)
        if not (isinstance(node, Library) and isinstance(node.operation, ByRows)):
            return self._kernel(replace(task, node=node), name)
        kernels = []
        for label, case, is_chosen in node.operation.cases(node):
            kernel = self._kernel(replace(task, node=case), f"{name}_{label}")
            kernels.append(replace(kernel, blocks=kernel.blocks * is_chosen))
        return replace(kernels[0], others=tuple(kernels[1:]))

    def _kernel(self, task: Task, name: str) -> _GridKernel:
        node, writer = task.node, self._writer(task)
        if isinstance(node, Map):
            if node.update:
                write_update(writer, node, self.repeatable)
            else:
                write_map(writer, node)
            return _GridKernel(_finished(writer, task, name), blocks=writer.blocks)
        operation = node.operation
        assert isinstance(operation, GpuOperation), f"{operation} has no GPU kernel"
        operation.write(writer, node.operands, Result(writer.body, node))
        function = _finished(writer, task, name)
        if isinstance(operation, MatrixOperation) and not operation.instruction.is_plain:
            plain = self._writer(task)
            _write_formula(plain, node, operation, writer.blocks, writer.threads)
            check = self._check(operation.instruction)
            function = replace(function, plain=_finished(plain, task, f"{name}_plain"), check=check)
        return _GridKernel(function, writer.scratch_bytes, blocks=writer.blocks)

    def launch(self, body: Body, launches: Sequence[Launch]) -> Expr:
        batch = Body()
        steps: list[list[Expr | Size]] = []
        for launch in launches:
            assert isinstance(launch.kernel, _GridKernel)
            arguments = list(launch.arguments)
            if launch.kernel.scratch != 0:
                arguments.insert(0, intrinsic("docc_transient", CALL, launch.scratch))
            words = [x if isinstance(x, Symbol) else intrinsic("docc_word", x) for x in arguments]
            timer = -1 if launch.timer is None else launch.timer
            for kernel in (launch.kernel, *launch.kernel.others):
                steps.append([batch.reference(kernel.function), kernel.blocks, timer, *words])
        # `prepare` has no sizes to read.
        used = frozenset().union(*(free(word) for step in steps for word in step))
        for position, symbol in enumerate(self.symbols):
            if symbol in used:
                batch.add(loops.Let(symbol, intrinsic("docc_size", CALL, position, dtype=int64)))
        starts = [0, *itertools.accumulate(map(len, steps))]
        listing = batch.array(int64, starts[-1], "steps")
        for start, step in zip(starts, steps, strict=False):
            batch.call("docc_step", listing.moved(start), *step)
        batch.add(loops.Return(intrinsic("docc_submit", CALL, listing, starts[-1])))
        function = batch.function(f"batch_{next(self._batches)}", [CALL], "host", int32)
        return intrinsic(body.reference(function).name, CALL, dtype=int32)

    def flag(self, body: Body, address: Expr) -> Expr:
        flag = body.let(intrinsic("docc_read_flag", CALL, address, dtype=int32), "flag")
        with body.when(flag < 0):
            body.add(loops.Return(-flag))
        return flag > 0

    def _writer(self, task: Task) -> Writer:
        writer = Writer(task.body(), self.gpu)
        writer.body.reduce = lambda _, stage: reduce_in_group(writer, stage, Group())
        if task.may_fault:
            writer.body.add(loops.Let(_FAULT, const(0, int32)))
        return writer

    def _check(self, instruction: MatrixInstruction) -> DeviceFunction:
        if instruction not in self._checks:
            writer = Writer(Body(), self.gpu)
            _write_check(writer, instruction)
            function = writer.body.function(f"check_{instruction.name}", [FAULTS], "kernel")
            self._checks[instruction] = _on_device(function, writer.threads)
        return self._checks[instruction]


def _finished(writer: Writer, task: Task, name: str) -> DeviceFunction:
    parameters: list[Name] = [*task.buffers, *task.symbols]
    if writer.scratch_bytes != 0:
        parameters.insert(0, SCRATCH)
    if task.may_fault:
        writer.body.call("docc_report", FAULTS, _FAULT)
        parameters.append(FAULTS)
    return _on_device(writer.body.function(name, parameters, "kernel"), writer.threads)


def _on_device(function: Function, threads: int) -> DeviceFunction:
    parts = {field.name: getattr(function, field.name) for field in fields(function)}
    return DeviceFunction(**parts, threads=threads)


def _write_formula(
    writer: Writer, node: Library, operation: MatrixOperation, blocks: Size, threads: int
) -> None:
    body, count = writer.body, volume(node.shape)
    first = writer.launch(blocks, threads) * threads + writer.thread
    with body.loop(count, "rolled", "item", start=first, step=blocks * threads) as item:
        at = writer.indices(item, node.shape)
        Result(body, node)(at, operation.formula(*node.operands).at(*at), wide.lanes(1))


def _write_check(writer: Writer, instruction: MatrixInstruction) -> None:
    """One real tile, of small integers that every type holds exactly and that have no symmetry."""
    operation = TiledMatmul(instruction, BlockTile(32, 32, (2, 2)), panel_depth(instruction))

    def matrix(seed: int) -> Field:
        def element(i: Size, k: Size) -> Expr:
            return cast(
                index((i * i * seed + i * k * 5 + k * k + k + i) % 17 - 8), instruction.dtype
            )

        return Field.of((32, panel_depth(instruction)), element)

    operands = matrix(3), matrix(7)

    def compare(at: Sequence[Size], value: Expr, lane: Axis) -> None:
        wrong = op("ne", value, operation.formula(*operands).at(*at))
        with writer.body.loop(lane.extent, "rolled") as n:
            writer.body.call("docc_report", FAULTS, cast(substitute(wrong, {lane: n}), int32))

    operation.multiply(writer, operands, compare, transposed=False)


def _with_wrapping(root: Expr) -> Expr:
    def rule(term: Term, visit: Visit) -> Expr | None:
        if isinstance(term, Op) and term.name in ("add", "sub", "mul", "neg"):
            return wrapping(term.name, *map(visit, term.operands))
        return None

    return rewrite(root, rule)
