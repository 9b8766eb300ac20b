"""A compiled model in a server: many threads, forks, many calls, and too little memory."""

import gc
import multiprocessing
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from docc.errors import DoccPerformanceWarning, OutOfMemoryError
from docc.pytorch.run import runner, weights
from docc.runtime.launcher import Launcher

MIB = 1 << 20

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def network():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 16))


def rows(count):
    x = torch.randn(count, 64)
    torch._dynamo.mark_dynamic(x, 0)
    return x


def resident():
    gc.collect()
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) * 1024


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_eight_threads_from_the_first_call_on(compiled, monkeypatch):
    prepared, prepare = [], Launcher.prepare
    monkeypatch.setattr(Launcher, "prepare", lambda *args: (prepared.append(1), prepare(*args)))
    function, start = compiled(model := network()), threading.Barrier(8)
    inputs = [rows(2 + 9 * n) for n in range(8)]
    expected = [model(x) for x in inputs]

    @torch.no_grad()
    def serve(x, y):
        start.wait()
        for _ in range(25):
            torch.testing.assert_close(function(x), y)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, inputs, expected))
    assert len(prepared) == 1


def test_a_call_does_not_hold_the_gil(compiled, monkeypatch):
    function, x = compiled(network()), rows(4096)
    function(x)
    state, invoke, interval = {}, Launcher.run, sys.getswitchinterval()

    def watched(*args):
        state["inside"] = True
        status = invoke(*args)
        state["inside"] = False
        return status

    def watch():
        while not state.get("inside") and "over" not in state:
            threading.Event().wait(1e-4)
        state["seen"] = state["inside"]

    monkeypatch.setattr(Launcher, "run", watched)
    sys.setswitchinterval(1000)  # Now a thread gets the GIL only when another lets go of it.
    try:
        (watcher := threading.Thread(target=watch)).start()
        for _ in range(2000):
            if "seen" not in state:
                function(x)
    finally:
        state["over"] = True
        sys.setswitchinterval(interval)
    watcher.join()
    assert state["seen"]


def test_memory_stays_flat_over_calls_and_shapes(compiled):
    function = compiled(network())
    inputs = [rows(count) for count in range(2, 202)]
    for x in inputs:
        function.check(x)
    before, objects = resident(), sys.getallocatedblocks()
    for x in inputs * 50:
        function(x)
    assert resident() - before < MIB and sys.getallocatedblocks() - objects < 1000
    assert len(function.graphs) == 1


def test_a_dropped_model_frees_packed_weights_and_workspace(compiled):
    function, x = compiled(lambda model, x: model(x)), rows(4096)

    def large():
        return nn.Sequential(nn.Linear(64, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 1))

    function(large(), x)
    model, before = large(), resident()
    function(model, x)
    assert resident() - before > 16 * MIB + 4096 * 2048 * 4
    del model
    assert resident() - before < 8 * MIB


def test_a_workspace_that_stays_far_too_large_is_given_up(compiled):
    function, small = compiled(network()), rows(2)
    function(small)
    before = resident()
    function(rows(1 << 16))
    assert resident() - before > 60 * MIB
    for _ in range(1002):
        function(small)
    assert resident() - before < 32 * MIB


def test_ctrl_c_before_a_fallback_is_a_keyboard_interrupt(compiled):
    def slow(x):
        for _ in range(4):
            x = torch.tanh(x @ x)
        return torch.special.airy_ai(x[:4])

    function, x = compiled(slow, fallback="warn"), torch.randn(1024, 1024) / 32
    with pytest.warns(DoccPerformanceWarning):
        expected = function(x)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)  # Of work, so during the products.
            function(x)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert torch.equal(function(x), expected)


def in_child(work):
    def guarded():
        signal.alarm(900)
        work()

    (child := multiprocessing.get_context("fork").Process(target=guarded)).start()
    child.join()
    return child.exitcode


def test_a_forked_child_runs_compiles_and_compares_with_eager(compiled, three_threads):
    function, x = compiled(network()), rows(1024)
    function.check(x)
    assert in_child(lambda: (function.check(x), compiled(lambda x: x.sin()).check(x))) == 0
    function.check(x)


def test_a_fork_while_another_thread_packs_weights(compiled):
    function, x, holding = compiled(model := network()), rows(8), threading.Event()
    function.check(x)
    model[0].weight.mul_(2)

    def pack():
        with weights._lock:
            holding.set()
            threading.Event().wait(0.3)

    threading.Thread(target=pack).start()
    holding.wait()
    assert in_child(lambda: function.check(x)) == 0


def test_data_loader_workers(compiled, three_threads):
    function, batches = compiled(model := network()), [rows(512) for _ in range(4)]
    function.check(batches[0])
    loader = DataLoader(
        batches, None, collate_fn=function, num_workers=2, multiprocessing_context="fork"
    )
    torch.testing.assert_close(list(loader), list(map(model, batches)))


def test_a_containers_quota_limits_the_threads(compiled, three_threads, monkeypatch):
    asked, run = [], Launcher.run
    monkeypatch.setattr(Launcher, "run", lambda *args: (asked.append(args[3]), run(*args))[1])
    monkeypatch.setattr(runner, "thread_limit", lambda: 2)
    compiled(network()).check(rows(8))
    assert asked == [2]


def outer(x):
    return x[:, None, None] * x[:, None] * x


@pytest.mark.parametrize("function", [outer, lambda x: outer(x).cumsum(0).amax()])
def test_outputs_and_workspaces_beyond_any_memory_are_refused(compiled, function):
    function = compiled(function, dynamic=True)
    for size in (2**16, 2**21 - 1):  # The second one's bytes overflow 64 bits.
        function.check(torch.ones(3))
        with pytest.raises(OutOfMemoryError, match="cannot allocate"):
            function(torch.ones(size))
    assert len(function.graphs) == 1
