import pytest
import torch
from torch import nn

from docc.pytorch import explain
from docc.report import machine


@pytest.mark.filterwarnings("ignore:the model is on the CPU")
def test_explain_has_times_floors_and_device_code(spec, target, monkeypatch):
    # The stand-in would take hours over the sizes that a real GPU needs.
    for name, value in {"_GPU_SIDE": 32, "_RUNS": 1, "WORKING_SETS": (1 << 13,)}.items():
        monkeypatch.setattr(machine, name, value)
    model = nn.Sequential(nn.Linear(16, 16), nn.Softmax(-1))
    report = explain(model, torch.randn(32, 16), options={"target": spec}, runs=1)
    assert [kernel.module for kernel in report.kernels] == ["0", "1"]
    assert report.kernels[0].flops >= 2 * 32 * 16 * 16
    for kernel in report.kernels:
        assert kernel.seconds > 0 and kernel.floor.seconds > 0
        assert f"{kernel.name}(" in kernel.source.splitlines()[0]
    assert report.machines[0].startswith(target.name)
