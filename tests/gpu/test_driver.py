"""The host code: replay, faults, failures of the driver, and the check of matrix instructions."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from docc.compiler import compile_sdfg
from docc.errors import (
    DivisionByZeroError,
    DoccPerformanceWarning,
    OutOfRangeError,
    TargetError,
)
from docc.ops import indexing, normalization, products
from docc.plugins import find_target
from docc.sdfg.dtypes import float16, int64
from docc.testing import execute


class Chain:
    """Three kernels, whose buffers stay where they are."""

    def __init__(self, program, device=0):
        x = program.input(program.symbol(4), 40)
        program.output(*(normalization.softmax(x * factor) for factor in (1, 2, 3)))
        self.compiled = compile_sdfg(program.sdfg, program.target)
        self.loaded, self.results = self.compiled.load(device), []

    def buffers(self, rows=64):
        return [self.loaded.allocate(rows * 160) for _ in range(4)]

    def run(self, buffers, rows, **options):
        x = np.random.default_rng().standard_normal((rows, 40), np.float32)
        self.loaded.copy_in(buffers[0].address, x)
        self.loaded.run([buffer.address for buffer in buffers], [rows], 1, **options)
        # If the wait fails, the copy is still queued, and so its target must stay.
        self.results.append(y := np.empty_like(x))
        self.loaded.copy_out(y, buffers[1].address)
        np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


@pytest.fixture
def own_library(program, request):
    """A library keeps its graphs and the outcome of its checks, so such a test needs a new one."""
    program.graph.name = request.node.name
    return program


def test_a_repeated_call_is_one_graph(own_library, stand_in):
    chain, panel = Chain(own_library), stand_in.panel
    first, second = chain.buffers(), chain.buffers()
    for buffers in (first, second) * 4:
        chain.run(buffers, 5)
    assert (panel.launches, panel.graph_launches, panel.captures) == (6, 6, 0)
    graphs = panel.graphs
    for rows in range(1, 60):
        chain.run(first, rows)
        chain.run(first, rows)
    assert panel.graphs - graphs == 30


def test_a_graph_follows_a_size_that_few_of_its_kernels_have(own_library, stand_in):
    program, panel = own_library, stand_in.panel
    program.output(program.input(program.symbol(4)) + 1)
    x = program.input(8)
    program.output(x + 2, x * 3)
    loaded = compile_sdfg(program.sdfg, program.target).load()
    buffers = [loaded.allocate(20_000) for _ in range(5)]
    addresses, graphs = [buffer.address for buffer in buffers], panel.graphs
    loaded.copy_in(addresses[0], x := np.arange(5000, dtype=np.float32))

    def run(size):
        loaded.run(addresses, [size], 1)

    for size in range(1, 600, 100):
        run(size)
        loaded.copy_out(y := np.empty(size + 1, np.float32), addresses[2])
        np.testing.assert_array_equal(y, [*x[:size] + 1, np.nan])
    assert (panel.launches, panel.graph_launches, panel.node_changes) == (3, 5, 4)
    assert panel.graphs == graphs + 1

    for countdown in range(1, 8):
        panel.failing_call = panel.calls + countdown
        with contextlib.suppress(TargetError):
            run(600 + countdown)
        panel.failing_call = 0
        run(600 + countdown)
        loaded.copy_out(y := np.empty(600 + countdown, np.float32), addresses[2])
        np.testing.assert_array_equal(y, x[: len(y)] + 1)

    # HIP would otherwise run out of memory in the end.
    stand_in.reset()
    for n in range(4200):
        run(1 + n % 40)
    assert panel.node_changes == 4200 - (3 if program.target.name == "rocm" else 2)


def test_threads_share_a_library(program):
    chain = Chain(program)

    def work(rows):
        buffers = chain.buffers()
        for _ in range(4):
            chain.run(buffers, rows)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(1, 7)))


def test_each_kernel_is_timed(program):
    chain, seconds = Chain(program), []
    chain.run(chain.buffers(), 9, seconds=seconds)
    assert len(seconds) == 3 and min(seconds) > 0


def test_devices_have_memory_of_their_own(program, stand_in):
    chain = Chain(program, device=1)
    buffers = chain.buffers()
    chain.run(buffers, 3)
    first = chain.compiled.load()
    with pytest.raises(TargetError, match=r'no device .*:2": this machine has 2'):
        chain.compiled.load(2)
    with pytest.raises(TargetError, match="multiple of 16"):
        chain.loaded.run([buffer.address + 4 for buffer in buffers], [3], 1)
    with pytest.raises(MemoryError, match="out of memory"):
        first.allocate(1 << 40)
    with pytest.raises(TargetError, match="of another device"):
        first.run([buffer.address for buffer in buffers], [3], 1)
    stand_in.reset()


def test_a_fault_is_an_error_that_leaves_the_device_usable(program):
    places = program.input(300, dtype=int64)
    program.output(indexing.embedding(program.input(5, 8), places), 7 // (places - 4))
    compiled, table = compile_sdfg(program.sdfg, program.target), np.ones((5, 8), np.float32)
    for last, error in ((5, OutOfRangeError), (4, DivisionByZeroError)):
        with pytest.raises(error):
            execute(program.sdfg, compiled, [np.array([0] * 299 + [last]), table])
    program.check([np.arange(300) % 4, table])


def test_no_failure_of_the_driver_goes_unnoticed(own_library, stand_in):
    """Each call in turn fails, from opening the driver to replaying a graph."""
    chain, panel = Chain(own_library), stand_in.panel
    buffers, failures = chain.buffers(), set()
    for rows, countdown in ((5, range(1, 200)), (6, range(1, 60))):
        for step in countdown:
            panel.failing_call = panel.calls + step
            try:
                for _ in range(2):
                    chain.run(buffers, rows + step % 50, seconds=[] if rows == 6 else None)
            except TargetError as error:
                assert "the test asked for" in str(error)
                failures.add(str(error).split("could not ")[1].split(":")[0])
            else:
                assert panel.calls < panel.failing_call
    panel.failing_call = 0
    assert {"launch a kernel", "instantiate a graph", "launch a graph", "read a timer"} < failures
    chain.run(buffers, 5)


def test_a_wrong_matrix_instruction_gives_way_to_plain_kernels(own_library, stand_in):
    program, stand_in.panel.has_wrong_matrices = own_library, True
    q, k, v = (program.input(2, 9, 16, dtype=float16) for _ in range(3))
    program.output(q @ program.parameter(16, 40, dtype=float16) + 1, products.attention(q, k, v))
    with pytest.warns(DoccPerformanceWarning, match="wrong result in check_m.*_f16") as caught:
        program.check()
        products_of_the_check = stand_in.panel.matrix_products
        program.check()
    assert len(caught) == 1
    assert stand_in.panel.matrix_products == products_of_the_check > 0


def test_the_architecture_is_found_and_others_are_refused(program, stand_in):
    name = program.target.name
    assert find_target(name).gpu == program.target.gpu
    program.target = find_target({"cuda": "cuda:sm_80", "rocm": "rocm:gfx90a"}[name])
    program.output(program.input(3) + 1)
    with pytest.raises(
        TargetError, match=f"load code that was built for {program.target.gpu.name}"
    ):
        program.check()
    with pytest.raises(TargetError, match="unknown architecture 'x\"; y'"):
        find_target(f'{name}:x"; y')


@pytest.mark.parametrize("spec", ["cuda:sm_90"])
def test_a_driver_that_is_older_than_nvrtc_is_named(stand_in, monkeypatch):
    monkeypatch.setattr("docc_target_cuda.nvrtc.major_version", lambda: 100)
    with pytest.raises(TargetError, match=r"driver is for CUDA 99.*cuda-toolkit\[nvrtc\]==99"):
        find_target("cuda")
    assert find_target("cuda:sm_80").gpu.name == "sm_80"


def test_building_needs_no_driver_and_running_says_that_it_does(own_library, monkeypatch):
    program = own_library
    monkeypatch.setenv(program.target.vendor.variable, "/nowhere/driver.so")
    program.output(program.input(3) + 1)
    compiled = compile_sdfg(program.sdfg, program.target)
    with pytest.raises(TargetError, match=r"found no .* driver: /nowhere/driver.so.*Running needs"):
        compiled.load()
    with pytest.raises(TargetError, match=r"found no GPU driver.*To build without a GPU"):
        find_target(program.target.name)


def test_the_plugins_import_no_kernels_and_no_compiler():
    script = "import sys, docc_target_cuda.plugin, docc_target_rocm.plugin; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not {"cuda", "torch", "docc.gpu.kernels.gemm", "docc.testing"} & set(done.stdout.split())
