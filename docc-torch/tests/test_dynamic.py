"""Sizes and numbers that are known only at run time."""

import math

import pytest
import torch
import torch.nn.functional as F

SIZES = {
    "sum": lambda x: torch.cat([x, x[1:], x]),
    "product": lambda x: x.reshape(-1) * 2,
    "quotient": lambda x: x[::3] + x.shape[0] // 2,
    "remainder": lambda x: F.pad(x, (0, 1 + x.shape[0] % 4)),
    "negative divisor": lambda x: x + x.shape[0] // -4 + x.shape[0] % (2 - 3 * x.shape[1]),
    "extreme": lambda x: x.new_ones(torch.sym_max(*x.shape), torch.sym_min(x.shape[0], 9)),
    "power": lambda x: torch.arange(x.shape[0] ** 2),
    "rounded float": lambda x: F.interpolate(x[None], scale_factor=1.5),
    "float of a size": lambda x: x / math.sqrt(x.shape[1]) + x.shape[0] / x.shape[1],
    "bool of a size": lambda x: x * (x.shape[0] > x.shape[1]),
    "returned": lambda x: (x + 1, x.shape[0] * 2, x.numel() / 4, (x + 1)[x.shape[0] // 2 :]),
}


@pytest.mark.parametrize("name", SIZES)
def test_one_graph_serves_every_size(compiled, name):
    function = compiled(SIZES[name], dynamic=True)
    for shape in [(7, 5), (8, 13), (33, 6)]:
        function.check(torch.randn(shape))
    assert len(function.graphs) == 1


def test_sizes_of_zero_and_one(compiled):
    function = compiled(lambda x: (x.sum(0), x * 2), dynamic=True)
    for rows in (5, 1, 0, 2):
        function.check(torch.randn(rows, 3))


def test_a_size_that_may_be_anything(compiled):
    function = compiled(lambda x: (x.sum(0), x * 2))
    for rows in (5, 1, 0, 2):
        x = torch.randn(rows, 3)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        function.check(x)
    assert len(function.graphs) == 1


def test_strides_are_arguments_too(compiled):
    function = compiled(lambda x: x.sum(1), dynamic=True)
    for width in (9, 12, 31):
        function.check(torch.randn(4, width)[:, :5])
    assert len(function.graphs) == 1


def test_integer_arguments(compiled):
    function = compiled(lambda x, k: x * k + k // 3 - k % 5, dynamic=True)
    for k in (7, -8, 2**40, 3):
        function.check(torch.arange(5), k)
    assert len(function.graphs) == 1


def test_float_arguments(compiled):
    function = compiled(lambda x, k: x * k + (k * 0.1 + 3), dynamic=True)
    for k in (0.5, -3.25, 1e30, 2.0):
        function.check(torch.randn(5), k)
    assert len(function.graphs) == 1


def test_a_float_read_from_a_tensor(compiled):
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        function = compiled(lambda x: (x * (x.max().item() * 2 + 1), x.min().item()))
        for _ in range(2):
            function.check(torch.randn(5))


def test_an_integer_read_from_a_tensor(compiled):
    function = compiled(lambda x: x * (x.min().item() // 3 + 1))
    for low in (-7, 4):
        function.check(torch.arange(low, low + 5, dtype=torch.int32))


def test_bounds_reach_the_sdfg(compiled):
    x = torch.randn(8)
    torch._dynamo.mark_dynamic(x, 0, min=4, max=100)
    function = compiled(lambda x: x + 1)
    function.check(x)
    assert "symbol s0: 4 to 100" in function.graphs[0]["sdfg"]


def test_the_sdfg_does_not_depend_on_the_example_or_on_names(compiled):
    first, second = compiled(lambda x: x.sum(0), True), compiled(lambda other: other.sum(0), True)
    first.check(torch.randn(5, 7))
    second.check(torch.randn(6, 9))
    assert second.graphs[0]["cache_hit"]


def test_an_index_out_of_range_raises_and_the_next_call_works(compiled):
    function, table = compiled(lambda table, i: table[i] * 2), torch.randn(1000, 64)
    positions = torch.arange(1000)
    function.check(table, positions)
    with pytest.raises(IndexError):
        function(table, positions + 1)
    function.check(table, positions - 1)


def test_division_by_zero_raises_and_the_next_call_works(compiled):
    function, x = compiled(lambda a, b: a // b), torch.arange(1, 100_000)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        function(x, x - 77_777)
    function.check(x, x + 1)
