"""torch.compile and exports with PyTorch's tensors on a GPU.

test_on_device.py runs this on the stand-in, where PyTorch can move tensors but its own kernels do
nothing. So all inputs and references are computed on the CPU.
"""

import copy
import ctypes
import gc
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torchvision.models.resnet import BasicBlock

import docc.pytorch
from docc.errors import DoccWarning
from docc.runtime import GraphExecutor
from docc.testing.gpu.stand_in import Panel

REAL = os.environ.get("DOCC_TEST_GPU")
TARGET = REAL or "cuda"


@pytest.fixture(scope="module", autouse=True)
def _two_of_pytorchs_kernels():
    """docc has one put a number on the GPU. PyTorch runs the other to learn the result's shape."""

    def sampled(x, grid):
        return x.new_empty(*x.shape[:2], *grid.shape[1:3])

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        if not REAL:
            warnings.filterwarnings("ignore", "Warning only once")
            library.impl("fill_.Scalar", lambda x, value: x.copy_(x.cpu().fill_(value)), "CUDA")
            library.impl("cudnn_grid_sampler", sampled, "Meta")
        yield


def allow_tf32(conv, matmul):
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = conv, matmul


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    torch.manual_seed(0)
    allow_tf32(False, False)
    with torch.no_grad():
        yield


@pytest.fixture
def panel():
    return None if REAL else Panel.in_dll(ctypes.CDLL(None), "docc_panel")


def compiled(function, dynamic=None, **options):
    graphs = []
    options = {"on_compile": graphs.append, "fallback": "error", **options}
    return torch.compile(function, backend="docc", dynamic=dynamic, options=options), graphs


def on_gpu(model, device="cuda"):
    return copy.deepcopy(model).to(device)


def assert_close(found, wanted, **tolerances):
    torch.testing.assert_close(found, wanted, check_device=False, **tolerances)


def network():
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, 5), nn.Softmax(1)).eval()


def unaligned(x):
    """On the GPU, where no wide load may start."""
    return torch.cat([x.new_zeros(1), x.flatten()]).cuda()[1:].view(x.shape).detach()


def hold_up_the_stream():
    """The stand-in does nothing anyway until somebody waits."""
    torch.cuda._sleep(500_000_000)


def test_a_residual_network():
    stem = nn.Conv2d(3, 16, 7, 2, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    shortcut = nn.Sequential(nn.Conv2d(16, 32, 1, 2, bias=False), nn.BatchNorm2d(32))
    blocks = nn.MaxPool2d(3, 2, 1), BasicBlock(16, 16), BasicBlock(16, 32, 2, shortcut)
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 9))
    model(torch.randn(4, 3, 32, 32))
    x, (function, graphs) = torch.randn(2, 3, 32, 32), compiled(on_gpu(model.eval()))
    for _ in range(3):
        assert_close(function(x.cuda()), model(x))
    assert graphs[0]["device_resident"] and graphs[0]["target"] == TARGET


def test_bert_in_half_precision():
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96}
    config = transformers.BertConfig(num_hidden_layers=2, vocab_size=50, **sizes)
    model, ids = transformers.BertModel(config).eval().half(), torch.randint(50, (2, 12))
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    function, graphs = compiled(on_gpu(model))
    found = function(ids.cuda(), mask.cuda()).last_hidden_state.cpu()
    assert_close(found.float(), model.float()(ids, mask).last_hidden_state, rtol=0, atol=1e-2)
    assert len(graphs) == 1 and "FusedAttention" in graphs[0]["sdfg"]


