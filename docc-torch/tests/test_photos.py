"""The usual preparation of a photo exports with its model, for photos of any size."""

import itertools

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

SHAPES = ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
SIZES = (50, 70), (81, 41), (32, 32), (24, 203), (7, 5), (400, 333)


def photo(*size, dtype=torch.uint8):
    return torch.randint(256, (1, 3, *size)).to(dtype)


def resized(x):
    choices = itertools.product(("bilinear", "bicubic"), (False, True), (False, True))
    return [
        F.interpolate(x, (24, 41), mode=mode, antialias=antialias, align_corners=corners)
        for mode, antialias, corners in choices
        if (antialias or x.dtype is torch.uint8) and corners <= (mode == "bilinear")
    ]


def test_bytes_are_resized_to_the_bit(as_module, exported):
    run = exported(as_module(resized), photo(50, 70), dynamic_shapes=SHAPES)
    for size in SIZES:
        x = photo(*size)
        torch.testing.assert_close(run(x), resized(x), rtol=0, atol=0)


def test_bytes_at_a_fixed_size_and_by_a_factor(compiled):
    def function(x):
        modes = itertools.product(("bilinear", "bicubic"), (False, True))
        return [F.interpolate(x, None, (0.37, 1.02), mode, antialias=aa) for mode, aa in modes]

    compiled(function).check(photo(40, 30), rtol=0, atol=0)


def test_antialiasing_at_any_size(as_module, exported):
    run = exported(as_module(resized), torch.rand(1, 3, 50, 70), dynamic_shapes=SHAPES)
    for size in SIZES:
        x = torch.rand(1, 3, *size)
        x[0, 0, 3, 3] = torch.nan
        torch.testing.assert_close(run(x), resized(x), equal_nan=True)


def by_integers(height, width, short):
    return height * 32 // short, width * 32 // short


def by_a_float(height, width, short):
    return torch.sym_int(height * (32 / short)), torch.sym_int(width * (32 / short))


@pytest.mark.parametrize("scaled", [by_integers, by_a_float])
def test_the_short_side_is_scaled_before_a_centre_crop(as_module, exported, scaled):
    def prepare(x):
        height, width = scaled(*x.shape[2:], torch.sym_min(*x.shape[2:]))
        x = F.interpolate(x, (height, width), mode="bilinear", antialias=True)
        top, left = (height - 24) // 2, (width - 24) // 2
        return x[:, :, top : top + 24].narrow(3, left, 24) / 255

    run = exported(as_module(prepare), photo(50, 70), dynamic_shapes=SHAPES)
    for size in SIZES:
        x = photo(*size)
        torch.testing.assert_close(run(x), [prepare(x)])
