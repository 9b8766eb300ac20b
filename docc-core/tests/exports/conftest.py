"""One small model, exported for the CPU and for a pretend device with memory of its own.

With every weight equal to k and every element of x equal to 1, each element of y is 9 k + 0.5.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from docc.compiler.toolchain import Unit
from docc.exporter import Extras, compile_bundle, write_folder
from docc.model import Dimension, Entry, Model, Weight
from docc.ops import Tensor, creation, indexing, products, reductions, scattering, views
from docc.plugins import find_target
from docc.sdfg import Graph, Role
from docc.sdfg.dtypes import dtype_named, float32, int64
from docc.sdfg.symbolic import symbol
from docc_target_openmp.target import Sequential


class Toy(Sequential):
    name = device = "toy"

    def build(self, module, library, linked):
        device = Unit(Path(__file__).with_name("toy_device.c").read_text(), ("-O0",))
        return super().build(module, library, [*linked, device])


class Affine:
    alias = 'b"\\é😀 */ %n\n'

    def model(self):
        rows = symbol("s0", hint=3)
        graph = Graph("affine", [rows])
        x, pick = (
            graph.declare(float32, (rows, 8), Role.INPUT),
            graph.declare(int64, (1,), Role.INPUT),
        )
        w, bias, half = (graph.declare(float32, n, Role.PARAMETER) for n in [(8, 8), (8,), ()])
        tensors = [Tensor(graph, c.field) for c in (x, pick, w, bias, half)]
        y = products.linear(tensors[0], tensors[2]) + tensors[3] + tensors[4]
        outputs = [("y", y), ("row", indexing.index_select(y, 0, tensors[1]))]
        outputs = [(name, graph.store(value.field, Role.OUTPUT)) for name, value in outputs]
        weights = [
            Weight(("w",), float32, (8, 8)),
            Weight(("bias", self.alias), float32, (8,)),
            Weight(("half",), float32, (), optional=True),
        ]
        inputs, held = [("x", x), ("pick", pick)], {w.name: 0, bias.name: 1, half.name: 2}
        dimensions = {rows: Dimension("rows", 0, 0)}
        return Model([Entry("forward", graph.finish(), inputs, outputs, held, dimensions)], weights)

    def export(self, folder, *targets):
        bundle, _ = compile_bundle(self.model(), _targets(targets))
        write_folder(folder, bundle, {**self.weights(1), "half": np.float32(0.5)})
        return folder

    @staticmethod
    def weights(k):
        return {"w": np.full((8, 8), k, np.float32), "bias": np.full(8, k, np.float32)}

    @staticmethod
    def inputs(rows=2):
        return np.ones((rows, 8), np.float32), np.array([0])


class Log:
    """A model with state. `forward` appends `value * gain` to four places, and gives their sum.

    It then looks up the place `check`, which may fail. `peek` gives a place, and the count.
    """

    def entry(self, name, compute):
        graph = Graph(name)
        held = [graph.declare(float32, (4,), Role.INPUT), graph.declare(int64, (1,), Role.INPUT)]
        held.append(graph.declare(float32, (1,), Role.PARAMETER))
        inputs = []

        def given(name, dtype):
            inputs.append((name, graph.declare(dtype, (1,), Role.INPUT)))
            return Tensor(graph, inputs[-1][1].field)

        results, new_state = compute(given, *(Tensor(graph, x.field) for x in held))
        outputs = [(name, graph.store(x.field, Role.OUTPUT)) for name, x in results.items()]
        weights = {container.name: n for n, container in enumerate(held)}
        for n, value in enumerate(new_state):
            new = graph.store(value.field, Role.OUTPUT)
            graph.containers[new.name], weights[new.name] = replace(new, reuses=held[n].name), n
        return Entry(name, graph.finish(), inputs, outputs, weights, by_name_only=name == "forward")

    def export(self, folder, *targets):
        def forward(given, places, count, gain):
            places = scattering.index_update(places, 0, count, given("value", float32) * gain)
            found = indexing.index_select(places, 0, given("check", int64))
            return {"sum": reductions.total(places) + found * 0}, (places, count + 1)

        def peek(given, places, count, gain):
            return {
                "value": indexing.index_select(places, 0, given("at", int64)),
                "count": count,
            }, ()

        values = {"places": np.zeros(4, "f4"), "count": np.zeros(1, "i8"), "gain": np.ones(1, "f4")}
        weights = [
            Weight((k,), dtype_named(x.dtype.name), x.shape, k != "gain") for k, x in values.items()
        ]
        model = Model([self.entry("forward", forward), self.entry("peek", peek)], weights)
        write_folder(folder, compile_bundle(model, _targets(targets))[0], values)
        return folder


class Chain:
    """A language model of 77 tokens. Its logits are the row of `table` at the sum of those so far.

    In row r the likeliest token is r + 1. It holds 3,000 tokens, and stops at 0 and at 71.
    """

    size, max_length, stop_tokens = 77, 3000, (0, 71)

    def table(self):
        noise = np.random.default_rng(0).uniform(-2, 2, (self.size, self.size))
        return (noise + 4.5 * np.roll(np.eye(self.size), 1, 1)).astype("f4")

    def export(self, folder, *targets):
        n = symbol("s0", hint=3)
        graph = Graph("chain", [n])
        given = graph.declare(int64, (1, n), Role.INPUT)
        held = [graph.declare(int64, (length,), Role.INPUT) for length in (self.max_length, 1)]
        held.append(graph.declare(float32, (self.size, self.size), Role.PARAMETER))
        ids, seen, count, table = (Tensor(graph, x.field) for x in (given, *held))
        known = creation.arange(graph, self.size)
        ids = indexing.index_select(known, 0, views.reshape(ids, [n]))
        seen = scattering.index_update(seen, 0, count + creation.arange(graph, n), ids)
        row = reductions.total(seen, keepdim=True) % self.size
        logits = graph.store(indexing.index_select(table, 0, row).field, Role.OUTPUT)
        weights = {container.name: k for k, container in enumerate(held)}
        for k, value in enumerate((seen, count + n)):
            new = graph.store(value.field, Role.OUTPUT)
            graph.containers[new.name], weights[new.name] = replace(new, reuses=held[k].name), k
        sides = [("ids", given)], [("logits", logits)]
        entry = Entry("forward", graph.finish(), *sides, weights, {n: Dimension("n", 0, 1)})

        values = {"seen": np.zeros(self.max_length, "i8"), "count": np.zeros(1, "i8")}
        values["table"] = self.table()
        weights = [
            Weight((k,), dtype_named(x.dtype.name), x.shape, k != "table")
            for k, x in values.items()
        ]
        bundle, _ = compile_bundle(Model([entry], weights), _targets(targets))
        settings = {"max_length": self.max_length, "stop_tokens": self.stop_tokens}
        write_folder(folder, bundle, values, Extras(settings={"generator": settings}))
        return folder


def _targets(names):
    return [Toy(None) if name == "toy" else find_target(name) for name in names]


@pytest.fixture(scope="session")
def log():
    return Log()


@pytest.fixture(scope="session")
def chain():
    return Chain()


@pytest.fixture(scope="package", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def affine():
    return Affine()


@pytest.fixture(scope="package")
def folder(affine, tmp_path_factory):
    """Tests that damage it take `copy`."""
    odd = tmp_path_factory.mktemp("affine") / 'it\'s "a" modèl; $(x) %s'
    return affine.export(odd, "openmp", "toy")


@pytest.fixture
def copy(folder, tmp_path):
    return Path(shutil.copytree(folder, tmp_path / "copy"))


@pytest.fixture(scope="session")
def toy():
    return Toy
