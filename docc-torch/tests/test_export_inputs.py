"""Inputs as people have them: empty tensors, and narrower integers."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import docc.pytorch
from docc.errors import InputError


class Forward(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, past):
        return self.function(x, past)


def attend(x, past):
    keys = torch.cat([past * 2, x], 2)
    places = torch.arange(x.shape[2]) + past.shape[2]
    mask = torch.arange(keys.shape[2]) <= places[:, None]
    return F.scaled_dot_product_attention(x, keys, keys, mask), keys, past + 1


def tokens(count):
    return torch.randn(1, 2, count, 8)


LENGTHS = {2: Dim("new", max=64)}, {2: Dim("past", min=0, max=64)}


@pytest.mark.parametrize("example", [0, 4])
def test_a_past_may_be_empty(exported, example):
    model, inputs = Forward(attend), (tokens(3), tokens(example))
    run = exported(model, inputs, dynamic_shapes=LENGTHS)
    fast = docc.pytorch.compile(model, inputs, LENGTHS)
    for new, past in itertools.product((1, 5), (0, 1, 9)):
        x, old = tokens(new), tokens(past)
        torch.testing.assert_close(run(x, old), attend(x, old))
        torch.testing.assert_close(fast(x, old), attend(x, old))
    with pytest.raises(InputError, match="1 <= new"):
        run(tokens(0), tokens(3))


@pytest.mark.parametrize(("example", "batch"), [(0, Dim("batch")), (2, Dim.DYNAMIC(min=0))])
def test_a_batch_may_be_empty(exported, example, batch):
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    model = nn.Sequential(*layers, nn.Softmax(1)).eval()
    run = exported(model, torch.randn(example, 2, 6, 6), dynamic_shapes=[{0: batch}])
    for x in torch.randn(6, 2, 6, 6).split([0, 1, 5, 0]):
        torch.testing.assert_close(run(x), [model(x)])


def joined(x, past):
    return torch.cat([past, x], 2).sum(2)


@pytest.mark.parametrize(
    ("function", "refused"),
    [
        (lambda x, past: joined(x, past) * (2 if past.shape[2] else 3), set()),
        (lambda x, past: joined(x, past) * (3 if past.shape[2] + x.shape[2] > 1 else 2), set()),
        (lambda x, past: joined(x, past) + past.mean(), {(1, 0), (5, 0)}),
        (lambda x, past: joined(x, past) + 4 // past.shape[2], {(1, 0), (5, 0)}),
    ],
)
def test_size_zero_is_right_or_refused(exported, function, refused):
    lengths = {2: Dim("new", min=1)}, LENGTHS[1]
    run = exported(Forward(function), (tokens(3), tokens(4)), dynamic_shapes=lengths)
    for new, past in itertools.product((1, 5), (0, 1, 9)):
        x, old = tokens(new), tokens(past)
        if (new, past) in refused:
            with pytest.raises(InputError, match="past"):
                run(x, old)
        else:
            torch.testing.assert_close(run(x, old), [function(x, old)])


def test_a_program_that_assumed_two_refuses_zero(exported):
    model = Forward(lambda x, past: joined(x, past) * (2 if past.shape[2] else 3))

    program = torch.export.export(model, (tokens(3), tokens(4)), dynamic_shapes=({}, LENGTHS[1]))
    with pytest.raises(InputError, match="past"):
        exported(program, None)(tokens(3), tokens(0))


def test_integers_widen_without_loss(exported):
    model, ids = nn.Embedding(200, 4), torch.tensor([[3, 199, 0], [7, 7, 120]])
    run, fast = exported(model, ids), docc.pytorch.compile(model, ids)
    for dtype in (torch.int32, torch.uint8, torch.uint32):
        narrow = ids.to(dtype)
        for given in (narrow, narrow.numpy(), np.asfortranarray(narrow.numpy())):
            torch.testing.assert_close([*run(given), *run.session()(given)], [model(ids)] * 2)
        torch.testing.assert_close(fast(narrow.t().contiguous().t()), model(ids))
        run.run(input=narrow)
        torch.testing.assert_close(run.get_outputs(), [model(ids)])
    for dtype, call in itertools.product((torch.uint64, torch.bool, torch.float32), (run, fast)):
        with pytest.raises(InputError, match="int64"):
            call(ids.to(dtype))


@pytest.mark.parametrize("example", [0, 1])
def test_a_small_example_does_not_fix_an_automatic_size(exported, caplog, example):
    shapes = torch.export.ShapesCollection()
    inputs = tokens(3), tokens(example)
    shapes[inputs[1]] = {2: Dim.AUTO}
    run = exported(Forward(joined), inputs, dynamic_shapes=shapes)
    for count in (example, 7):
        x, old = tokens(3), tokens(count)
        torch.testing.assert_close(run(x, old), [joined(x, old)])
    assert "asked to vary" not in caplog.text


def test_a_size_that_cannot_vary_is_named(exported, caplog):
    model = Forward(lambda x, past: x + sum(past[:, :, n, None] for n in range(past.shape[2])))
    exported(model, (tokens(3), tokens(4)), dynamic_shapes=({2: Dim.AUTO}, {2: Dim.AUTO}))
    assert "needs one value: past.shape[2] = 4." in caplog.text
