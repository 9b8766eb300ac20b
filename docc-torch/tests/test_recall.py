"""A graph that was traced once is not traced again, unless anything about it differs."""

import contextlib
import functools
import os
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.attention
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from docc.pytorch.capture import decomposing, torch_state


@pytest.fixture
def traced(monkeypatch, tmp_path):
    """Grows by one with each graph that goes through AOT autograd."""
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path))
    calls, decompose = [], decomposing.decompose
    monkeypatch.setattr(
        decomposing, "decompose", lambda *args: (calls.append(1), decompose(*args))[1]
    )
    return calls


def twice(compiled, function, first, second, dynamic=None):
    compiled(function, dynamic).check(*first)
    torch.compiler.reset()
    again = compiled(function, dynamic)
    again.check(*second)
    return again


RECALLED = {
    "layers": lambda x: F.max_pool2d(F.relu(F.layer_norm(x, x.shape[-1:])[None], True), 2),
    "constants": lambda x: x[:, :2] * torch.tensor([1.5, -0.0]) + torch.tensor(2.0),
    "views and numbers": lambda x: ((y := x + 1).t(), y[1:, ::2], x.shape[0] * 2),
    "formula": lambda x: F.interpolate(x[None], scale_factor=1.5),
    "branch": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
}


@pytest.mark.parametrize("name", RECALLED)
def test_the_second_time_needs_no_tracing(compiled, traced, name):
    # Each size keeps its parity, on which Dynamo 2.11 guards for a pooling.
    again = twice(compiled, RECALLED[name], [torch.randn(9, 8)], [torch.randn(7, 6)], dynamic=True)
    again.check(torch.randn(13, 10))
    assert len(traced) == 1
    assert [graph["cache_hit"] for graph in again.graphs] == [True]


def test_whatever_differs_is_traced(compiled, traced):
    x = torch.randn(3, 3)
    cases = [
        *((lambda x, k=k: x.abs() * k, x) for k in (0.0, -0.0, 0, False)),
        *((lambda x: x @ x, y) for y in (x, x.t(), x.double(), x._neg_view())),
        (lambda x: x @ x, torch.nn.Parameter(x)),
        (lambda x: x.sum(dim=0), x),
        (lambda x: x.sum(dim=1), x),
        (lambda x: F.max_pool1d(x, 2), x),
        (lambda x: F.adaptive_max_pool1d(x, 2), x),
    ]
    for function, argument in cases:
        torch.compiler.reset()
        compiled(function).check(argument)
    with torch.autocast("cpu"):
        compiled(lambda x: x @ x).check(x)
    assert len(traced) == len(cases) + 1


def test_the_conditions_of_tracing_become_guards_again(compiled, traced, monkeypatch):
    """Here a decomposition branches on a size, of which Dynamo's own graph shows nothing."""
    table = decomposing.decompositions() | {
        torch.ops.aten.tan.default: lambda x: x * 2 if x.shape[0] > 10 else x * 3
    }
    monkeypatch.setattr(decomposing, "decompositions", lambda: table)
    for sizes in [(5, 20, 6), (21, 7, 22), (8, 23)]:
        torch.compiler.reset()
        function = compiled(lambda x: x.tan(), dynamic=True)
        for size in sizes:
            assert function(torch.ones(size))[0] == (2 if size > 10 else 3)
        assert len(function.graphs) == 2
    assert len(traced) == 2


def attend(x):
    layer = torch.nn.MultiheadAttention(8, 2).eval()
    return lambda: layer(x, x, x, need_weights=False)[0]


@contextlib.contextmanager
def kernel_for(name, kernel, key):
    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.simplefilter("ignore")
        library.impl(name, kernel, key)
        yield


PLAIN_ATTENTION = F.scaled_dot_product_attention
OWN_CODE = {
    "function": lambda: mock.patch.object(
        F,
        "scaled_dot_product_attention",
        functools.wraps(PLAIN_ATTENTION)(lambda *a, **k: PLAIN_ATTENTION(*a, scale=3.0, **k)),
    ),
    "partial": lambda: mock.patch.object(
        F, "scaled_dot_product_attention", functools.partial(PLAIN_ATTENTION, scale=3.0)
    ),
    "method": lambda: mock.patch.object(
        torch.Tensor, "unflatten", lambda x, d, sizes: torch.unflatten(x * 2, d, sizes)
    ),
}


