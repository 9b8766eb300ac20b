"""torch.compile with a GPU target, for tensors on the CPU. on_device.py has those on a GPU."""

import os
from types import SimpleNamespace

import pytest
import torch
import torchvision
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from docc.errors import DoccPerformanceWarning, OutOfRangeError, TargetError
from docc.pytorch import export, refresh_weights
from docc.pytorch.capture.decomposing import devices_of
from docc.pytorch.run.devices import target_and_device
from docc.pytorch.translate.importer import import_graph
from docc.runtime import GraphExecutor
from docc.sdfg import interpret

aten = torch.ops.aten
REAL = os.environ.get("DOCC_TEST_GPU")


@pytest.fixture
def spec():
    """The Python side is the same for both targets."""
    return REAL or "cuda:sm_90"


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    refresh_weights()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compiled(function, target, dynamic=None, **options):
    graphs = []
    options = {"target": target.name, "on_compile": graphs.append, "fallback": "error", **options}
    return torch.compile(function, backend="docc", dynamic=dynamic, options=options), graphs


def network():
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, 5), nn.Softmax(1)).eval()


def test_a_model_on_the_cpu_is_copied_and_its_weights_only_when_they_change(target, _driver):
    model, x = network(), torch.randn(2, 4, 6, 6)
    function, graphs = compiled(model, target)
    with pytest.warns(DoccPerformanceWarning, match="copies its inputs") as caught:
        for _ in range(2):
            torch.testing.assert_close(function(x), model(x))
    assert len(caught) == 1 and not graphs[0]["device_resident"]
    for change, copied in [(lambda: None, 0), (lambda: model[5].weight.data.mul_(2), 640)]:
        change()
        before = _driver and _driver.panel.bytes_in
        torch.testing.assert_close(function(x), model(x))
        assert _driver is None or _driver.panel.bytes_in - before == x.nbytes + copied
    model[0].weight.neg_()
    torch.testing.assert_close(function(x), model(x))


@pytest.mark.filterwarnings("ignore:the model is on the CPU")
@pytest.mark.parametrize("spec", [REAL] if REAL else ["cuda:sm_90", "rocm:gfx942"])
def test_resnet18_on_a_small_image(target):
    model, x = torchvision.models.resnet18(), torch.randn(1, 3, 32, 32)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.bias.normal_(0, 0.2)
    model(torch.randn(16, 3, 32, 32))
    wanted = model.eval()(x)
    torch.testing.assert_close(
        compiled(model, target)[0](x), wanted, rtol=0, atol=1e-4 * wanted.abs().max()
    )


def control_flow(x):
    x = torch.linalg.pinv(x + 9 * torch.eye(len(x), device=x.device)) + 1
    x = torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])
    return torch.while_loop(lambda x: x.max() < 20, lambda x: (x * 2,), (x,))[0]


@pytest.mark.filterwarnings("ignore::docc.errors.DoccPerformanceWarning")
def test_fallbacks_branches_and_loops_with_cpu_tensors(target):
    function, graphs = compiled(control_flow, target, fallback="warn")
    x = torch.randn(4, 4)
    torch.testing.assert_close(function(x), control_flow(x))
    assert graphs[0]["fallbacks"]


def append(cache, at, rows):
    cache[at] = rows
    return cache.sum(0)


@pytest.mark.filterwarnings("ignore:the model is on the CPU")
def test_a_tensor_on_the_cpu_gets_its_update_back(target):
    function, graphs = compiled(append, target)
    cache, rows = torch.randn(100, 4), torch.randn(2, 4)
    twin = cache.clone()
    for at in torch.tensor([[3, 50], [50, 99]]):
        torch.testing.assert_close(function(cache, at.clone(), rows), append(twin, at, rows))
    torch.testing.assert_close(cache, twin, rtol=0, atol=0)
    assert "reuses" in graphs[0]["sdfg"]


@pytest.mark.parametrize("spec", [REAL] if REAL else ["cuda:sm_90", "rocm:gfx942"])
def test_an_exports_sessions_have_state_on_the_gpu(spec, target, tmp_path):
    class Cache(nn.Module):
        def forward(self, at, rows, last):
            return append(self.rows, at, rows) + self.rows[last]

    # So many places at once that the updates are not done in order.
    model, given = Cache(), (torch.randperm(100)[:70], torch.randn(70, 4), torch.tensor([1]))
    model.rows = nn.Buffer(torch.randn(100, 4))
    session = GraphExecutor(export(model, given, tmp_path, [spec]), target.name).session()
    for _ in range(2):
        at, rows = torch.randperm(100)[:70], torch.randn(70, 4)
        copy = session.copy()
        with pytest.raises(OutOfRangeError):
            session(at.flip(0) // 2, rows, [100])
        wanted = model(at, rows, given[2])
        for each in (session, copy):
            torch.testing.assert_close(torch.from_numpy(each(at, rows, [1])[0]), wanted)


def traced_on_gpu(function, *arrays):
    with FakeTensorMode():
        fakes = [torch.empty(x.shape, device="cuda" if x.ndim else "cpu") for x in arrays]
        module = make_fx(function)(*fakes)
    module.graph.eliminate_dead_code()
    return module


def test_the_operators_that_pytorch_picks_for_gpus():
    def on_gpu(q, bias, w):
        return (
            aten._scaled_dot_product_flash_attention(q, q, q, 0.0, True)[0],
            aten._scaled_dot_product_efficient_attention(q, q, q, bias, False, scale=0.5)[0],
            aten._scaled_dot_product_cudnn_attention(q, q, q, bias, False)[0],
            aten.miopen_batch_norm(q, w, w, w, w, False, 0.1, 1e-5)[0],
        )

    q, bias, w = arrays = torch.randn(2, 3, 8, 8), torch.randn(2, 3, 8, 8), torch.rand(3)
    module, attend = traced_on_gpu(on_gpu, *arrays), nn.functional.scaled_dot_product_attention
    imported = import_graph(module, standalone=True)
    results = interpret(imported.sdfg, [x.numpy() for x in arrays])
    wanted = (
        attend(q, q, q, is_causal=True),
        attend(q, q, q, bias, scale=0.5),
        attend(q, q, q, bias),
    )
    wanted += (nn.functional.batch_norm(q, w, w, w, w),)
    torch.testing.assert_close(tuple(map(torch.from_numpy, results)), wanted)


def test_which_devices_go_with_which_target(monkeypatch, need):
    need(target="rocm")
    gpu, arrays = torch.device("cuda:0"), (torch.ones(2), torch.ones(()))
    assert devices_of(traced_on_gpu(torch.mul, *arrays)) == {gpu}
    with pytest.raises(TargetError, match="tensors on cuda:0 and cuda:1"):
        target_and_device(None, {gpu, torch.device("cuda:1"), torch.device("cpu")})
    card = SimpleNamespace(major=8, minor=6, gcnArchName="gfx90a:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.version, "hip", None)
    assert target_and_device(None, {gpu})[0].gpu.name == "sm_86"
    assert target_and_device("cuda:sm_80", {gpu})[0].gpu.name == "sm_80"
    with pytest.raises(
        TargetError, match="'sequential' runs on 'cpu', but the tensors are on 'cuda"
    ):
        target_and_device("sequential", {gpu})
    with pytest.raises(TargetError, match="Choose 'cuda'"):
        target_and_device("rocm:gfx942", {gpu})
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setenv("DOCC_HIP_CC", "true")
    assert target_and_device(None, {gpu})[0].gpu.name == "gfx90a"
