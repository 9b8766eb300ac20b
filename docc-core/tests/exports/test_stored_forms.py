"""What an export holds in place of its weights: rounded forms, and nothing for zeros."""

import mmap
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from docc.compiler import Options, round_ahead
from docc.errors import FormatError, InputError
from docc.exporter import compile_bundle, round_weights, write_folder
from docc.model import Entry, Model, Weight
from docc.ops import Tensor, indexing, products, scattering
from docc.plugins import find_target
from docc.runtime import GraphExecutor
from docc.sdfg import Graph, Role
from docc.sdfg.dtypes import float32, int64

SIZE, INT8 = 64, Options(quantize="int8")
WEIGHTS = [
    Weight(("w", "tied"), float32, (SIZE, SIZE)),
    Weight(("gain",), float32, (SIZE,)),
    Weight(("bias",), float32, (SIZE,)),
]
X = np.random.default_rng(0).standard_normal((3, SIZE), np.float32)


def entry(name, rows, compute):
    graph = Graph(name)
    x = graph.declare(float32, (rows, SIZE), Role.INPUT)
    held = [graph.declare(float32, weight.shape, Role.PARAMETER) for weight in WEIGHTS]
    y = graph.store(compute(*(Tensor(graph, c.field) for c in (x, *held))).field, Role.OUTPUT)
    numbers = {container.name: number for number, container in enumerate(held)}
    return Entry(name, graph.finish(), [("x", x)], [("y", y)], numbers)


def layer(x, w, gain, bias):
    """The gain goes into the integers, and calls read it too."""
    return products.linear(x, w, bias) * gain


def model(other=layer):
    return Model([entry("forward", 3, layer), entry("one", 1, other)], WEIGHTS)


def floats(seed):
    random = np.random.default_rng(seed)
    return {w.names[0]: random.standard_normal(w.shape, np.float32) for w in WEIGHTS}


def is_close(got, values):
    wanted = (X @ values["w"].T + values["bias"]) * values["gain"]
    return 1e-3 < np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < 0.02


@pytest.fixture(scope="module")
def folders(tmp_path_factory, toy):
    def export(seed):
        rounded, values = round_weights(model(), floats(seed), INT8)
        bundle, _ = compile_bundle(rounded, [find_target("openmp"), toy(None)], INT8)
        write_folder(folder := tmp_path_factory.mktemp("rounded"), bundle, values)
        return folder

    return export(1), export(2)


@pytest.mark.parametrize("device", ["cpu", "toy"])
def test_new_weights_come_as_floats_or_rounded(folders, device):
    run, other = (GraphExecutor(folder, device) for folder in folders)
    assert is_close(run(X)[0], floats(1)) and is_close(other(X)[0], floats(2))
    first = run(X)[0]

    run.load_params(safetensors.numpy.save(floats(2)))
    np.testing.assert_equal(run.params, other.params)
    np.testing.assert_array_equal(run(X)[0], other(X)[0])

    run.load_params(folders[0] / "weights.safetensors")
    np.testing.assert_array_equal(run(X)[0], first)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(run))(X)[0], first)
    assert is_close(run.to("toy" if device == "cpu" else "cpu")(X)[0], floats(1))


def test_all_entries_share_one_rounded_form(folders):
    stored = safetensors.numpy.load_file(folders[0] / "weights.safetensors")
    large = [(name.rpartition(".")[0], x.dtype) for name, x in stored.items() if x.size > SIZE]
    assert large == [("w.int8", np.int8)]
    assert sum(x.nbytes for x in stored.values()) == SIZE * SIZE + 3 * 4 * SIZE


def test_floats_replace_what_was_made_of_them_or_are_refused(folders):
    run, new = GraphExecutor(folders[0]), floats(2)
    with pytest.raises(InputError, match=r'expected the weight "w", .* missing\. It is needed'):
        run.load_params({**run.params, "gain": new["gain"]})
    with pytest.raises(FormatError, match='expected the weight "w"'):
        run.load_params(safetensors.numpy.save({"gain": new["gain"], "bias": new["bias"]}))
    with pytest.raises(InputError, match='"w" and "tied" are one weight'):
        run.load_params({**new, "tied": -new["w"]})
    assert is_close(run(X)[0], floats(1))

    run.load_params({**run.params, "tied": new["w"]})
    assert is_close(run(X)[0], {**floats(1), "w": new["w"]})


def test_floats_that_an_entry_needs_stay_the_only_form():
    reading = model(lambda x, w, gain, bias: x + w)
    assert round_ahead(reading, INT8) is reading


def test_forms_that_were_rounded_otherwise_have_other_names():
    def names(options):
        return {w.names[0] for w in round_ahead(model(), options).weights if w.shape[1:]}

    assert names(INT8).isdisjoint(names(replace(INT8, math="strict")))


@pytest.mark.parametrize("device", ["cpu", "toy"])
def test_state_that_starts_as_zeros_is_stored_as_nothing(log, tmp_path, device):
    def first_sum():
        return run.session()(value=np.ones(1, "f4"), check=np.zeros(1, "i8"))[0]

    file = log.export(tmp_path / "log", "openmp", "toy") / "weights.safetensors"
    stored = safetensors.numpy.load_file(file)
    assert {name: x.size for name, x in stored.items()} == {"places": 0, "count": 0, "gain": 1}
    run = GraphExecutor(tmp_path / "log", device)
    assert run.params["places"].tolist() == [0] * 4 and first_sum() == 1

    run.load_params({**run.params, "places": np.array([0, 0, 0, 5], "f4")})
    run.load_params({"gain": stored["gain"]})
    assert first_sum() == 6
    run.load_params(file)
    run.load_params({"gain": 2 * stored["gain"]})
    assert first_sum() == 2
    with pytest.raises(InputError, match=r'"gain": expected float32\[1\], but got float32\[0\]'):
        run.load_params({"gain": np.zeros(0, "f4")})


def test_state_that_starts_as_zeros_takes_memory_where_it_is_written(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    graph, sizes = Graph("caches"), {"small": 2**18 + 3, "large": 2**24}
    at, weights, outputs = graph.declare(int64, (2,), Role.INPUT), {}, []
    for number, (name, size) in enumerate(sizes.items()):
        old, places = graph.declare(float32, (size,), Role.INPUT), Tensor(graph, at.field)
        cache = scattering.index_update(Tensor(graph, old.field), 0, places, 1.0, "add")
        new = graph.store(cache.field, Role.OUTPUT)
        graph.containers[new.name] = replace(new, reuses=old.name)
        weights |= {old.name: number, new.name: number}
        outputs.append((name, graph.store(indexing.embedding(cache, places).field, Role.OUTPUT)))
    caches = Model(
        [Entry("forward", graph.finish(), [("at", at)], outputs, weights)],
        [Weight((name,), float32, (size,), True) for name, size in sizes.items()],
    )
    zeros = {name: np.zeros(size, "f4") for name, size in sizes.items()}
    write_folder(tmp_path / "m", compile_bundle(caches, [find_target("openmp")])[0], zeros)

    before, run = resident(), GraphExecutor(tmp_path / "m")
    for _ in range(2):  # The second sessions get memory that the first have written.
        sessions = [run.session() for _ in range(16)]
        for session in sessions:
            for places in ([0, 2**18 + 2], [5000, 2**17]):
                assert np.array(session(np.array(places))).tolist() == [[1, 1], [1, 1]]
        assert resident() - before < 8 << 20
        del sessions, session