def test_calls_neither_copy_nor_wait_nor_capture(panel):
    model = network()
    function, _ = compiled(on_gpu(model), dynamic=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", DoccWarning)
        function(torch.randn(2, 4, 6, 7).cuda())

    def counts():
        names = "waits", "bytes_in", "bytes_out", "captures", "other_launches"
        return panel and [getattr(panel, name) for name in names]

    for x, place in (
        (torch.randn(3, 4, 6, 7), torch.Tensor.cuda),
        (torch.randn(9, 4, 6, 7), unaligned),
    ):
        given, before, replays = place(x), counts(), panel and panel.graph_launches
        for _ in range(3):
            function(given)
        y = function(given)
        assert counts() == before and (REAL or panel.graph_launches > replays)
        assert_close(y, model(x))


def test_changes_to_weights():
    model, x = network(), torch.randn(2, 4, 6, 6)
    function, _ = compiled(twin := on_gpu(model))
    for weight in (twin[0].weight, twin[0].weight, twin[0].weight.data):
        weight.copy_(model[0].weight.normal_())
        assert_close(function(x.cuda()), model(x))


@pytest.mark.parametrize("warm_ups", [0, 3])
def test_a_programs_own_graph_sees_new_weights(warm_ups):
    model, x = network(), torch.randn(2, 4, 6, 6)
    twin, given = on_gpu(model), x.cuda()
    function = docc.pytorch.compile(twin, (given,))
    for _ in range(warm_ups):
        function(given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function(given)
    for calls_between in (False, True, True):
        twin[0].weight.copy_(model[0].weight.normal_())
        given.copy_(x.normal_())
        if calls_between:
            assert_close(function(given), model(x))
        torch.cuda.empty_cache()
        graph.replay()
        assert_close(y, model(x))


def test_a_graph_that_writes_weights_is_noticed(panel):
    model, x = network(), torch.randn(2, 4, 6, 6)
    function, _ = compiled(twin := on_gpu(model))
    given, update = x.cuda(), model[0].weight.cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        twin[0].weight.copy_(update)
    replay = graph.replay
    for _ in range(3):
        assert_close(function(given), model(x))
        update.copy_(model[0].weight.normal_())
        replay()
    function(given)
    waits = panel and panel.waits
    y = function(given)
    assert REAL or panel.waits == waits
    assert_close(y, model(x))


def test_a_call_does_not_spoil_the_capture_of_another_thread():
    x = torch.randn(5, 7)
    given, model = x.cuda(), nn.Sequential(nn.Softmax(0), nn.Softmax(1), nn.Softmax(0))
    first, second = (docc.pytorch.compile(m, (given,)) for m in (nn.Sigmoid(), model))
    with ThreadPoolExecutor(1) as other, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = first(given)
        # These calls load the code, and build a graph.
        for _ in range(4):
            z = other.submit(second, given).result()
    graph.replay()
    assert_close([y, z], [x.sigmoid(), model(x)])


def test_work_goes_to_the_current_stream():
    model, x = network(), torch.randn(4, 4, 6, 6)
    twin, stream = on_gpu(model), torch.cuda.Stream()
    function, _ = compiled(lambda x, scale: twin(x * scale))
    given, late = x.cuda(), torch.zeros_like(x).cuda()
    scale = torch.tensor(2.0).cuda()
    function(given, scale)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        hold_up_the_stream()
        results = [function(late.copy_(given), scale) for _ in range(4)]
        assert not stream.query()
    stream.synchronize()
    assert_close(results, [model(x * 2)] * 4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_second_gpu(tmp_path):
    model, x = network(), torch.randn(2, 4, 6, 6)
    run = GraphExecutor(docc.pytorch.export(model, (x,), tmp_path, [TARGET]), f"{TARGET}:1")
    run.set_output_type("torch")
    for y in (compiled(on_gpu(model, "cuda:1"))[0](x.to("cuda:1")), *run(x.to("cuda:1"))):
        assert y.device.index == 1 and torch.cuda.current_device() == 0
        assert_close(y, model(x))


def test_an_export_waits_for_the_stream_that_fills_its_input(tmp_path):
    model, x = network(), torch.randn(2, 4, 6, 6)
    run = GraphExecutor(docc.pytorch.export(model, (x,), tmp_path, [TARGET]), TARGET)
    given, late = x.cuda(), torch.zeros_like(x).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_up_the_stream()
        (y,) = run(late.copy_(given))
    assert_close(torch.from_numpy(y), model(x))


def test_an_export_takes_an_input_that_starts_anywhere(tmp_path, panel):
    model, batch = nn.Linear(5, 3), torch.randn(4, 5)
    run = GraphExecutor(docc.pytorch.export(model, (batch[:1],), tmp_path, [TARGET]), TARGET)
    given, allocations = batch.cuda(), set()
    for n in range(4):
        assert_close(torch.from_numpy(run(given[n : n + 1])[0]), model(batch[n : n + 1]))
        allocations.add(panel.allocations if panel and n else None)
    assert len(allocations) <= 2


@torch.library.custom_op("on_device::doubled", mutates_args=())
def doubled(x: torch.Tensor, device: str) -> torch.Tensor:
    assert x.device.type == device
    return (x.cpu() * 2).to(device)


doubled.register_fake(lambda x, _: torch.empty_like(x))


@pytest.mark.filterwarnings("ignore::docc.errors.DoccPerformanceWarning")
def test_fallbacks_branches_and_loops():
    def steps(x):
        x = doubled(x + 1, x.device.type) + doubled(x.cpu() - 1, "cpu").to(x.device)
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])
        return torch.while_loop(lambda x: x.max() < 20, lambda x: (x * 2,), (x,))[0]

    x, (function, graphs) = torch.randn(4, 4), compiled(steps, fallback="warn")
    assert_close(function(x.cuda()), steps(x))
    assert graphs[0]["fallbacks"]


def test_cpu_tensors_among_those_of_the_gpu():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.places = nn.Buffer(torch.tensor([2, 0]))

        def forward(self, x, wide, scale, count):
            count += 1
            shift = torch.tensor([1.0, 2.0, 4.0]).to(x.device) + wide.to(x.device)
            picked = x[torch.arange(2)] + x[self.places]
            return picked * scale + shift, (x + 1).cpu().T, x.sum().cpu(), wide * 2, wide[1]

    model, x, counts = Mixed(), torch.randn(4, 3), [torch.zeros(2), torch.zeros(2)]
    function, graphs = compiled(model)
    for _ in range(2):
        rest = torch.randn(7)[1::2].expand(2, 3), torch.randn(())
        found = function(x.cuda(), *rest, counts[0])
        assert_close((found, counts[0]), (model(x, *rest, counts[1]), counts[1]))
        assert [y.is_cuda for y in found] == [True, False, False, False, False]
        model.places += 1
    assert len(graphs) == 1


def test_the_operators_that_pytorch_picks():
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru, self.plain = (
                nn.LSTMCell(4, 6),
                nn.GRUCell(4, 6),
                nn.GRUCell(4, 6, False),
            )

        def forward(self, x, h, image, theta):
            grid = nn.functional.affine_grid(theta, image.shape, align_corners=True)
            sampled = nn.functional.grid_sample(image, grid, align_corners=True)
            cells = self.lstm(x, (h, h * 2)), self.gru(x, h), self.plain(x, h)
            return cells, sampled, nn.functional.rms_norm(x, [4])

    model = Layers().eval()
    inputs = [torch.randn(shape) for shape in ((3, 4), (3, 6), (2, 3, 5, 4), (2, 2, 3))]
    assert_close(compiled(on_gpu(model))[0](*(x.cuda() for x in inputs)), model(*inputs))


def test_a_tensor_is_updated_in_place():
    def append(cache, at, rows):
        cache[at] = rows
        return cache.sum(0)

    function, graphs = compiled(append)
    for place in (torch.Tensor.cuda, unaligned):
        twin, rows = torch.randn(100, 4), torch.randn(2, 4)
        cache = place(twin)
        for at in torch.tensor([[3, 50], [50, 99]]):
            assert_close(function(cache, at.cuda(), rows.cuda()), append(twin, at, rows))
        assert_close(cache, twin, rtol=0, atol=0)
    assert "reuses" in graphs[0]["sdfg"]


def test_deterministic_algorithms_add_in_order(tmp_path):
    class Add(nn.Module):
        def forward(self, x, at, rows):
            return x.index_add(0, at, rows)

    x, at, rows = torch.zeros(3, 4), torch.randint(3, (900,)), torch.randn(900, 4).exp() ** 3
    function, graphs = compiled(Add())
    given = x.cuda(), at.cuda(), rows.cuda()
    assert_close(function(*given), x.index_add(0, at, rows), rtol=1e-5, atol=0)
    try:
        torch.use_deterministic_algorithms(True)
        y, folder = function(*given), docc.pytorch.export(Add(), (x, at, rows), tmp_path, [TARGET])
    finally:
        torch.use_deterministic_algorithms(False)
    exported = torch.from_numpy(GraphExecutor(folder, TARGET)(*given)[0])
    assert_close([y, exported], [x.index_add(0, at, rows)] * 2, rtol=0, atol=0)
    assert ["docc_atomic_add" in graph["source"] for graph in graphs] == [True, False]


@pytest.mark.skipif(torch.version.hip is not None, reason="AMD's GPUs get no TF32")
def test_tf32_follows_the_flags():
    function, graphs = compiled(lambda x, w: nn.functional.conv2d(x, w).flatten(1) @ w.flatten(1))
    x, w = torch.randn(2, 8, 1, 1).cuda(), torch.randn(8, 8, 1, 1).cuda()
    for conv, matmul in [(False, False), (True, False), (True, True)]:
        allow_tf32(conv, matmul)
        function(x, w)
        assert graphs[-1]["sdfg"].count("mma_tf32") == conv + matmul


def test_a_cpu_target_is_refused():
    with pytest.raises(BackendCompilerFailed, match="runs on 'cpu'"):
        compiled(torch.sin, target="sequential")[0](torch.ones(3).cuda())


@pytest.fixture
def _breakable():
    """PyTorch's allocator does not survive a failure of the device while it has events to query."""
    if REAL:
        pytest.skip("leaves a real GPU unusable")
    docc.pytorch.refresh_weights()
    gc.collect()
    torch.cuda.empty_cache()
    yield
    ctypes.CDLL(None).docc_reset_stand_in()


@pytest.mark.usefixtures("_breakable")
def test_a_fault_that_nobody_waits_for_stops_the_device():
    function, _ = compiled(lambda x, at: x[at] + 5)
    given = torch.ones(3).cuda(), torch.tensor([3]).cuda()
    with pytest.raises(RuntimeError, match="has aborted"):
        function(*given).cpu()
    with pytest.raises(RuntimeError, match="has aborted"):
        function(*given)


@pytest.mark.usefixtures("_breakable")
def test_the_stand_in_is_strict():
    x, stream = torch.ones(3).cuda(), torch.cuda.Stream()
    late = torch.zeros(3).cuda()
    with torch.cuda.stream(stream):
        late.copy_(x)
    assert late.tolist() == [0, 0, 0]
    torch.cuda.current_stream().wait_stream(stream)
    assert late.tolist() == [1, 1, 1]

    graph, large = torch.cuda.CUDAGraph(), torch.ones(1 << 23).cuda()
    with torch.cuda.graph(graph):
        late.copy_(large[:3])
    del large
    torch.cuda.empty_cache()
    graph.replay()
    with pytest.raises(RuntimeError, match="has been freed"):
        late.cpu()
    ctypes.CDLL(None).docc_reset_stand_in()

    spoilt = pytest.raises(RuntimeError, match="spoilt the capture")
    with spoilt, ThreadPoolExecutor(1) as other, torch.cuda.graph(torch.cuda.CUDAGraph()):
        error = other.submit(torch.cuda.synchronize).exception()
    assert "a wait for the device while" in str(error)
