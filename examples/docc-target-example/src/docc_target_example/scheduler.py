"""Writes a function for each task, and calls them one after another."""

from collections.abc import Sequence

from docc.codegen import loops
from docc.codegen.body import Body
from docc.codegen.host import CALL, Scheduler
from docc.codegen.loops import intrinsic
from docc.codegen.serial import write_serial_map
from docc.codegen.tasks import Kernel, Launch, Task
from docc.sdfg import Map
from docc.sdfg.dtypes import float64, int32
from docc.sdfg.scalar import Expr, Var, const
from docc_target_example.matmul import write_matmul

FAULT = Var("fault", int32)
"""The checks on indices and divisors set bits in the variable of this name."""


class SerialScheduler(Scheduler):
    def kernel(self, task: Task, name: str) -> Kernel:
        body = task.body()
        body.add(loops.Let(FAULT, const(0, int32)))
        if isinstance(task.node, Map):
            write_serial_map(body, task.node)
        else:
            write_matmul(body, task.node)  # No other library node has a plan.
        body.add(loops.Return(FAULT))
        return Kernel(body.function(name, [*task.buffers, *task.symbols], "kernel", int32))

    def launch(self, body: Body, launches: Sequence[Launch]) -> Expr:
        status = body.variable(const(0, int32), "status")
        for launch in launches:
            started = body.let(intrinsic("example_now", CALL, dtype=float64), "started")
            kernel = body.reference(launch.kernel.function)
            fault = intrinsic(kernel.name, *launch.arguments, dtype=int32)
            body.assign(status, intrinsic("example_status", status, fault, dtype=int32))
            if launch.timer is not None:
                body.call("example_record", CALL, launch.timer, started)
        return status
