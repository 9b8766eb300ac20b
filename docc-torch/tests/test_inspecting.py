import inspect
import json
import math
import re
import warnings
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import fx, nn

from docc.errors import DoccWarning, OptionError
from docc.pytorch import explain
from docc.pytorch.run.check import checked
from docc.report import Machine


@pytest.fixture
def known_rates(monkeypatch):
    """1 GFLOP/s and 1 GB/s, with nothing to measure."""
    monkeypatch.setattr(Machine, "peak", lambda *_: 1e9)
    monkeypatch.setattr(Machine, "bandwidth", lambda *_: 1e9)


class Net(nn.Module):
    def __init__(self, name="head"):
        super().__init__()
        self.layers = nn.Sequential(OrderedDict({name: nn.Linear(32, 16), "relu": nn.ReLU()}))

    def forward(self, x):
        return self.layers(x)


def test_the_example_in_the_docs(tmp_path, monkeypatch, capsys):
    page = Path(__file__).parents[2] / "docs" / "inspecting.md"
    monkeypatch.chdir(tmp_path)
    scope = {}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(snippet, scope)
    report, printed = scope["report"], capsys.readouterr().out
    (conv,) = (kernel for kernel in report.kernels if kernel.algorithm.startswith("conv"))
    assert conv.modules == ["conv", "norm", "relu"]
    assert conv.writes[0].layout == "channels last"
    assert conv.seconds > 0 and 0 < conv.floor.seconds < math.inf
    assert f" {conv.name}(" in conv.source.splitlines()[0]
    assert conv.algorithm in printed and "GB/s from memory" in printed
    assert conv.name in Path("report.html").read_text("utf-8")
    assert "docc::graph" in printed and "docc::prepare" in printed


def test_work_floors_and_places(known_rates):
    (graph,) = explain(Net(), x=torch.randn(8, 32), runs=1).graphs
    (kernel,) = graph.kernels
    assert kernel.flops == 2 * 8 * 32 * 16 + 2 * 8 * 16
    assert kernel.bytes == 4 * (8 * 32 + 32 * 16 + 16 + 8 * 16)
    assert kernel.floor.seconds == pytest.approx(kernel.flops / 1e9)
    assert kernel.floor.memory == pytest.approx(kernel.bytes / 1e9)
    assert kernel.lines == [f"test_inspecting.py:{inspect.getsourcelines(Net.forward)[1] + 1}"]
    assert graph.weight_bytes == 4 * (32 * 16 + 16)


def test_equal_graphs_keep_their_own_names(known_rates, tmp_path, monkeypatch):
    x = torch.randn(8, 32)
    monkeypatch.chdir(tmp_path)
    for name in ("first", "<b>second"):
        torch.compiler.reset()
        model = torch.compile(Net(name), backend="docc")
        model(x)
        (kernel,) = explain(model, x, runs=1).kernels
        assert kernel.modules == [f"layers.{name}", "layers.relu"]
        with monkeypatch.context() as patch:
            patch.setenv("DOCC_DEBUG", "dump")
            model(x)
        (dump,) = tmp_path.glob("docc-dump/*/00-imported.json")
        assert json.loads(dump.read_text())["nodes"][0]["origin"][0]["module"] == f"layers.{name}"


def test_fallbacks_breaks_and_graphs_that_run_twice(known_rates):
    def part(x):
        y = torch.linalg.pinv(x + 1).contiguous()
        torch._dynamo.graph_break()
        return y * 3

    report = explain(lambda x: part(part(x)), torch.eye(3), runs=1)
    assert [graph.calls for graph in report.graphs] == [2, 2]
    first, second = report.graphs
    fallback = next(kernel for kernel in first.kernels if kernel.fallback)
    assert "linalg_pinv" in fallback.name and fallback.seconds > 0 and fallback.floor is None
    assert "graph_break" in first.notes[0] and "test_inspecting.py" in first.notes[0]
    assert [kernel.flops for kernel in second.kernels] == [2 * 9]
    assert fallback.fallback in repr(report) and fallback.name in report.html()


def test_control_flow_has_times_but_no_floors(known_rates):
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    report = explain(function, torch.ones(4096), runs=1)
    taken, skipped = (kernel for kernel in report.kernels if kernel.floor is None)
    assert [k.origins[0].operator for k in (taken, skipped)] == [
        "aten.sin.default",
        "aten.cos.default",
    ]
    assert taken.seconds > 0 == skipped.seconds
    outside = [kernel for kernel in report.kernels if kernel.floor]
    given = {*report.graphs[0].inputs, *(array for kernel in outside for array in kernel.writes)}
    assert taken.reads[0] in given and taken.writes == skipped.writes


def test_work_is_counted_for_the_sizes_given(known_rates):
    for rows in (5, 50):
        x = torch.ones(rows, 3)
        torch._dynamo.mark_dynamic(x, 0)
        (kernel,) = explain(lambda x: x + 1, x, runs=1).kernels
        assert (kernel.flops, kernel.writes[0].shape) == (3 * rows, (rows, 3))


def test_explain_names_what_is_wrong():
    with pytest.raises(OptionError, match="a module or a function, not Tensor"):
        explain(torch.ones(1))
    with pytest.raises(OptionError, match="runs must be"):
        explain(Net(), torch.ones(32), runs=0)
    assert "No graph reached docc" in repr(explain(lambda: 1, runs=1))


def test_check_runs_once_and_changes_nothing(monkeypatch, caplog):
    def function(x):
        return x.add_(1) + torch.rand(3)

    monkeypatch.setenv("DOCC_DEBUG", "check")
    compiled, results = torch.compile(function, backend="docc"), []
    for each in (function, compiled):
        torch.manual_seed(0)
        x = torch.zeros(3)
        with warnings.catch_warnings(record=True) as caught:
            results.append([each(x), each(x), x])
    assert not [w for w in caught if "differs" in str(w.message)]
    torch.testing.assert_close(*results)
    assert caplog.text.count("agrees with eager mode") == 1


@pytest.mark.parametrize(
    ("values", "wrong", "message"),
    [
        (
            [1.0, 100.0],
            lambda x: x + torch.tensor([0.125, 0]),
            r"0 has 1.125 at \[0\] instead of 1.0",
        ),
        ([1.0, 2.0], lambda x: x * torch.tensor([1, math.nan]), r"has nan at \[1\]"),
        ([math.inf, 2.0], lambda x: x.clamp(max=9), "has 9.0 .* instead of inf"),
        ([0.0, 0.0], lambda x: x + 1e-9, "instead of 0.0"),
        ([2**60, 1], lambda x: x | 1, f"instead of {2**60}"),
        ([1.0, 2.0], lambda x: x.double(), r"is torch.float64\[2\] instead of torch.float32"),
        ([1.0, 2.0], lambda x: x.add_(1) - 1, "the input x has 2.0"),
    ],
)
def test_check_says_what_differs(values, wrong, message):
    with pytest.warns(DoccWarning, match=f"graph 7 differs from eager mode: .*{message}"):
        checked("graph 7", fx.symbolic_trace(lambda x: x.clone()), wrong)(torch.tensor(values))


def test_check_allows_rounding_and_equal_nans(caplog):
    x = torch.tensor([math.nan, -math.inf, 1e-9, 1.0])
    checked("graph", fx.symbolic_trace(lambda x: x.clone()), lambda x: x + 1e-6)(x)
    assert "agrees with eager mode: the error is 1e-06" in caplog.text
