"""Registration, options and errors."""

import subprocess
import sys

import pytest
import torch

from docc.errors import DoccWarning, OptionError, TargetError, UnsupportedError


def failure(function, *args):
    """The error behind the one in which Dynamo wraps it."""
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
        function(*args)
    return caught.value.inner_exception


NO_ENTRY_POINT = "torch._dynamo.backends.registry._discover_entrypoint_backends = lambda: None"


@pytest.mark.parametrize(
    "preamble",
    ["", "import docc.pytorch", f"{NO_ENTRY_POINT}; import docc.pytorch"],
    ids=["entry point", "both", "import"],
)
def test_registration(preamble):
    lookup = "print(torch._dynamo.lookup_backend('docc').__module__)"
    script = f"import torch._dynamo\n{preamble}\n{lookup}\nimport docc.pytorch"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == "docc.pytorch.backend"


@pytest.mark.parametrize("target", ["openmp", "sequential", "none"])
def test_targets(compiled, target):
    function = compiled(torch.nn.Linear(5, 3), target=target)
    function.check(torch.randn(2, 5))
    assert function.graphs[0]["target"] in (target, "sequential")


def test_what_on_compile_is_told(compiled):
    first, second = compiled(lambda x: x.sin() * 1.25), compiled(lambda y: y.sin() * 1.25)
    for function in (first, second, second):
        function.check(torch.randn(11))
    (report,), (again,) = first.graphs, second.graphs
    assert list(report) == [
        *("name", "target", "device_resident", "sdfg", "source"),
        *("kernels", "fallbacks", "cache_hit", "seconds"),
    ]
    assert (report["target"], report["device_resident"], report["fallbacks"]) == (
        "openmp",
        True,
        [],
    )
    assert "sin(" in report["sdfg"] and "docc_run" in report["source"]
    assert len(report["kernels"]) == 1 and report["seconds"] > 0
    assert (report["cache_hit"], again["cache_hit"]) == (False, True)
    assert report["name"] != again["name"]


def test_an_unknown_option_warns_with_the_nearest(compiled):
    with pytest.warns(DoccWarning, match="'taget'. Did you mean 'target'"):
        compiled(lambda x: x + 1, taget="sequential").check(torch.randn(2))


def test_a_mode_warns():
    with pytest.warns(DoccWarning, match="max-autotune"):
        torch.compile(lambda x: x + 1, backend="docc", mode="max-autotune")(torch.randn(2))


@pytest.mark.parametrize(
    ("name", "value"),
    [("fallback", "ignore"), ("math", "quick"), ("tune", "yes"), ("on_compile", 3), ("target", 3)],
)
def test_a_bad_value_is_named(compiled, name, value):
    error = failure(compiled(lambda x: x + 1, **{name: value}), torch.randn(2))
    assert isinstance(error, OptionError)
    assert name in str(error) and repr(value) in str(error)


def test_an_unknown_target_lists_the_installed_ones(compiled):
    error = failure(compiled(lambda x: x + 1, target="abacus"), torch.randn(2))
    assert isinstance(error, TargetError)
    assert "abacus" in str(error) and "openmp" in str(error)


@pytest.mark.parametrize("options", [{}, {"target": "openmp"}], ids=["default", "openmp"])
def test_tensors_on_another_device(compiled, options):
    error = failure(compiled(lambda x: x + 1, **options), torch.empty(2, device="meta"))
    assert isinstance(error, TargetError)
    assert "meta" in str(error)


def test_tensors_on_two_devices(compiled):
    function = compiled(lambda a, b: (a + 1, b + 1))
    error = failure(function, torch.ones(2), torch.empty(2, device="meta"))
    assert isinstance(error, TargetError)
    assert "cpu and meta" in str(error)


@pytest.mark.parametrize("finish", [torch.relu, torch.t], ids=["tensor", "view"])
def test_gradients_are_refused(compiled, finish):
    layer = torch.nn.Linear(2, 2)
    with torch.enable_grad():
        error = failure(compiled(lambda x: finish(layer(x))), torch.randn(3, 2))
    assert isinstance(error, UnsupportedError)
    assert "torch.no_grad()" in str(error) and "torch.inference_mode()" in str(error)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_either_context_works_outside_or_inside(compiled, context):
    layer, x = torch.nn.Linear(2, 2), torch.randn(3, 2)
    with torch.enable_grad():
        with context():
            compiled(layer).check(x)
        if context is torch.inference_mode and torch.__version__ < "2.13":
            pytest.skip("this AOT autograd cannot trace into inference mode, for any backend")
        assert not compiled(context()(lambda x: layer(x)), fullgraph=False).check(x).requires_grad


def test_frozen_weights_need_no_context(compiled):
    with torch.enable_grad():
        compiled(torch.nn.Linear(2, 2).requires_grad_(False)).check(torch.randn(3, 2))


def test_a_graph_break(compiled):
    def function(x):
        y = x.t() * 2
        return y + 1 if y.sum() > 0 else y - 1

    function = compiled(function, fullgraph=False)
    for sign in (1, -1):
        function.check(torch.rand(2, 3) * sign)
    assert len(function.graphs) == 3


def test_no_aten_operator_computes(compiled):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
    function, x = compiled(model.eval()), torch.randn(1, 3, 8, 8)
    function(x)
    with torch.profiler.profile() as profile:
        function(x)
    names = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert names <= {"aten::empty_strided"}
    assert sum(event.name.startswith("docc::graph") for event in profile.events()) == 1
