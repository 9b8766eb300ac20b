"""A slice of models_sweep.py, and that its verdicts mean something."""

import importlib
from pathlib import Path

import pytest
import torch


@pytest.fixture
def sweep(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path))
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("models_sweep")


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("timm/convnext_atto", ("batch",)),
        ("transformers/fnet", ("batch", "length")),
        ("torchvision/squeezenet1_1", ("batch",)),
    ],
)
def test_a_model_agrees_with_eager_mode(sweep, name, axes):
    assert sweep.check(name)["axes"] == axes


@pytest.mark.parametrize("spoil", [lambda y: y * 1.001, lambda y: y[:1], lambda y: y * torch.nan])
def test_a_spoilt_result_is_wrong(sweep, spoil):
    model, x = torch.nn.Linear(4, 4).requires_grad_(False), torch.randn(3, 4)
    with pytest.raises(sweep.WrongError):
        sweep.compare([spoil(model(x))], model, {"input": x})
