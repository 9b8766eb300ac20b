"""State on a device, inputs by name only, and the quick way of repeated calls."""

import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from docc.cli import main
from docc.errors import InputError, OutOfRangeError
from docc.exporter import compile_bundle, write_folder
from docc.model import Entry, Model
from docc.ops import creation
from docc.plugins import find_target
from docc.runtime import GraphExecutor, instance
from docc.runtime.manifest import read_manifest
from docc.sdfg import Graph, Role


@pytest.fixture(scope="module")
def folder(log, tmp_path_factory):
    return log.export(tmp_path_factory.mktemp("log"), "openmp", "toy")


def append(user, value, check=0):
    return user(check=np.array([check]), value=np.float32([value]))[0].item()


@pytest.mark.parametrize("device", ["cpu", "toy:1"])
def test_sessions_run_at_once_and_each_keeps_its_own_state(folder, device):
    run = GraphExecutor(folder, device)

    def use(value):
        session = run.session()
        sums = [append(session, value), append(session.copy(), 5)]
        with pytest.raises(OutOfRangeError):
            append(session, 9, check=4)
        return [*sums, append(session, 1), session.entry("peek")([1])[1].item()]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, range(40))) == [[n, n + 5, n + 1, 2] for n in range(40)]


def test_state_needs_a_version_that_readers_without_state_refuse(folder):
    assert read_manifest(folder)["format_version"] == 2


def test_the_executors_own_state_moves_with_it(folder):
    run = GraphExecutor(folder)
    stays = run.session()
    assert [append(run.to(device), 1) for device in ("cpu", "toy", "toy:1", "cpu")] == [1, 2, 3, 4]
    assert append(stays, 7) == 7


@pytest.mark.parametrize("end_to_end", [False, True])
def test_a_benchmark_makes_more_calls_than_the_state_has_room_for(folder, end_to_end):
    run = GraphExecutor(folder)
    append(run, 1)
    assert run.benchmark(repeat=2, number=50, end_to_end=end_to_end).min > 0
    assert [append(run, 1) for _ in range(3)] == [2, 3, 4]
    with pytest.raises(OutOfRangeError):
        run.benchmark(end_to_end=end_to_end)


def test_a_pickle_holds_the_state_of_one_moment(folder, monkeypatch):
    run, take_over = GraphExecutor(folder), instance.from_c
    append(run, 1)

    def as_another_thread_would(tensor, *rest):
        if tensor.shape[0] == 4 and tensor.rank == 1 and run.entry("peek")([0])[1] < 4:
            append(run, 1)
        return take_over(tensor, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(instance, "from_c", as_another_thread_would)
        peek = pickle.loads(pickle.dumps(run)).entry("peek")
    assert sum(peek([at])[0] for at in range(4)) == peek([0])[1] < run.entry("peek")([0])[1]


def test_inputs_whose_order_could_mislead_need_their_names(folder, capsys):
    run, value, check = GraphExecutor(folder), np.float32([1]), np.array([0])
    run(value=value, check=check)
    for misuse in (
        lambda: run(value, check),
        lambda: run(value, check=check),
        lambda: run.session()(value, check),
        lambda: run.set_input(0, value),
    ):
        with pytest.raises(InputError, match='give the inputs by name: "value", "check"'):
            misuse()
    run.run(value=value * 2)
    assert run.get_output("sum") == 3
    main(["inspect", str(folder)])
    said = capsys.readouterr().out
    assert "forward, inputs by name only" in said and "state     places: float32[4]" in said


def test_repeated_calls_take_arrays_of_any_kind(affine, tmp_path):
    run, (x, pick) = GraphExecutor(affine.export(tmp_path, "openmp")), affine.inputs()
    fixed = np.broadcast_to(x * 2, x.shape)
    unaligned = np.frombuffer(b"\0" + (x * 3).tobytes(), np.float32, offset=1).reshape(x.shape)
    results = [run(given, pick)[0] for given in (x, x, fixed, unaligned, x)]
    assert [y[1, 7] for y in results] == [9.5, 9.5, 17.5, 25.5, 9.5]


def test_a_repeated_call_with_no_inputs_follows_the_model_to_its_device(toy, tmp_path):
    graph = Graph("counting")
    numbers = graph.store(creation.arange(graph, 3).field, Role.OUTPUT)
    model = Model([Entry("forward", graph.finish(), [], [("numbers", numbers)])])
    write_folder(tmp_path, compile_bundle(model, [find_target("openmp"), toy(None)])[0], {})
    run = GraphExecutor(tmp_path)
    run.set_output_type("dlpack")
    assert [run.to(device)()[0].device for device in ("cpu", "toy:1")] == ["cpu", "toy:1"]


def test_a_session_says_that_it_cannot_be_pickled(folder):
    run = GraphExecutor(folder)
    for part in (run.session(), run.entry("peek")):
        with pytest.raises(InputError, match="Pickle the GraphExecutor"):
            pickle.dumps(part)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_was_forked_during_a_call_never_hangs(folder):
    run, done = GraphExecutor(folder), threading.Event()
    peek = run.entry("peek")

    def keep_busy():
        while not done.is_set():
            peek(np.array([0]))

    (thread := threading.Thread(target=keep_busy)).start()
    try:
        for _ in range(20):
            if not (child := os.fork()):
                signal.alarm(60)
                try:
                    peek(np.array([0]))
                finally:
                    os._exit(append(run.session(), 3) != 3)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        thread.join()
