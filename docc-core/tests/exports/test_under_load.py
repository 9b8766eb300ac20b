"""Threads, forks, and memory over many calls."""

import gc
import os
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from docc.builder import Builder
from docc.compiler.linking import HEADERS, NATIVE
from docc.errors import OutOfMemoryError
from docc.runtime import GraphExecutor

MIB = 1 << 20


def resident():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """16 MiB of weights, and enough work for a team of threads. Ones give ones."""
    b = Builder()
    x, w = b.input("x", ("rows", 2048)), b.input("w")
    b.output(b.linear(b.relu(b.linear(x, w)), w))
    folder = tmp_path_factory.mktemp("large")
    b.build("openmp", params={"w": np.full((2048, 2048), 1 / 2048, np.float32)}).save(folder)
    return folder


@pytest.mark.parametrize("device", ["cpu", "toy"])
def test_eight_threads_get_the_old_weights_or_the_new(folder, affine, device):
    run, swapped = GraphExecutor(folder, device), threading.Event()

    def call(rows):
        x, pick = affine.inputs(rows)
        while True:
            last = swapped.is_set()
            y, row = run(x * rows, pick)
            k = (y[0, 0] - 0.5) / (8 * rows + 1)
            assert y.shape == (rows, 8) and (y == y[0, 0]).all() and (row == y[0]).all()
            assert k == 100 if last else k in range(1, 101)
            if last:
                return

    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(call, rows) for rows in range(1, 9)]
        try:
            for k in range(2, 101):
                run.load_params(affine.weights(k))
        finally:
            swapped.set()
    for each in calls:
        each.result()


def test_a_call_lets_other_python_threads_run(large):
    run, x, inside = GraphExecutor(large), np.ones((256, 2048), np.float32), []

    def call():
        inside.append(True)
        run(x)
        inside.clear()

    # With so long an interval, this thread goes on only when the other gives up the GIL.
    interval, thread = sys.getswitchinterval(), threading.Thread(target=call)
    sys.setswitchinterval(1000)
    try:
        thread.start()
        assert inside
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_memory_stays_flat_over_calls_and_shapes(folder, affine):
    run, x = GraphExecutor(folder), np.ones((20_000, 8), np.float32)
    rows = np.random.default_rng(0).integers(1, 300, 10_000)
    rows[::100] *= 60
    run(x, [0])
    before = resident()
    for count in rows:
        run(x[:count], [0])
    assert resident() - before < 2 * MIB


def test_threads_share_the_weights_and_a_dropped_model_frees_them(large):
    x = np.ones((1, 2048), np.float32)
    GraphExecutor(large)(x)
    before, run = resident(), GraphExecutor(large)
    run(x)
    loaded = resident()
    with ThreadPoolExecutor(8) as pool:
        assert all((y == 1).all() for (y,) in pool.map(run, [x] * 16))
    for _ in range(3):
        run.load_params(large / "weights.safetensors")
    assert 16 * MIB <= loaded - before < 20 * MIB and resident() - loaded < 15 * MIB
    del run
    assert resident() - before < 8 * MIB


def test_a_workspace_whose_size_overflows_is_refused():
    b = Builder()
    x = b.input("x", ("n",))
    grid = b.reshape(x, (-1, 1, 1, 1)) * b.reshape(x, (-1, 1, 1)) * b.reshape(x, (-1, 1)) * x
    b.output(b.amax(b.cumsum(grid, 0)))
    program = b.build("sequential")
    assert program(np.ones(3, np.float32)) == [3]
    for n in (2**13, 2**16):  # The second wraps around to nothing.
        with pytest.raises(OutOfMemoryError, match="cannot allocate"):
            program(np.ones(n, np.float32))


FORKS = """
import ctypes, multiprocessing, signal, sys
import numpy as np
from docc.runtime import GraphExecutor

def work(run=None):
    signal.alarm(600)
    return float((run or GraphExecutor(sys.argv[1]))(np.ones((8, 2048), "f4"))[0].mean())

def in_child(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work, *arguments).result()

# Someone else has used OpenMP, as PyTorch does. The model is loaded only after the fork.
from concurrent.futures import ProcessPoolExecutor
gomp = ctypes.CDLL("libgomp.so.1")
gomp.GOMP_parallel(gomp.omp_get_thread_num, None, 2, 0)
print(in_child())
run = GraphExecutor(sys.argv[1])
print(run.threads, work(run), in_child(run))
"""


def test_forked_children_do_not_hang(large):
    settings = {**os.environ, "OMP_NUM_THREADS": "3"}
    said = subprocess.check_output([sys.executable, "-c", FORKS, large], env=settings, text=True)
    assert said.split() == ["1.0", "3", "1.0", "1.0"]


def test_the_thread_count_follows_affinity_and_container_limits(tmp_path):
    main = '#include "threads.c"\nint main(void) { return (int)default_threads(); }'
    flags = [f"-I{path}" for path in (HEADERS, NATIVE, NATIVE.parents[1] / "codegen/include")]
    command = ["cc", *flags, '-DDOCC_CGROUP="."', "-x", "c", "-", "-o", tmp_path / "count"]
    subprocess.run(command, input=f'#include "runtime.h"\n{main}', text=True, check=True)

    def count(*prefix, **settings):
        environment = {"PATH": os.environ["PATH"], **settings}
        return subprocess.run([*prefix, "./count"], cwd=tmp_path, env=environment).returncode

    allowed = os.sched_getaffinity(0)
    assert count() == count(OMP_NUM_THREADS="many") == len(allowed) % 256
    assert count("taskset", "-c", str(min(allowed))) == 1
    assert count(OMP_NUM_THREADS="5,2") == 5
    for limit, expected in [("max", len(allowed)), ("150000", min(2, len(allowed))), ("50000", 1)]:
        (tmp_path / "cpu.max").write_text(f"{limit} 100000\n")
        assert count() == expected % 256
