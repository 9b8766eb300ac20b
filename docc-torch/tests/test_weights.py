"""Packed weights follow the model."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import docc.pytorch
from docc.pytorch.run import weights
from docc.runtime.launcher import Launcher


def network():
    layers = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.Flatten(), nn.Linear(16 * 6 * 6, 32)
    return nn.Sequential(*layers).eval()


def image(batch=4):
    return torch.randn(batch, 8, 8, 8)


@pytest.fixture
def prepared(monkeypatch):
    """Grows by one with each call of `prepare`."""
    calls, prepare = [], Launcher.prepare
    monkeypatch.setattr(Launcher, "prepare", lambda *args: (calls.append(1), prepare(*args)))
    return calls


@pytest.fixture
def buffers(monkeypatch):
    """The packed buffers that are alive."""
    alive, make = weakref.WeakSet(), weights._Copy

    def noted(buffer, stamp):
        alive.add(buffer)
        return make(buffer, stamp)

    monkeypatch.setattr(weights, "_Copy", noted)
    return alive


def replace_data(model):
    model[0].weight.data = torch.randn_like(model[0].weight) / 8


def replace_parameter(model):
    model[3].weight = nn.Parameter(torch.randn_like(model[3].weight) / 24)


EDITS = [
    lambda model: model.load_state_dict(network().state_dict()),
    lambda model: model.load_state_dict(network().state_dict(), assign=True),
    lambda model: model[0].weight.data.mul_(2),
    lambda model: model[3].weight.data.add_(torch.randn(32, 1) @ torch.randn(1, 576) / 50),
    lambda model: model[1].running_var.data.fill_(3),
    lambda model: model[1].running_mean.add_(1),
    replace_data,
    replace_parameter,
]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_each_kind_of_edit_is_followed_without_compiling(compiled, context):
    with context():
        model = network()
        function = compiled(model)
        function.check(image())
        for edit in EDITS:
            edit(model)
            function.check(image(), rtol=1e-4, atol=1e-4)
    assert len(function.graphs) == 1


def test_a_counted_edit_of_one_element_is_followed(compiled):
    function = compiled(model := network())
    function.check(image())
    model[3].weight[17, 301] = 50
    function.check(image(), rtol=1e-4, atol=1e-4)


def test_frozen_weights_are_read_again_only_after_a_refresh(compiled, prepared):
    function = compiled(model := network(), frozen=True)
    function.check(image())
    model[3].weight[17, 301] = 50
    function(image())
    assert len(prepared) == 1
    docc.pytorch.refresh_weights()
    function.check(image(), rtol=1e-4, atol=1e-4)


def test_unchanged_weights_are_packed_once(compiled, prepared):
    function = compiled(network())
    for _ in range(3):
        function.check(image())
    assert len(prepared) == 1


def test_one_graph_serves_several_models(compiled, prepared):
    function, models = compiled(lambda model, x: model(x)), [network(), network()]
    for model in models * 3:
        function.check(model, image())
    assert (len(function.graphs), len(prepared)) == (1, 2)


def test_graphs_share_one_packed_copy(compiled, buffers):
    layer = nn.Linear(64, 96)
    first, second = compiled(lambda x: layer(x)), compiled(lambda x: layer(x).relu())
    x = torch.randn(16, 64)
    first.check(x)
    count = len(buffers)
    second.check(x)
    assert len(buffers) == count > 0

    layer.weight.mul_(2)
    first.check(x)
    assert len(buffers) == count
    second.check(x)


def test_packed_weights_are_freed_with_the_model(compiled, buffers):
    function, model = compiled(lambda model, x: model(x)), network()
    function.check(model, image())
    assert buffers
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None and not buffers
    function.check(network(), image())


@pytest.mark.parametrize("frozen", [False, True])
def test_a_weight_that_moves_leaves_no_packed_copy_behind(compiled, buffers, frozen):
    layer, x = nn.Linear(64, 96, bias=False), torch.randn(16, 64)
    first, second = compiled(layer, frozen=frozen), compiled(lambda x: -layer(x), frozen=frozen)
    storage, values, taken = layer.weight.untyped_storage(), layer.weight.clone(), []
    second.check(x)
    count = len(buffers)
    for _ in range(5):
        storage.resize_(0)
        taken.append(torch.empty_like(values))  # So that it comes back elsewhere.
        storage.resize_(values.nbytes)
        layer.weight.copy_(values)
        first.check(x)
    layer.share_memory()
    first.check(x)
    assert len(buffers) == count > 0


def test_a_frozen_weight_is_not_taken_for_one_that_lay_at_its_address(compiled):
    function, x = compiled(lambda layer, x: layer(x), frozen=True), torch.randn(16, 64)
    memory, layers = torch.empty(96, 64).numpy(), [nn.Linear(64, 96, bias=False) for _ in range(2)]
    for layer in layers:
        memory[:] = layer.weight.detach()
        layer.weight.data = torch.from_numpy(memory)
        function.check(layer, x)
        layer.share_memory()


def test_a_buffer_that_the_graph_changes_is_no_parameter(compiled):
    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", torch.randn(32, 32))

        def forward(self, x):
            y = x @ self.state
            self.state[5, 7] += 1
            return y

    model = Memory()
    twin, function = copy.deepcopy(model), compiled(model)
    for _ in range(3):
        x = torch.randn(8, 32)
        torch.testing.assert_close(function(x), twin(x))
    assert "parameter" not in function.graphs[0]["sdfg"]


def test_a_cache_at_a_static_address_is_no_parameter(compiled):
    with torch.inference_mode():
        cache, x = torch.randn(64, 64), torch.randn(8, 64)
        torch._dynamo.mark_static_address(cache)
        function = compiled(lambda x: x @ cache)
        function.check(x)
        cache[33, 21] = 9
        function.check(x)


def test_a_buffer_without_a_version_counter_is_read_on_every_call(compiled):
    class Memory(nn.Module):
        def forward(self, x):
            return x @ self.state

    with torch.inference_mode():
        model, x = Memory(), torch.randn(8, 64)
        model.register_buffer("state", torch.randn(64, 64))
        function = compiled(model)
        function.check(x)
        model.state[33, 21] = 9
        function.check(x)


def test_threads_see_the_old_weights_or_the_new(compiled):
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(16, 64)
    choices = [nn.Parameter(torch.randn(64, 64) / 8) for _ in range(2)]
    expected = [x @ weight.t() for weight in choices]
    function, finished = compiled(layer), threading.Event()
    layer.weight = choices[0]
    function(x)

    @torch.no_grad()
    def call(_):
        y = function(x)
        return any(torch.allclose(y, one, atol=1e-4) for one in expected)

    def swap():
        while not finished.wait(0.001):
            choices.reverse()
            layer._parameters["weight"] = choices[0]
            docc.pytorch.refresh_weights()

    with ThreadPoolExecutor(9) as pool:
        swapping = pool.submit(swap)
        try:
            assert all(pool.map(call, range(2000)))
        finally:
            finished.set()
        swapping.result()


def test_each_call_asks_for_the_thread_count(compiled, monkeypatch):
    asked, run, before = [], Launcher.run, torch.get_num_threads()
    monkeypatch.setattr(Launcher, "run", lambda *args: (asked.append(args[3]), run(*args)))
    monkeypatch.setenv("OMP_NUM_THREADS", "3")  # Lifts the limit that a container's quota sets.
    function = compiled(network())
    try:
        for count in (1, 3, 2):
            torch.set_num_threads(count)
            function.check(image())
    finally:
        torch.set_num_threads(before)
    assert asked == [1, 3, 2]
