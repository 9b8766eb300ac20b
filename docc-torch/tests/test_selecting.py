"""Exports whose sizes depend on data."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import docc.pytorch
from docc.errors import OutOfRangeError, UnsupportedError
from docc.runtime import GraphExecutor


class Forward(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def agrees(model, folder, example, *others):
    """With any number of rows. Each input runs twice, since a second call takes a shortcut."""
    shapes = [{0: Dim("rows", max=64)}]
    run = GraphExecutor(docc.pytorch.export(model, (example,), folder, dynamic_shapes=shapes))
    for x in (example, *others) * 2:
        with torch.no_grad():
            wanted = torch.utils._pytree.tree_leaves(model(x))
        torch.testing.assert_close([*map(torch.as_tensor, run(x.numpy()))], wanted, equal_nan=True)
    return run


def inputs():
    torch.manual_seed(0)
    x = torch.randn(6, 4)
    one = torch.zeros(6, 4).index_put_((torch.tensor(2), torch.tensor(3)), torch.tensor(1.0))
    return x, x.abs(), -x.abs(), one, torch.randn(64, 4).round(), x[:1]


def test_masks_pick_rows_and_elements(tmp_path):
    def function(x):
        mask, y = x > 0, x.clone()
        y[mask] = x[mask].sqrt()
        picked = x[mask[:, 0]]
        return (
            *(mask.nonzero(), torch.where(mask), x[mask], x.masked_select(mask[:, :1]), y),
            *(x[:, mask[0]], picked.sum(0), picked.softmax(1).flatten(), torch.cat([picked, x])),
        )

    run = agrees(Forward(function), tmp_path, *inputs())
    assert run.output_shapes[0] == ("count0", 2)


def test_masks_among_other_indices(tmp_path):
    def function(x):
        rows, cube, last = x[:, 0] > 0, x[:, :, None] * x[:, None], torch.tensor([-1])
        two = torch.arange(4) % 2 == 0
        columns, (y, z, w) = x[rows].argmax(1), (x.clone() for _ in range(3))
        y[rows, columns] = 7.0
        z[rows, last] += x[rows, 1]
        w[:, two] = x[:, :2]
        return (
            *(x[rows, columns], cube[rows, :, last], cube[x > 0, torch.tensor([[0], [2]])]),
            *(x[rows, last], x.index_put((rows, last), torch.tensor(2.0), True), y, z, w),
        )

    agrees(Forward(function), tmp_path, *inputs())


def test_unique(tmp_path):
    def function(x):
        whole, asked = x.round(), {"return_inverse": True, "return_counts": True}
        return whole.unique(**asked), whole.long().unique(), whole.unique_consecutive(**asked)

    agrees(Forward(function), tmp_path, *inputs())


def test_an_item_is_a_size_or_a_position(tmp_path):
    def function(x):
        count = (x[:, 0] > 0).sum().item()
        torch._check(count >= 0)
        torch._check(count <= x.shape[0])
        kept = x[: (x[0, 0] * 9).long().item()]
        return x[:count] * 2, torch.arange(count), kept + 1, x[:, x[0].argmax().item()] * 3

    agrees(Forward(function), tmp_path, *inputs())


def test_layers_take_a_selection_that_may_be_empty(tmp_path):
    images = Forward(lambda x: x[x[:, 0] > 0].unflatten(1, (2, 2, 1)))
    layers = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ConvTranspose2d(3, 2, 2, 2)
    layers[1].running_mean.normal_(), layers[1].running_var.uniform_(1, 2)
    agrees(nn.Sequential(images, *layers).eval(), tmp_path, *inputs())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(4, 3)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 24), nn.SiLU(), nn.Linear(24, 4)) for _ in range(3)
        )

    def forward(self, x):
        weights, choice = self.router(x).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for n, expert in enumerate(self.experts):
            rows, slots = torch.where(choice == n)
            total = total.index_add(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return total


def test_a_mixture_of_experts_with_idle_ones(tmp_path):
    agrees(Experts().eval(), tmp_path, *inputs(), torch.ones(5, 4))


def test_what_tracing_took_for_granted_is_checked(tmp_path):
    x = torch.tensor([[1.0, -2, 3, -4]] * 2)
    run = agrees(Forward(lambda x: x[x > 0] + x[x < 0]), tmp_path, x)
    with pytest.raises(OutOfRangeError):
        run(x.abs().numpy())
    assert run(x.numpy())[0].tolist() == [-1] * 4


def test_a_count_of_one_does_not_pass_a_squeeze_unnoticed(tmp_path):
    x, *_, one, _, _ = inputs()
    run = agrees(Forward(lambda x: (x > 0).nonzero().squeeze()), tmp_path, x)
    with pytest.raises(OutOfRangeError):
        run(one.numpy())


def test_a_size_without_a_limit_is_refused(tmp_path):
    model = nn.Sequential(Forward(lambda x: torch.ones(x.sum().long().item()).exp() + 1))
    message = rf"1 reason:\n.*how large it can be\n +in '0' at {__file__}:\d+\n.*torch._check"
    with pytest.raises(UnsupportedError, match=message):
        docc.pytorch.export(model, (torch.ones(3),), tmp_path)


@pytest.mark.parametrize("holds", [lambda x: (x > 0).all().item(), lambda x: x.sum().item() == 3])
def test_a_check_that_settles_its_own_value_is_kept(exported, holds):
    class Checked(torch.nn.Module):
        def forward(self, x):
            torch._check(holds(x))
            return x * 2

    run = exported(Checked(), torch.tensor([1, 2]))
    assert run(torch.tensor([2, 1]))[0].tolist() == [4, 2]
    with pytest.raises(IndexError):
        run(torch.tensor([2, 0]))
