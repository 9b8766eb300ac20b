"""The team of threads: how many it has, how it waits, and what becomes of it in a fork."""

import os
import subprocess
import sys
from pathlib import Path

import loky
import pytest

from docc.codegen import INCLUDE
from docc.compiler.toolchain import Toolchain
from docc.runtime.cpus import available_cpus, thread_limit
from docc_target_openmp import build


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    """Runs one of team_scenarios.c, and gives the numbers that it prints."""
    folder = tmp_path_factory.mktemp("team")
    source, flags = Path(__file__).with_name("team_scenarios.c"), (INCLUDE, build._INCLUDE)
    compiler = [*Toolchain.find().command, "-w", *(f"-I{path}" for path in flags)]
    libraries = ["-l:libgomp.so.1", "-ldl", "-lpthread"]
    subprocess.run([*compiler, source, "-o", folder / "run", *libraries], check=True)
    return lambda name: list(map(int, subprocess.check_output([folder / "run", name]).split()))


def test_a_waiting_thread_gives_up_its_core(scenario):
    assert scenario("late") == [1]


def test_more_threads_than_cores_keep_in_step_and_then_become_fewer(scenario):
    assert scenario("crowded") == [0, 1]


def test_a_team_makes_room_only_while_others_keep_its_cores_busy(scenario):
    slight, hypervisor, *bursts, one, half, every, over = scenario("simulated")
    assert {slight, hypervisor, *bursts, over} == {16}
    assert (one, half, every) == (15, 8, 1)


def test_children_and_grandchildren_get_whole_teams_and_so_does_other_code(scenario):
    assert scenario("fork") == [3, 3] * 4


FORKS = """
import ctypes, os, signal
import numpy as np
from docc.builder import Builder

def work():
    b = Builder()
    b.output(b.sqrt(b.input("x", (1 << 18,))))
    run = b.build("openmp")
    print(run.threads, run(np.full(1 << 18, 4, "f4"))[0].mean(), flush=True)

gomp = ctypes.CDLL("libgomp.so.1")
gomp.GOMP_parallel(gomp.omp_get_thread_num, None, 3, 0)
for generation in range(2):
    if os.fork():
        os._exit(os.wait()[1] != 0)
    signal.alarm(900)
    work()
"""


def test_a_model_first_compiled_after_a_fork_and_forked_again():
    settings = {**os.environ, "OMP_NUM_THREADS": "3"}
    said = subprocess.check_output([sys.executable, "-c", FORKS], env=settings, text=True)
    assert said.splitlines() == ["3 2.0"] * 2


COUNT = """
from docc.builder import Builder
b = Builder()
b.output(b.sqrt(b.input("x", (1 << 18,))))
print(b.build("openmp").threads)
"""


def test_an_executor_keeps_its_count_when_openmp_binds_the_main_thread():
    settings = {**os.environ, "OMP_PROC_BIND": "true"}
    settings.pop("OMP_NUM_THREADS", None)
    said = subprocess.check_output([sys.executable, "-c", COUNT], env=settings)
    assert int(said) == loky.cpu_count()


SLOW = """
import multiprocessing, sys, time
from docc.compiler import progress
from docc.runtime.cpus import available_cpus
progress._PATIENCE = 0
with progress.progress("compiling", f"on {available_cpus()} cores"):
    while "tqdm" not in sys.modules:
        time.sleep(0.01)
multiprocessing.set_start_method("spawn")
"""


def test_a_long_compilation_leaves_the_start_method_to_the_program():
    assert subprocess.run([sys.executable, "-c", SLOW]).returncode == 0


def test_the_count_follows_the_affinity(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert (available_cpus(), thread_limit()) == (1, sys.maxsize)
    finally:
        os.sched_setaffinity(0, before)


@pytest.mark.parametrize(
    ("setting", "cpus", "limit"),
    [("", 4, 4), ("many", 4, 4), ("0", 4, 4), (" 2,1", 2, sys.maxsize), ("9", 4, sys.maxsize)],
)
def test_the_count_in_a_container_with_4_of_64_cpus(setting, cpus, limit, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(loky, "cpu_count", lambda: 4)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert (available_cpus(), thread_limit()) == (cpus, limit)
