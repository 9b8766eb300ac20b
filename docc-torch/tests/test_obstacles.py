"""A refused export lists all that stands in its way."""

import inspect
import re

import pytest
import torch
from torch import nn

import docc.pytorch
from docc.errors import UnsupportedError


class Picker(nn.Module):
    def forward(self, x):
        return x.unique(dim=0).exp().sum()


class Eigen(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvals(x)


class Troubled(nn.Module):
    def __init__(self):
        super().__init__()
        self.drops = nn.Sequential(*(nn.Dropout() for _ in range(5)))
        self.norm, self.picker, self.eigen = nn.BatchNorm1d(3), Picker(), Eigen()

    def forward(self, x):
        x.add_(1)
        y = self.drops(x)
        y = self.norm(y)
        return self.picker(y)

    def spectrum(self, x):
        return self.eigen(x).abs()


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"at {__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}"


def test_each_obstacle_has_its_place_and_its_remedy(tmp_path):
    x = torch.randn(3, 3)
    with pytest.raises(UnsupportedError) as refusal:
        docc.pytorch.export(Troubled(), None, tmp_path, entries={"forward": x, "spectrum": x})
    heading, *items = re.split(r"\n\d\. ", str(refusal.value))
    expected = [
        ("changes its input 'x'", line_of(Troubled.forward, "add_"), "return the new values"),
        ("training mode", f"in 'norm' {line_of(Troubled.forward, 'norm')}", ".eval()"),
        ("dropout", f"'drops.2' and 2 more {line_of(Troubled.forward, 'drops')}", ".eval()"),
        ("aten.unique_dim", f"in 'picker' {line_of(Picker.forward, 'exp')}", "torch.where"),
        ("linalg_eig", f"in 'eigen' {line_of(Eigen.forward, 'eigvals')}", "outside the model"),
    ]
    assert "5 reasons" in heading, refusal.value
    for item, parts in zip(items, expected, strict=True):
        assert all(part in text for part, text in zip(parts, item.splitlines(), strict=True)), item


@pytest.mark.parametrize(
    "make", [nn.Dropout1d, lambda: nn.TransformerEncoderLayer(4, 2, 8), nn.AlphaDropout]
)
def test_dropout_in_training_mode_names_eval(tmp_path, make):
    with pytest.raises(UnsupportedError) as refusal:
        docc.pytorch.export(make(), torch.randn(2, 3, 4), tmp_path)
    assert str(refusal.value).count("needs PyTorch") == str(refusal.value).count(".eval()") > 0


class Asker(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_a_branch_on_data_has_its_place(tmp_path):
    with pytest.raises(UnsupportedError) as refusal:
        docc.pytorch.export(nn.Sequential(nn.ReLU(), Asker()), torch.ones(2), tmp_path)
    assert f"in '1' {line_of(Asker.forward, 'sum')}\n   Branch with" in str(refusal.value)


class Mixed(nn.Module):
    def forward(self, x):
        if x.shape[0] > 3:
            return "text", torch.fft.fft(x.add_(1)[0])
        return "text", torch.linalg.eigvals(x[0].diag())


def test_outputs_and_other_paths_are_in_the_same_message(tmp_path):
    shapes = ({0: torch.export.Dim("rows", min=2)},)
    with pytest.raises(UnsupportedError) as refusal:
        docc.pytorch.export(Mixed(), torch.ones(4, 2), tmp_path, None, shapes)
    for part in ("'output0' is text", "'output1' is complex", "changes its input", "linalg_eig"):
        assert part in str(refusal.value)
