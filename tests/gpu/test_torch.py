"""torch.compile with a GPU target.

Without a GPU there are no GPU tensors. CPU tensors then play their part: the stand-in lets kernels
use host memory, and the few things that docc asks of `torch.cuda` are mocked.
"""

import os
import warnings
from types import SimpleNamespace

import pytest
import torch
import torchvision
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from docc.errors import DoccPerformanceWarning, DoccWarning, OutOfRangeError, TargetError
from docc.pytorch import export, refresh_weights
from docc.pytorch.capture.tracing import devices_of
from docc.pytorch.run import devices, loading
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


def allow_tf32(conv, matmul):
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = conv, matmul


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    refresh_weights()
    torch.manual_seed(0)
    allow_tf32(False, False)
    with torch.no_grad():
        yield
    allow_tf32(True, False)


@pytest.fixture
def device(target, _driver, monkeypatch):
    if _driver is None:
        return torch.device("cuda")
    _driver.panel.shares_host_memory = True
    for module in (devices, loading):
        monkeypatch.setattr(module, "is_resident", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    return torch.device("cpu")


@pytest.fixture
def real_device(device):
    if device.type == "cpu":
        pytest.skip("needs a real GPU")
    return device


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
    x = torch.linalg.inv(x + 9 * torch.eye(len(x), device=x.device)) + 1
    x = torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])
    return torch.while_loop(lambda x: x.max() < 20, lambda x: (x * 2,), (x,))[0]


@pytest.mark.filterwarnings("ignore::docc.errors.DoccPerformanceWarning")
def test_fallbacks_branches_and_loops_with_cpu_tensors(target):
    function, graphs = compiled(control_flow, target, fallback="warn")
    x = torch.randn(4, 4)
    torch.testing.assert_close(function(x), control_flow(x))
    assert graphs[0]["fallbacks"]


@pytest.mark.filterwarnings("ignore::docc.errors.DoccPerformanceWarning")
def test_fallbacks_branches_and_loops_with_gpu_tensors(target, device):
    x = torch.randn(4, 4, device=device)
    function, graphs = compiled(control_flow, target, fallback="warn")
    torch.testing.assert_close(function(x), control_flow(x))
    assert graphs[0]["fallbacks"]


def test_gpu_tensors_are_neither_copied_nor_waited_for(target, device, _driver):
    model = network().to(device)
    function, graphs = compiled(model, target, dynamic=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", DoccWarning)
        function(torch.randn(2, 4, 6, 7, device=device))
    before = _driver and (_driver.panel.waits, _driver.panel.allocations)
    # The last input starts where no wide load may.
    for batch, skipped in [(3, 0), (3, 0), (3, 0), (9, 1)]:
        x = (
            torch.randn(skipped + batch * 168, device=device)[skipped:]
            .view(batch, 4, 6, 7)
            .detach()
        )
        torch.testing.assert_close(function(x), model(x))
    assert graphs[0]["device_resident"]
    if _driver:
        panel = _driver.panel
        assert (panel.waits, panel.allocations) == before and panel.bytes_in == panel.bytes_out == 0


def test_changes_to_weights_on_the_gpu(target, device):
    model, x = network().to(device), torch.randn(2, 4, 6, 6, device=device)
    function, _ = compiled(model, target)
    function(x)
    model[0].weight.neg_()
    torch.testing.assert_close(function(x), model(x))
    model[0].weight.data[1, 2, 0, 1] = 3
    torch.testing.assert_close(function(x), model(x))


def append(cache, at, rows):
    cache[at] = rows
    return cache.sum(0)


def check_updates(target, device):
    """The second cache starts where no wide load may."""
    function, graphs = compiled(append, target)
    for skipped in (0, 1):
        cache = torch.randn(skipped + 400, device=device)[skipped:].view(100, 4).detach()
        twin, rows = cache.clone(), torch.randn(2, 4, device=device)
        for at in torch.tensor([[3, 50], [50, 99]], device=device):
            torch.testing.assert_close(function(cache, at.clone(), rows), append(twin, at, rows))
        torch.testing.assert_close(cache, twin, rtol=0, atol=0)
    assert "reuses" in graphs[0]["sdfg"]


def test_a_tensor_on_the_gpu_is_updated_in_place(target, device):
    check_updates(target, device)


@pytest.mark.filterwarnings("ignore:the model is on the CPU")
def test_a_tensor_on_the_cpu_gets_its_update_back(target):
    check_updates(target, torch.device("cpu"))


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


def test_tf32_follows_the_flags(target, device):
    if not any(instruction.rounding for instruction in target.gpu.instructions):
        pytest.skip("this GPU has no TF32")
    function, graphs = compiled(
        lambda x, w: nn.functional.conv2d(x, w).flatten(1) @ w.flatten(1), target
    )
    x, w = torch.randn(2, 8, 1, 1, device=device), torch.randn(8, 8, 1, 1, device=device)
    for conv, matmul in [(False, False), (True, False), (True, True)]:
        allow_tf32(conv, matmul)
        function(x, w)
        assert graphs[-1]["sdfg"].count("mma_tf32") == conv + matmul


def test_a_fault_that_nobody_waits_for_stops_the_device(target, device, stand_in):
    function, _ = compiled(lambda x, at: x[at] + 5, target)
    with pytest.raises((TargetError, OutOfRangeError), match=r"has aborted|out of range"):
        for _ in range(2):
            function(torch.ones(3), torch.tensor([3]))


def test_streams_scalars_and_captures(target, real_device):
    model, x = network().to(real_device), torch.randn(64, 4, 6, 6, device=real_device)
    function, _ = compiled(lambda x, scale: model(x * scale), target)
    wanted, stream = model(x * 2), torch.cuda.Stream()
    torch.testing.assert_close(function(x, torch.tensor(2.0)), wanted)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
        results = [function(late.copy_(x), torch.tensor(2.0)) for _ in range(4)]
        assert not stream.query()
    stream.synchronize()
    torch.testing.assert_close(results, [wanted] * 4)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function(late, torch.tensor(2.0))
    late.neg_()
    graph.replay()
    torch.testing.assert_close(y, model(x * -2))
    with pytest.raises(BackendCompilerFailed, match="runs on 'cpu'"):
        torch.compile(torch.sin, backend="docc", options={"target": "sequential"})(x)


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
    with pytest.raises(TargetError, match="tensors on cpu and cuda:0"):
        target_and_device(None, devices_of(traced_on_gpu(lambda x, y: (x * y).cpu(), *arrays)))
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
