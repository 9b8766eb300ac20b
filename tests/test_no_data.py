"""An output that a NaN or a no-data value leaves alone in eager mode is left alone by docc too."""

import pytest
import torch
from torch import nn
from torch.nn import functional


def causal(v):
    ones = torch.ones_like(v)
    return functional.scaled_dot_product_attention(ones, ones, v, is_causal=True)


def resized(x):
    return functional.interpolate(x, size=(9, 17), mode="bilinear")


CASES = {
    "winograd": (lambda: nn.Conv2d(32, 32, 3, padding=1), (1, 32, 28, 28), (0, 3, 9, 9)),
    "narrow groups": (lambda: nn.Conv2d(16, 16, 3, groups=8), (1, 16, 9, 9), (0, 3, 4, 4)),
    "joined groups": (lambda: nn.Conv2d(24, 16, 3, groups=8), (1, 24, 9, 9), (0, 3, 4, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(8, 8, 3, 2, groups=2), (1, 8, 9, 9), (0, 3, 4, 4)),
    "causal attention": (lambda: causal, (1, 1, 600, 16), (0, 0, 515, 3)),
    "resize of one axis": (lambda: resized, (1, 2, 9, 9), (0, 1, 4, 4)),
}


@torch.no_grad()
@pytest.mark.parametrize("name", CASES)
def test_an_outlier_spreads_no_further_than_in_eager_mode(name, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    torch.manual_seed(0)
    make, shape, place = CASES[name]
    model, x = make(), torch.randn(shape)
    compiled, clean = torch.compile(model, backend="docc", options={"fallback": "error"}), model(x)
    for value in (torch.nan, torch.inf, -9999, torch.finfo().min):
        x[place] = value
        untouched = model(x) == clean
        assert 0.5 < untouched.float().mean() < 1
        torch.testing.assert_close(compiled(x)[untouched], clean[untouched], rtol=0, atol=2e-5)
