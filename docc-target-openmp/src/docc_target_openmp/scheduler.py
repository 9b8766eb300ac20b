"""Writes a kernel for each task, and one parallel region for each batch of kernels."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import cast

from docc.codegen import loops
from docc.codegen.body import Body
from docc.codegen.host import CALL, Scheduler, host_body
from docc.codegen.loops import intrinsic
from docc.codegen.tasks import Kernel, Launch, Task, write_result
from docc.sdfg.dtypes import boolean, int32, int64
from docc.sdfg.nodes import Map
from docc.sdfg.scalar import FALSE, TRUE, Expr, Var, const, op
from docc.sdfg.symbolic import Size, Symbol
from docc_target_openmp.isa.cpu import Cpu
from docc_target_openmp.kernels.maps import write_map
from docc_target_openmp.writer import TEAM, CpuOperation, Writer

_FAULT = Var("fault", int32)
_WORTH_A_TEAM = 16_000
"""In cycles. One thread ends a smaller batch, such as a step of an LSTM, before a team would."""


@dataclass(frozen=True)
class _Kernel(Kernel):
    is_shared: Expr = TRUE
    shared_cycles: Size = 0


class CpuScheduler(Scheduler):
    def __init__(self, cpu: Cpu, symbols: Sequence[Symbol]) -> None:
        self.cpu, self.symbols = cpu, symbols
        self.regions = itertools.count()

    def kernel(self, task: Task, name: str) -> Kernel:
        node, body = task.node, task.body()
        writer = Writer(body, self.cpu, isinstance(node, Map))
        if task.may_fault:
            body.add(loops.Let(_FAULT, const(0, int32)))
        if isinstance(node, Map):
            write_map(writer, node)
        else:
            assert isinstance(node.operation, CpuOperation), f"{node.operation} has no CPU kernel"
            node.operation.write(writer, node.operands, partial(write_result, body, node))
        if task.may_fault:
            body.call("docc_report", TEAM, _FAULT)
        function = body.function(name, [TEAM, *task.buffers, *task.symbols], "kernel")
        shared = writer.is_shared, writer.shared_cycles
        return _Kernel(function, writer.scratch_bytes, writer.is_shared is not FALSE, *shared)

    def count(self, body: Body, address: Expr) -> Expr:
        return intrinsic("docc_count", address, dtype=int64)

    def launch(self, body: Body, launches: Sequence[Launch]) -> Expr:
        region = host_body(self.symbols, launches)
        kernels = [cast(_Kernel, launch.kernel) for launch in launches]
        conditions = [kernel.is_shared for kernel in kernels]
        for launch, shared, following in itertools.zip_longest(
            launches, conditions, conditions[1:]
        ):
            if launch.kernel.scratch != 0:
                region.call("docc_lend", CALL, TEAM, launch.scratch, launch.kernel.scratch)
            with region.when(intrinsic("docc_begin", TEAM, shared, dtype=boolean)):
                region.call(launch.kernel.function, TEAM, *launch.arguments)
            wait = FALSE if following is None else shared | following
            timer = -1 if launch.timer is None else launch.timer
            region.call("docc_finish", TEAM, wait, timer)
        function = region.function(f"region_{next(self.regions)}", [CALL, TEAM], "host")
        parallel = TRUE if TRUE in conditions else reduce(operator.or_, dict.fromkeys(conditions))
        parallel &= op("le", _WORTH_A_TEAM, sum(kernel.shared_cycles for kernel in kernels))
        return intrinsic("docc_parallel", CALL, body.reference(function), parallel, dtype=int32)
