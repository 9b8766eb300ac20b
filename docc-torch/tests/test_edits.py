"""The very next call sees an edit of one weight, by any route. Unchanged weights cost nothing."""

import ctypes

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import docc.pytorch
from docc.pytorch.run import changes

X = torch.linspace(-1, 1, 4 * 96).view(4, 96)


def own(layer, folder):
    pass


def flat(layer, folder):
    layer.flat = nn.utils.parameters_to_vector(layer.parameters())
    nn.utils.vector_to_parameters(layer.flat, layer.parameters())


def from_safetensors(layer, folder):
    safetensors.torch.save_file(layer.state_dict(), folder / "file")
    layer.load_state_dict(safetensors.torch.load_file(folder / "file"), assign=True)


def from_a_mapped_checkpoint(layer, folder):
    torch.save(layer.state_dict(), folder / "file")
    layer.load_state_dict(torch.load(folder / "file", mmap=True), assign=True)


def in_shared_memory(layer, folder):
    layer.share_memory()


def from_numpy(layer, folder):
    layer.weight = nn.Parameter(torch.from_numpy(layer.weight.detach().numpy().copy()))


WATCHED = [own, flat, from_safetensors, from_a_mapped_checkpoint]
ALIASES = {
    "parameter": lambda weight: weight,
    "data": lambda weight: weight.data,
    "view": lambda weight: weight.t().t(),
    "numpy": lambda weight: weight.detach().numpy(),
    "dlpack": lambda weight: np.from_dlpack(weight.detach()),
    "dlpack tensor": lambda weight: torch.from_dlpack(weight.requires_grad_(False)),
}


@pytest.fixture
def hashed(monkeypatch):
    """The length of each span of memory that has been hashed."""
    lengths, digest = [], changes.xxhash.xxh3_128_digest
    noted = lambda content: lengths.append(len(content)) or digest(content)  # noqa: E731
    monkeypatch.setattr(changes.xxhash, "xxh3_128_digest", noted)
    return lengths


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("place", [*WATCHED, in_shared_memory, from_numpy])
def test_an_alias_from_before_or_after_the_first_call(compiled, tmp_path, place, context):
    function = compiled(lambda layer, x: layer(x))
    for number, alias_of in enumerate([*ALIASES.values()] * 2):
        (folder := tmp_path / str(number)).mkdir()
        with context():
            place(layer := nn.Linear(96, 96), folder)
            if number < len(ALIASES):
                function.check(layer, X)
            alias = alias_of(layer.weight)
            for step in range(2):
                function.check(layer, X)
                alias[41, 50 + step] = 3
                assert layer.weight[41, 50 + step] == 3
                function.check(layer, X)


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_a_file_that_numpy_has_mapped_stays_shared_with_it(compiled, tmp_path, mode):
    np.zeros((96, 96), np.float32).tofile(tmp_path / "file")
    array, layer = np.memmap(tmp_path / "file", np.float32, mode, shape=(96, 96)), nn.Linear(96, 96)
    layer.weight = nn.Parameter(torch.from_numpy(array))
    (function := compiled(layer)).check(X)
    array[41, 50] = 3
    assert layer.weight[41, 50] == 3
    function.check(X)


@pytest.mark.parametrize("name", ["Adam", "SGD", "Adagrad"])
def test_a_fused_optimiser(compiled, hashed, name):
    function = compiled(layer := nn.Linear(96, 96))
    optimiser = getattr(torch.optim, name)(layer.parameters(), lr=0.5, fused=True)
    for row in range(3):
        with torch.enable_grad():
            (loss := layer.weight[row].sum()).backward()
        optimiser.step()
        function.check(X, rtol=1e-4, atol=1e-4)
        hashed.clear()
        function(X)
        assert not hashed and loss.grad_fn


def test_each_graph_learns_of_an_edit_that_another_has_seen_first(compiled):
    layer = nn.Linear(96, 96)
    first, second = compiled(lambda x: layer(x)), compiled(lambda x: layer(x).relu())
    for step in range(3):
        layer.weight.data[41, step] = 3
        first.check(X)
        second.check(X)


@pytest.mark.parametrize("place", WATCHED)
def test_unchanged_weights_are_not_read(compiled, hashed, tmp_path, place):
    place(layer := nn.Linear(96, 96), tmp_path)
    function = compiled(layer)
    state = layer.state_dict()
    function.check(X)
    layer.weight.data[41, 50] = 3
    function.check(X)
    hashed.clear()
    for _ in range(3):
        function.check(X)
    assert not hashed and state["weight"][41, 50] == 3


def test_the_speed_returns_when_an_array_is_gone(compiled, hashed):
    function = compiled(layer := nn.Linear(96, 96))
    array = layer.weight.detach().numpy()
    function(X), function(X)
    assert hashed.count(array.nbytes) == 2
    del array
    function(X)
    hashed.clear()
    function.check(X)
    assert not hashed


def test_a_weight_whose_storage_is_freed_and_brought_back(compiled):
    function = compiled(layer := nn.Linear(96, 96))
    for _ in range(2):
        function.check(X)
        storage, values = layer.weight.untyped_storage(), torch.randn(96, 96) / 10
        storage.resize_(0), storage.resize_(values.nbytes)
        layer.weight.copy_(values)


def test_memory_stays_valid_if_another_thread_writes_while_it_is_marked(compiled, monkeypatch):
    function, clone = compiled(layer := nn.Linear(96, 96, bias=False)), torch._lazy_clone
    first, values = changes.address(layer.weight), layer.weight.numpy(force=True).tobytes()

    def interrupted(tensor):
        twin = clone(tensor)
        layer.weight[41, 50] = 3
        return twin

    with monkeypatch.context() as patch:
        patch.setattr(torch, "_lazy_clone", interrupted)
        torch.testing.assert_close(function(X), layer(X))
    former = changes._watches[layer.weight.untyped_storage()].former
    assert former.data_ptr() == first != changes.address(layer.weight)
    assert ctypes.string_at(first, len(values)) == values
    layer.weight.data[41, 51] = 3
    function.check(X)


def test_explain_names_weights_that_each_call_reads():
    layer = nn.Linear(96, 96)
    assert "in full" not in repr(docc.pytorch.explain(layer, X, runs=1))
    said = repr(docc.pytorch.explain(layer.share_memory(), X, runs=1))
    assert "of weights in full, since their memory is shared" in said and "frozen" in said