@pytest.mark.parametrize("name", OWN_CODE)
def test_a_patch_deep_inside_torch_neither_gets_nor_leaves_a_graph(compiled, traced, name):
    function = attend(torch.randn(5, 2, 8))
    for patch in (OWN_CODE[name], contextlib.nullcontext, OWN_CODE[name]):
        torch.compiler.reset()
        with patch():
            compiled(function).check()


CHANGES = {
    "another of torch's functions": lambda: mock.patch.object(F, "dropout", F.alpha_dropout),
    "a default": lambda: mock.patch.object(F.softmin, "__defaults__", (0, 3, None)),
    "a helper of decompositions": lambda: mock.patch.object(torch._refs, "erfc", lambda x: x),
    "a decomposition": lambda: mock.patch.dict(
        torch._decomp.decomposition_table, {torch.ops.aten.erfc.default: lambda x: x}
    ),
    "a kernel in Python": lambda: mock.patch.dict(
        torch.ops.aten.erfc.default.py_kernels, {torch._C.DispatchKey.Autograd: lambda x: x}
    ),
    "a kernel of the dispatcher": lambda: kernel_for(
        "special_erfc", lambda x: x, "CompositeImplicitAutograd"
    ),
    "a flag": lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    "a config": lambda: torch.fx.experimental._config.patch(backed_size_oblivious=True),
    "the environment": lambda: mock.patch.dict(os.environ, TORCH_LINEAR_FLATTEN_3D="1"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_torch_is_traced_again(compiled, traced, name):
    counts = []
    for change in (contextlib.nullcontext, CHANGES[name], contextlib.nullcontext):
        torch.compiler.reset()
        with change():
            compiled(lambda x: x.sin()).check(torch.ones(2))
        counts.append(len(traced))
    assert counts == [1, 2, 2]


@pytest.mark.parametrize("kind", [TorchFunctionMode, TorchDispatchMode])
def test_a_users_mode_is_not_described(kind):
    class Mode(kind):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

        __torch_dispatch__ = __torch_function__

    with Mode(), pytest.raises(torch_state.Foreign, match="mode"):
        list(torch_state.settings())


def test_a_damaged_entry_is_replaced(compiled, traced, tmp_path):
    x = torch.randn(3)
    compiled(lambda x: x + 1).check(x)
    (entry,) = tmp_path.rglob("traced.pickle")
    entry.write_bytes(entry.read_bytes()[:200])
    torch.compiler.reset()
    twice(compiled, lambda x: x + 1, [x], [x])
    assert len(traced) == 2


def test_a_users_function_is_traced_each_time(compiled):
    factors = []

    @torch.compiler.allow_in_graph
    def scale(x):
        return x * factors[-1]

    for factor in (2, 3):
        factors.append(factor)
        torch.compiler.reset()
        compiled(lambda x: scale(x)).check(torch.ones(2))


def test_later_graphs_learn_which_sizes_are_symbolic(compiled):
    for _ in range(2):
        torch.compiler.reset()
        first, second = compiled(lambda x: x.exp2(), dynamic=True), compiled(lambda x: x.cos())
        for size in (4, 5, 6):
            second.check(first(torch.randn(size)))
        assert len(second.graphs) == 1


SCRIPT = """
import sys
import torch

model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
options = {"on_compile": lambda graph: print(graph["cache_hit"])}
x = torch.randn(2, 3, 6, 6)
torch._dynamo.mark_dynamic(x, 0)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="docc", options=options)(x), model(x))
heavy = "docc.pytorch.lowerings", "docc.passes.pipeline", "docc.codegen.loops"
print(sum(name in sys.modules for name in heavy))
"""


def test_the_next_process_loads_nothing_that_traces_or_compiles():
    def run(seed):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)

    assert [run(seed).split() for seed in "12"] == [["False", "3"], ["True", "0"]]
