"""A nearest resize picks eager mode's pixels, whichever of its kernels PyTorch takes."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import docc.pytorch
from docc.runtime import GraphExecutor

# With these factors a small axis keeps its size or doubles, and 0.7 rounds in several ways.
FACTORS = 1.1, 2.05, 0.7
IMAGES = {
    1: [(30,), (8,), (9,), (350,)],
    2: [(300, 40), (8, 13), (8, 190), (37, 19), (9, 58), (9, 59), (3, 2)],
    3: [(30, 24, 20), (8, 13, 11), (5, 7, 90)],
}


def numbered(image, channels_last, dtype=torch.float32):
    x = torch.arange(4 * math.prod(image), dtype=dtype)
    return x.view(1, *image, 4).movedim(-1, 1) if channels_last else x.view(1, 4, *image)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    ("rank", "channels_last", "dtype"),
    [(1, False, torch.float64), *((r, c, torch.float32) for r in (2, 3) for c in (False, True))],
)
def test_compiled_at_dynamic_sizes(compiled, mode, rank, channels_last, dtype):
    factors = FACTORS[:rank]
    function = compiled(lambda x: F.interpolate(x, scale_factor=factors, mode=mode))
    for image in IMAGES[rank]:
        x = numbered(image, channels_last, dtype)
        assert torch.equal(function(x), function.eager(x))


def test_exported_at_dynamic_sizes(tmp_path):
    model, shapes = torch.nn.Upsample(scale_factor=FACTORS[:2]), ({2: Dim.AUTO, 3: Dim.AUTO},)
    run = GraphExecutor(
        docc.pytorch.export(model, torch.rand(1, 4, 300, 400), tmp_path, None, shapes)
    )
    for image in IMAGES[2]:
        x = numbered(image, channels_last=False)
        assert torch.equal(torch.from_numpy(run(x)[0]), model(x))
