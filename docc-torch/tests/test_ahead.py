"""`docc.pytorch.compile`, which has no Dynamo around it."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import docc.pytorch
from docc.errors import DoccPerformanceWarning, InputError, UnsupportedError

close = torch.testing.assert_close


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight, self.shift = self.first.weight, torch.randn(8)

    def forward(self, x, extra, scale=2):
        y = self.second(self.first(x)) * scale + extra["bias"] + self.shift
        return {"y": y, "rest": (None, x.shape[0], y[0], 1.5)}


@pytest.fixture
def nested():
    model, batch = Nested(), Dim("batch", max=16)
    inputs = {"extra": {"bias": torch.randn(8)}, "x": torch.randn(4, 8), "scale": 3}
    shapes = {"extra": {"bias": None}, "x": {0: batch}, "scale": None}
    return model, docc.pytorch.compile(model, inputs, shapes, fallback="error")


def test_it_has_the_models_own_arguments_and_results(nested):
    (model, fast), extra = nested, {"bias": torch.randn(8)}
    for x in (torch.randn(1, 8), torch.randn(8, 9).t(), torch.randn(16, 8)._neg_view()):
        close(fast(x, extra, 3), model(x, extra, 3))
        close(fast(x, scale=3, extra=extra), model(x, extra, 3))
    assert type(fast(x, extra, 3)["rest"][1]) is int


def test_it_follows_the_models_weights(nested):
    (model, fast), given = nested, (torch.randn(3, 8), {"bias": torch.randn(8)}, 3)
    fast(*given)
    model.first.weight.data[2, 3] = 5
    close(fast(*given), model(*given))
    model.first.weight = model.second.weight = nn.Parameter(torch.randn(8, 8))
    model.shift = torch.randn(8)
    with torch.inference_mode():
        close(fast(*given), model(*given), rtol=1e-4, atol=1e-4)
    model.second.weight = nn.Parameter(torch.randn(8, 8))
    with pytest.raises(InputError, match="has been untied"):
        fast(*given)
    model.first.weight.data = model.first.weight.data.t()
    with pytest.raises(InputError, match=r"first\.weight' has got another type, shape, layout"):
        fast(*given)


def test_other_arguments_are_refused(nested):
    fast, x, extra = nested[1], torch.randn(4, 8), {"bias": torch.randn(8)}
    for given, message in [
        ((torch.randn(17, 8), extra, 3), "batch <= 16, but got batch = 17"),
        ((x[:, :7], extra, 3), r"expected float32\[batch, 8\], but got float32\[4, 7\]"),
        ((x.double(), extra, 3), "expected a tensor of torch.float32"),
        ((x.to("meta"), extra, 3), "on meta"),
        ((x.numpy(), extra, 3), "expected tensors"),
        ((x, extra, 4), "expected 3, but got 4"),
        ((x, extra), "expected the arguments that the example had"),
        ((x, extra, 3, 0), "expected the arguments that the example had"),
        ((x, {"other": x}, 3), "nested otherwise"),
    ]:
        with pytest.raises(InputError, match=message):
            fast(*given)


def test_a_model_in_channels_last_is_packed_once(monkeypatch):
    model = nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)
    fast = docc.pytorch.compile(model, x := torch.randn(1, 8, 9, 9))
    close(fast(x), model(x))
    monkeypatch.delattr("docc.runtime.launcher.Launcher.prepare")
    close(fast(x), model(x))


def test_fallbacks_and_reports():
    class Spectrum(nn.Linear):
        def forward(self, x):
            return torch.linalg.svdvals(super().forward(x))

    model, x, graphs = Spectrum(8, 8), torch.randn(4, 8), []
    with pytest.raises(UnsupportedError, match="svd"):
        docc.pytorch.compile(model, x, fallback="error")
    with pytest.warns(DoccPerformanceWarning, match="svd"):
        fast = docc.pytorch.compile(model, x, ({0: Dim.DYNAMIC},), on_compile=graphs.append)
    with torch.enable_grad():
        close(y := fast(x[:3]), model(x[:3]))
    assert graphs[0]["fallbacks"] and not y.requires_grad
