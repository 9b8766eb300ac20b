"""What `docc_kernel.h` asks of a library besides right values. All but the export share one."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from docc.compiler import compile_sdfg
from docc.errors import DivisionByZeroError, OutOfRangeError
from docc.exporter import Interface, Param, compile_bundle, write_folder
from docc.ops import Tensor, indexing
from docc.plugins import Target
from docc.runtime import GraphExecutor
from docc.sdfg import SDFG, Extern, Graph, Role
from docc.sdfg.dtypes import int64
from docc.testing.conformance.suite import Checks

_TABLE = [10, 20, 30, 40]
_EXTERN = 7


@cache
def _sdfg() -> SDFG:
    """extern(table[indices] // divisors) + 1"""
    graph = Graph("contract")
    roles = Role.PARAMETER, Role.INPUT, Role.INPUT
    table, indices, divisors = (Tensor(graph, graph.declare(int64, [4], r).field) for r in roles)
    sent = graph.store((indexing.index_select(table, 0, indices) // divisors).field, strides=(1,))
    received = graph.declare(int64, [4], strides=(1,))
    graph.add(Extern((sent.name,), (received.name,), "negate", _EXTERN))
    graph.store((Tensor(graph, received.field) + 1).field, Role.OUTPUT)
    return graph.finish()


class _Session:
    def __init__(self, target: Target) -> None:
        self.program = program = compile_sdfg(_sdfg(), target).load()
        sizes = [*[32] * 4, *(packed.bytes for packed in program.signature.packed)]
        self.buffers = [program.allocate(size) for size in sizes]
        self.addresses = [buffer.address for buffer in self.buffers]
        self.write(self.addresses[0], _TABLE)
        program.prepare(self.addresses, 1)

    def write(self, address: int, values: Sequence[int]) -> None:
        self.program.copy_in(address, np.array(values, np.int64))

    def read(self, address: int) -> list[int]:
        self.program.copy_out(values := np.empty(4, np.int64), address)
        return list(map(int, values))

    def negate(self, index: int, addresses: list[int]) -> None:
        _expect("the extern's index", index, _EXTERN)
        self.write(addresses[1], [-value for value in self.read(addresses[0])])

    def run(
        self,
        indices: Sequence[int] = (3, 2, 1, 0),
        divisors: Sequence[int] = (1, 2, 4, 10),
        seconds: list[float] | None = None,
    ) -> None:
        self.write(self.addresses[1], indices)
        self.write(self.addresses[2], divisors)
        self.program.run(self.addresses, [], 1, self.negate, seconds)
        _expect("the result", self.read(self.addresses[3]), [-39, -14, -4, 0])

    def fails(self, expected: type[Exception], call: Callable[[], None]) -> None:
        """The call must raise, and leave the next one unharmed."""
        try:
            call()
        except expected:
            return self.run()
        except AssertionError:
            pass
        raise AssertionError(f"the call went through, but should have raised {expected.__name__}")


def _expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise AssertionError(f"{what} is {got!r} instead of {wanted!r}")


def _run(target: Target) -> None:
    _Session(target).run()


def _index_out_of_range(target: Target) -> None:
    session = _Session(target)
    session.fails(OutOfRangeError, lambda: session.run(indices=[3, 2, 4, 0]))
    session.fails(OutOfRangeError, lambda: session.run(indices=[-(2**40), 2, 1, 0]))


def _division_by_zero(target: Target) -> None:
    session = _Session(target)
    session.fails(DivisionByZeroError, lambda: session.run(divisors=[1, 2, 4, 0]))


def _timers(target: Target) -> None:
    seconds: list[float] = []
    _Session(target).run(seconds=seconds)
    if not seconds or not all(0 <= time < math.inf for time in seconds):
        raise AssertionError(f"the kernels' times are {seconds}")


def _export(target: Target) -> None:
    """This needs the `linked` units, and on a device all of `docc_device.h`."""
    graph = Graph("contract")
    x, w = (graph.declare(int64, [2], role) for role in (Role.INPUT, Role.PARAMETER))
    y = graph.store((Tensor(graph, x.field) + Tensor(graph, w.field) * 10).field, Role.OUTPUT)
    interface = Interface(graph.finish(), [("x", x)], [("y", y)], [Param(w, ("w",))], [], {})
    bundle, _ = compile_bundle(interface, [target])
    with tempfile.TemporaryDirectory() as folder:
        write_folder(folder, bundle, {"w": np.array([1, 2])})
        model = GraphExecutor(folder, bundle.manifest["libraries"][0]["device"])
        _expect("the result", np.asarray(model(np.array([3, 4]))[0]).tolist(), [13, 24])


SUITES = (
    Checks(
        "contract",
        {
            check.__name__.strip("_").replace("_", "-"): check
            for check in (
                *(_run, _index_out_of_range, _division_by_zero),
                *(_timers, _export),
            )
        },
    ),
)
