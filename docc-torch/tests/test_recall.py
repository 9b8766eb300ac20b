"""A graph that was traced once is not traced again, unless anything about it differs."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from docc.pytorch import tracing


@pytest.fixture
def traced(monkeypatch, tmp_path):
    """Grows by one with each graph that goes through AOT autograd."""
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path))
    calls, decompose = [], tracing._decompose
    monkeypatch.setattr(tracing, "_decompose", lambda *args: (calls.append(1), decompose(*args))[1])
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
    table = tracing.decompositions() | {
        torch.ops.aten.tan.default: lambda x: x * 2 if x.shape[0] > 10 else x * 3
    }
    monkeypatch.setattr(tracing, "decompositions", lambda: table)
    for sizes in [(5, 20, 6), (21, 7, 22), (8, 23)]:
        torch.compiler.reset()
        function = compiled(lambda x: x.tan(), dynamic=True)
        for size in sizes:
            assert function(torch.ones(size))[0] == (2 if size > 10 else 3)
        assert len(function.graphs) == 2
    assert len(traced) == 2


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
import torch
from docc.pytorch import tracing

decompose = tracing._decompose
tracing._decompose = lambda *args: (print("traced"), decompose(*args))[1]
model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
options = {"on_compile": lambda graph: print(graph["cache_hit"])}
x = torch.randn(2, 3, 6, 6)
torch._dynamo.mark_dynamic(x, 0)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="docc", options=options)(x), model(x))
"""


def test_the_next_process_neither_traces_nor_compiles():
    def run(seed):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)

    assert [run(seed).split() for seed in "12"] == [["traced", "False"], ["True"]]
