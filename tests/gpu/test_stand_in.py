"""The stand-in finds the mistakes that it is there to find."""

from dataclasses import dataclass

import numpy as np
import pytest

from docc.codegen.loops import address_of
from docc.compiler import compile_sdfg
from docc.errors import TargetError
from docc.gpu.kernels import wide
from docc.gpu.kernels.fetching import arrive, end_group
from docc.gpu.kernels.writer import GpuOperation
from docc.ops import Tensor
from docc.sdfg import Field
from docc.sdfg.dtypes import float32
from docc.sdfg.scalar import Memlet, equal, op
from docc.testing import execute, random_inputs

MISTAKES = [
    None,
    "writes shared memory that another thread reads",
    "reads shared memory that nobody wrote",
    "writes 4 bytes out of bounds",
    "reads 4 bytes out of bounds",
    "misaligned access of 16 bytes",
    "does not come to the same barrier as the first warp",
    "does not come to the same barrier or warp operation",
]


@dataclass(frozen=True)
class Reverse(GpuOperation):
    """Through shared memory. The extent of the second operand picks the mistake to make."""

    def expand(self, graph, x, _):
        return Field.of(x.shape, lambda i: x.at(127 - i))

    def write(self, writer, operands, store):
        (x, choice), body = operands, writer.body
        writer.launch(1, 128)
        thread, shared = writer.thread, body.array(float32, 192, "shared", "shared")
        makes = [equal(choice.shape[0], n) for n in range(len(MISTAKES))]
        body.store(shared.at(127 - thread), x.at(0))
        writer.barrier()
        body.store(shared.at(thread), x.at(thread))
        with body.when(makes[3]):
            body.store(shared.at(body.size(thread + choice.shape[0] * 64, 999, "far")), x.at(0))
        with body.when(~makes[1]):
            writer.barrier()
        with body.when(makes[6] & op("lt", thread, 64)):
            writer.barrier()
        with body.when(makes[7] & op("lt", thread, 5)):
            writer.shuffle(x.at(0), 1)
        value = body.variable(shared.at(127 - thread), "value")
        vector = Memlet(x.value.container, (choice.shape[0],), float32.vector(4), x.value.guard)
        for n, wrong in [(2, shared.at(thread + 64)), (4, x.at(thread + 100))]:
            with body.when(makes[n]):
                body.assign(value, wrong)
        with body.when(makes[5]):
            held = body.array(float32, 4, "held")
            body.store(held.at(0, 4), vector)
            body.assign(value, held.at(thread % 4))
        store([thread], value, wide.lanes(1))


def test_mistakes(program, stand_in):
    n = program.symbol(0, low=0)
    operands = [program.input(128).field, program.input(n).field]
    program.output(Tensor(program.graph, program.graph.call(Reverse(), operands, (128,), float32)))
    compiled = program.check()
    for number, complaint in list(enumerate(MISTAKES))[1:]:
        with pytest.raises(TargetError, match=f"thread .* of block 0 of reverse_0 .*{complaint}"):
            execute(program.sdfg, compiled, random_inputs(program.sdfg, {n: number}), {n: number})
        stand_in.reset()


@dataclass(frozen=True)
class Staged(GpuOperation):
    """Each thread copies a chunk and reads its first word. Those lie in only eight banks."""

    awaits: bool

    def expand(self, graph, x):
        return Field.of((32,), lambda i: x.at(4 * i))

    def write(self, writer, operands, store):
        writer.launch(1, 32)
        thread, shared = writer.thread, writer.body.array(float32, 128, "shared", "shared")
        source = address_of(operands[0].at(4 * thread))
        writer.body.call("docc_copy_ahead", shared.moved(4 * thread), source, 1)
        end_group(writer)
        arrive(writer, but=0 if self.awaits else 1)
        store([thread], shared.at(4 * thread), wide.lanes(1))


@pytest.mark.parametrize("spec", ["cuda:sm_90"])
def test_a_copy_arrives_only_when_awaited_and_conflicts_are_counted(program, stand_in):
    x = program.input(128).field
    for awaits in (True, False):
        program.output(
            Tensor(program.graph, program.graph.call(Staged(awaits), [x], (32,), float32))
        )
    stand_in.panel.counts_conflicts = True
    compiled, values = compile_sdfg(program.sdfg, program.target), np.arange(128, dtype=np.float32)
    awaited, early = execute(program.sdfg, compiled, [values])
    assert np.array_equal(awaited, values[::4]) and np.isnan(early).all()
    assert stand_in.panel.bank_conflicts == 2 * (32 - 8)
