import pytest
import torch
from torch._higher_order_ops import while_loop

from docc.errors import DoccPerformanceWarning


@pytest.mark.parametrize("dynamic", [False, True])
def test_cond(compiled, dynamic):
    layer = torch.nn.Linear(4, 4)

    def function(x):
        def constant(x):
            return x * torch.tensor([1.0, 2.0, 3.0, 4.0]), x.amax(1)

        y, z = torch.cond(x.sum() > 0, lambda x: (layer(x), x.sum(1)), constant, (x * 2,))
        return y + 1, z

    function = compiled(function, dynamic)
    for sign in (1, -1):
        function.check(torch.rand(3, 4) * sign)
    assert len(function.graphs) == 1
    assert "branch" in function.graphs[0]["sdfg"]


def test_cond_on_a_size(compiled):
    def function(x):
        return torch.cond(x.shape[0] > 4, lambda x: x + x.shape[0], lambda x: -x, (x,))

    function = compiled(function, dynamic=True)
    for size in (3, 9):
        function.check(torch.randn(size))
    assert len(function.graphs) == 1


def test_the_branch_not_taken_does_not_fault(compiled):
    def function(x, i):
        return torch.cond(i.max() < 3, lambda x, i: x[i], lambda x, i: x[:2] * 2, (x, i))

    function = compiled(function)
    for i in ([0, 2], [0, 9]):
        function.check(torch.randn(3), torch.tensor(i))


def collatz(n):
    def step(n, count):
        return torch.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, (n,)), count + 1

    return while_loop(lambda n, _: n != 1, step, (n, torch.zeros_like(n)))[1]


def test_a_branch_in_a_loop(compiled):
    function = compiled(collatz)
    assert [function(torch.tensor(n)).item() for n in (27, 1, 6)] == [111, 0, 8]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loop_whose_state_crosses_over(compiled, dynamic):
    def function(a, b, weight, steps):
        def step(i, a, b):
            return i + 1, b.clone(), (a @ weight).tanh()

        return while_loop(lambda i, a, b: i < steps, step, (torch.tensor(0), a, b))[1:]

    function = compiled(function, dynamic)
    for steps in (3, 0, 4):
        function.check(torch.randn(3, 5), torch.randn(3, 5), torch.randn(5, 5), torch.tensor(steps))


def test_a_loop_that_counts_in_a_python_integer(compiled):
    def function(x):
        count, y = while_loop(lambda i, x: x.sum() < 100, lambda i, x: (i + 1, x * 2 + i), (0, x))
        return y * count, count

    function = compiled(function)
    for start in (1.0, 9.0, 500.0):
        function.check(torch.full((3,), start))


def test_a_fallback_inside_a_loop(compiled):
    def function(x):
        def step(i, x):
            return i + 1, torch.special.airy_ai(x + 1) / 4

        return while_loop(lambda i, x: i < 3, step, (torch.tensor(0), x))[1] * 2

    function = compiled(function, fallback="warn")
    with pytest.warns(DoccPerformanceWarning, match="airy_ai"):
        function.check(torch.randn(8))
    assert "while_loop" not in function.fallbacks


def test_branches_of_different_shapes_run_in_pytorch(compiled):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x[:2] * 2, lambda x: x + 1, (x,)).sum() + 1

    function = compiled(function, fallback="warn")
    with pytest.warns(DoccPerformanceWarning, match="cond"):
        for sign in (1, -1):
            function.check(torch.rand(5) * sign)
