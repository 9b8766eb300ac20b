"""Products on the matrix unit, and on the vector instructions that stand in for it."""

import ctypes
import platform
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from docc.compiler import compile_sdfg
from docc.errors import TargetError
from docc.ops import Tensor, convolution, products
from docc.plugins import find_target
from docc.sdfg import Graph, Role, interpret
from docc.sdfg.dtypes import bfloat16, float32, int8, int32, uint8
from docc.sdfg.operations import Conv, IntegerProduct, Matmul
from docc.testing import assert_matches_interpreter, harness, random_inputs
from docc_target_openmp.isa import dots
from docc_target_openmp.planning import integers

STAND_IN = "x86-64-v3"
"""This machine gets the plans for the unit, and has only the vector instructions to run them."""
WITH_THE_UNIT = ["native", "sanitized"]


def require_the_unit():
    if not find_target("openmp").cpu.has_amx:
        pytest.skip("needs a CPU with AMX")


def matmul(a, b):
    return products.call(IntegerProduct(Matmul()), [a, b], (*a.shape[:-1], b.shape[-1]), int32)


@pytest.mark.parametrize("machine", [*WITH_THE_UNIT, STAND_IN])
@pytest.mark.parametrize("seed", range(2))
def test_integer_products_are_exact(program, machine, seed, monkeypatch):
    if machine == STAND_IN:
        cpu = replace(program.target.cpu, has_amx=True)
        (tile,) = integers.matrix_tiles(cpu, int8, dots.UINT8_QUADS, 64)
        monkeypatch.setattr(integers, "integer_dot", lambda *_: tile.dot)
        monkeypatch.setattr(integers, "matrix_tiles", lambda *_: [tile])
        monkeypatch.setattr(integers, "tiles_for", lambda *_: [])
    else:
        require_the_unit()
    random = np.random.default_rng(seed)
    # One row, half a tile and a little more; whole turns, a rest, and several chunks.
    for m, k in zip([1, 16, 17, 70], random.permutation([128, 197, 1024, 2100]), strict=True):
        rows, k = program.symbol(m) if seed else m, int(k)
        a = program.input(rows, k, dtype=[int8, uint8][seed])
        program.output(matmul(a, program.parameter(k, int(random.integers(60, 300)), dtype=int8)))
    for channels, window, stride in [(64, (3, 3), 1), (36, (2, 3), 2), (200, (3, 3), 1)]:
        x = program.input(2, channels, 9, program.symbol(8, low=5) if seed else 8, dtype=int8)
        weight = program.parameter(50, channels, *window, dtype=int8)
        conv = Conv((stride, stride), (0, 0), (1, 1 + seed * (channels > 36)), 1)
        shape = conv.shape(x.shape, weight.shape)
        program.output(products.call(IntegerProduct(conv), [x, weight], shape, int32))
    shapes = random_inputs(program.sdfg, program.sizes)
    inputs = [random.integers(256, size=x.shape, dtype=np.uint8).view(x.dtype) for x in shapes]
    assert program.check(inputs, threads=[1, 3]).count("_amx") == 7


@pytest.mark.parametrize("machine", WITH_THE_UNIT)
def test_bfloat16_products(program, machine):
    require_the_unit()
    depth = 2 * program.symbol(45)
    for m, k, n in [(1, 600, 100), (program.symbol(40), 1102, 70)]:
        a, b = program.input(m, k, dtype=bfloat16), program.parameter(k, n, dtype=bfloat16)
        program.output(products.matmul(a, b, float32))
    a, b = (program.input(3, *shape, dtype=bfloat16) for shape in [(35, depth), (depth, 64)])
    program.output(products.matmul(a, b, float32))
    image = program.input(2, 80, 5, 4, dtype=bfloat16)
    weight = program.parameter(128, 80, 3, 3, dtype=bfloat16)
    program.output(convolution.conv(image, weight, padding=1))
    assert program.check().count("paired_amx") == 4


@pytest.mark.parametrize("machine", WITH_THE_UNIT)
def test_a_nan_stays_in_its_row_or_column(program, machine):
    """The depth ends within a turn, and the next row and the next panel start with NaN."""
    require_the_unit()
    a, b = program.input(40, 202, dtype=bfloat16), program.parameter(202, 96, dtype=bfloat16)
    program.output(products.matmul(a, b, float32))
    inputs = [np.ones(x.shape, bfloat16.numpy) for x in (a, b)]
    inputs[0][7, 0] = inputs[1][0, 33] = np.nan
    compiled = compile_sdfg(program.sdfg, program.target)
    assert "_amx" in compiled.sdfg
    (got,) = harness.execute(program.sdfg, compiled, inputs)
    np.testing.assert_array_equal(got, *interpret(program.sdfg, inputs))
    assert np.isnan(got).sum() == 40 + 96 - 1


def _is_granted_after_a_product(signal_stack_bytes):
    libc, stack = ctypes.CDLL(None), ctypes.create_string_buffer(signal_stack_bytes)
    described = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, signal_stack_bytes)
    assert libc.sigaltstack(described, None) == 0
    graph = Graph("test")
    a, b = (Tensor(graph, graph.declare(int8, s, Role.INPUT).field) for s in [(50, 200), (200, 90)])
    graph.store(matmul(a, b).field, Role.OUTPUT)
    assert "_amx" in assert_matches_interpreter(graph.finish(), find_target("openmp")).sdfg
    arch_prctl, get_permissions, tile_data, granted = 158, 0x1022, 1 << 18, ctypes.c_uint64()
    libc.syscall(arch_prctl, get_permissions, ctypes.byref(granted))
    return bool(granted.value & tile_data)


def test_a_process_that_linux_refuses_the_unit_gets_the_same_results():
    require_the_unit()
    assert subprocess.check_output([sys.executable, __file__], text=True) == "False\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("machine", ["native"])
def test_products_build_for_the_unit_on_any_cpu(program, machine):
    try:
        target = find_target("openmp:sapphirerapids")
    except TargetError as error:
        pytest.skip(str(error))
    if "__AMX_TILE__" not in target.toolchain.macros(*target.cpu.flags):
        pytest.skip("needs a newer compiler")
    program.output(
        matmul(program.input(9, 200, dtype=int8), program.parameter(200, 64, dtype=int8))
    )
    a, b = program.input(9, 200, dtype=bfloat16), program.parameter(200, 64, dtype=bfloat16)
    program.output(a @ b)
    source = compile_sdfg(program.sdfg, target).source
    assert "docc_amx_uint8_quads" in source
    assert "docc_amx_paired" in source


if __name__ == "__main__":
    print(_is_granted_after_a_product(signal_stack_bytes=8192))
