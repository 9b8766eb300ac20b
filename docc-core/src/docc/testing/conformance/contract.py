"""What `docc_kernel.h` asks of a library besides right values. All but the export share one."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np

from docc.compiler import compile_sdfg
from docc.errors import DivisionByZeroError, OutOfRangeError
from docc.exporter import compile_bundle, write_folder
from docc.model import Entry, Model, Weight
from docc.ops import Tensor, indexing, scattering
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


class _Caller:
    def __init__(self, target: Target) -> None:
        self.launcher = launcher = compile_sdfg(_sdfg(), target).load()
        sizes = [*[32] * 4, *(packed.bytes for packed in launcher.signature.packed)]
        self.buffers = [launcher.allocate(size) for size in sizes]
        self.addresses = [buffer.address for buffer in self.buffers]
        self.write(self.addresses[0], _TABLE)
        launcher.prepare(self.addresses, 1)

    def write(self, address: int, values: Sequence[int]) -> None:
        self.launcher.copy_in(address, np.array(values, np.int64))

    def read(self, address: int) -> list[int]:
        self.launcher.copy_out(values := np.empty(4, np.int64), address)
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
        self.launcher.run(self.addresses, [], 1, self.negate, seconds=seconds)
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
    _Caller(target).run()


def _index_out_of_range(target: Target) -> None:
    caller = _Caller(target)
    caller.fails(OutOfRangeError, lambda: caller.run(indices=[3, 2, 4, 0]))
    caller.fails(OutOfRangeError, lambda: caller.run(indices=[-(2**40), 2, 1, 0]))


def _division_by_zero(target: Target) -> None:
    caller = _Caller(target)
    caller.fails(DivisionByZeroError, lambda: caller.run(divisors=[1, 2, 4, 0]))


def _timers(target: Target) -> None:
    seconds: list[float] = []
    _Caller(target).run(seconds=seconds)
    if not seconds or not all(0 <= time < math.inf for time in seconds):
        raise AssertionError(f"the kernels' times are {seconds}")


def _export(target: Target) -> None:
    """This needs the `linked` units, and on a device all of `docc_device.h`.

    `state[at] = w // divisor`, and then a lookup by what was written, which may fail as well.
    """
    graph = Graph("contract")
    at, divisor, state = (graph.declare(int64, [n], Role.INPUT) for n in (1, 1, 4))
    w = graph.declare(int64, [1], Role.PARAMETER)
    tensors = [Tensor(graph, container.field) for container in (state, at, w, divisor)]
    new = scattering.index_update(tensors[0], 0, tensors[1], tensors[2] // tensors[3])
    y, kept = (graph.store(x.field, Role.OUTPUT) for x in (indexing.index_select(new, 0, new), new))
    graph.containers[kept.name] = replace(kept, reuses=state.name)
    inputs, held = [("at", at), ("divisor", divisor)], {w.name: 0, state.name: 1, kept.name: 1}
    weights = [Weight(("w",), int64, (1,)), Weight(("state",), int64, (4,))]
    model = Model([Entry("forward", graph.finish(), inputs, [("y", y)], held)], weights)
    bundle, _ = compile_bundle(model, [target])
    with tempfile.TemporaryDirectory() as folder:
        write_folder(folder, bundle, {"w": np.array([6]), "state": np.array([1, 1, 1, 1])})
        run = GraphExecutor(folder, bundle.manifest["libraries"][0]["device"])
    _expect("the result", run([1], [2])[0].tolist(), [3, 1, 3, 3])
    for refused in ([4], [2]), ([2], [0]), ([2], [1]):
        with suppress(OutOfRangeError, DivisionByZeroError):
            raise AssertionError(f"the call on {refused} gave {run(*refused)}, but should fail")
    _expect("the result after failed calls", run([3], [3])[0].tolist(), [3, 2, 3, 1])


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
