"""Models that torchao has quantised, by its configurations and by PT2E."""

import copy
import re

import pytest
import torch
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import docc.pytorch
from docc.errors import InputError
from docc.runtime import GraphExecutor

QUIET = {"set_inductor_config": False}
CONFIGURATIONS = {
    "int8 weights": (ao.Int8WeightOnlyConfig(**QUIET), "TiledGrouped", 0.3),
    "int8 dynamic": (ao.Int8DynamicActivationInt8WeightConfig(**QUIET), "TiledMatmul", 0.3),
    "int4 weights": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), "TiledGrouped", 0.17),
    "int4 packed": (PrototypeInt4WeightOnlyConfig(64, **QUIET), "TiledGrouped", 0.17),
    "int4 dynamic": (
        ao.Int8DynamicActivationIntxWeightConfig(
            torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC
        ),
        "TiledGrouped",
        0.17,
    ),
}


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def error(got, wanted):
    return float((torch.as_tensor(got) - wanted).float().norm() / wanted.float().norm())


def quantised(config, dtype=torch.float32):
    """Of its 112 columns, some fill the blocks of PyTorch's packed int4, and some are left over."""
    model = nn.Sequential(nn.Linear(512, 112), nn.ReLU()).eval().to(dtype)
    ao.quantize_(model, config)
    return model


def compiled(model, *inputs, **options):
    """The results, and the listing of what computes them."""
    reports = []
    options = {"fallback": "error", "on_compile": reports.append, **options}
    return torch.compile(model, backend="docc", options=options)(*inputs), reports[0]


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_configurations_export_small_and_run_on_integers(name, tmp_path):
    config, kernel, share = CONFIGURATIONS[name]
    model, x = quantised(config), torch.randn(2, 3, 512)
    x[0, 0, 7] = 300
    got, report = compiled(model, x)
    assert max(map(error, got.flatten(0, 1), model(x).flatten(0, 1))) < 1e-4
    assert re.search(f"result = (Staged)?{kernel}.*tile=.*int", report["sdfg"])

    tokens = [{1: torch.export.Dim("tokens")}]
    run = GraphExecutor(docc.pytorch.export(model, (x,), tmp_path / "m", dynamic_shapes=tokens))
    assert (tmp_path / "m/weights.safetensors").stat().st_size < share * 4 * 512 * 112 + 1500
    assert error(run(x[:, :1].contiguous())[0], model(x[:, :1])) < 1e-4
    other = quantised(config)
    run.load_params(other.state_dict())
    assert error(run(x)[0], other(x)) < 1e-4 < 0.5 < error(other(x), model(x))


def test_half_precision_and_the_options():
    config = CONFIGURATIONS["int4 weights"][0]
    model, x = quantised(config, torch.bfloat16), torch.randn(3, 512)
    got, report = compiled(model, x.bfloat16())
    assert error(got, model(x.bfloat16())) < 2**-7
    assert sum(x.startswith("tiledgroupedmatmul") for x in report["kernels"]) == 1

    model = quantised(config)
    assert error(compiled(model, x, math="strict")[0], model(x)) < 1e-6
    assert 1e-3 < error(compiled(model, x, quantize="int4")[0], model(x)) < 0.01


def test_compiled_ahead_it_follows_edits_and_refuses_another_wrapper():
    config = CONFIGURATIONS["int8 weights"][0]
    model, x = quantised(config), torch.randn(3, 512)
    fast = docc.pytorch.compile(model, (x,))
    model.load_state_dict(quantised(config).state_dict())
    assert error(fast(x), model(x)) < 1e-4
    x[1, 0] = torch.inf
    assert fast(x).isnan().all(1).tolist() == [False, True, False]
    model[0].weight = quantised(config)[0].weight
    with pytest.raises(InputError, match=r"'0\.weight' has been replaced"):
        fast(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Conv2d(6, 24, 3, 2, 1), nn.Conv2d(24, 24, 1)
        self.depthwise, self.norm = nn.Conv2d(24, 24, 3, 1, 1, groups=24), nn.BatchNorm2d(24)
        self.head = nn.Linear(24 * 25, 10)

    def forward(self, x):
        x = self.norm(self.wide(x)).relu()
        return self.head((self.narrow(self.depthwise(x)) + x).flatten(1))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_pt2e_graphs(is_dynamic, tmp_path):
    model, x = Block().eval(), torch.randn(4, 6, 9, 9)
    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
    quantizer = x86.X86InductorQuantizer()
    if is_dynamic:
        quantizer.set_module_type_qconfig(nn.Linear, config)
    else:
        quantizer.set_global(config)
    observed = prepare_pt2e(torch.export.export(copy.deepcopy(model), (x,)).module(), quantizer)
    observed(x * 0.9)
    converted = convert_pt2e(observed)
    # Symmetric schemes leave these at zero, but nothing in the graph says so.
    for name, buffer in converted.named_buffers():
        if "zero_point" in name:
            buffer.random_(-3, 4)

    got, report = compiled(converted, x)
    assert error(got, converted(x)) < 1e-4 < 0.01 < error(model(x), converted(x))
    products = re.findall(".*result = (?:Staged)?TiledMatmul.*", report["sdfg"])
    assert ["int" in line for line in products] == [not is_dynamic, not is_dynamic, True]

    run = GraphExecutor(docc.pytorch.export(converted, (x,), tmp_path / "m"))
    run.load_params(converted.state_dict())
    assert error(run(x)[0], converted(x)) < 1e-4
    assert "head.weight" in converted.state_dict() and "head.weight" not in run.params
