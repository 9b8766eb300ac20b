"""Writes a kernel for each task, and one parallel region for each batch of kernels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

from docc.codegen import loops
from docc.codegen.body import Body
from docc.codegen.host import CALL, Scheduler, host_body
from docc.codegen.loops import intrinsic
from docc.codegen.tasks import Kernel, Launch, Task, write_result
from docc.sdfg.dtypes import boolean, int32
from docc.sdfg.nodes import Map
from docc.sdfg.scalar import TRUE, Expr, Var, const
from docc.sdfg.symbolic import Symbol
from docc_target_openmp.isa.cpu import Cpu
from docc_target_openmp.kernels.maps import write_map
from docc_target_openmp.writer import TEAM, CpuOperation, Writer

_FAULT = Var("fault", int32)


class CpuScheduler(Scheduler):
    def __init__(self, cpu: Cpu, symbols: Sequence[Symbol]) -> None:
        self.cpu, self.symbols = cpu, symbols
        self.regions = itertools.count()

    def kernel(self, task: Task, name: str) -> Kernel:
        node, body = task.node, task.body()
        writer = Writer(body, self.cpu)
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
        return Kernel(function, writer.scratch_bytes, writer.parallel)

    def launch(self, body: Body, launches: Sequence[Launch]) -> Expr:
        region = host_body(self.symbols, launches)
        leads = intrinsic("docc_leads", TEAM, dtype=boolean)
        for launch, following in itertools.zip_longest(launches, launches[1:]):
            if launch.kernel.scratch != 0:
                region.call("docc_lend", CALL, TEAM, launch.scratch, launch.kernel.scratch)
            with region.when(TRUE if launch.kernel.parallel else leads):
                region.call(launch.kernel.function, TEAM, *launch.arguments)
            wait = following is not None and (launch.kernel.parallel or following.kernel.parallel)
            timer = -1 if launch.timer is None else launch.timer
            region.call("docc_finish", TEAM, const(wait, boolean), timer)
        function = region.function(f"region_{next(self.regions)}", [CALL, TEAM], "host")
        parallel = const(any(launch.kernel.parallel for launch in launches), boolean)
        return intrinsic("docc_parallel", CALL, body.reference(function), parallel, dtype=int32)
