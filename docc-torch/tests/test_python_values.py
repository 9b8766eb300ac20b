"""Values that PyTorch accepts and C would get wrong: odd bytes as bools, and large integers."""

import operator
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import docc.pytorch
from docc.errors import InputError, OutOfRangeError
from docc.pytorch.translate.sizes import Sizes
from docc.runtime import GraphExecutor

BYTES = torch.tensor([0, 255, 1, 2, 128, 0, 254, 64], dtype=torch.uint8).repeat(8, 5)


class Masked(torch.nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("held", mask.flip(1).view(torch.bool))

    def forward(self, x, raw, given):
        results = [torch.cond(given[0, 3], torch.sin, torch.cos, (x,))]
        for m in (given, self.held, raw.view(torch.bool)):
            results += [x * m, m.sum(), m.cumsum(1), ~m, m & (x > 0), m == (x > 0), m.all(0)]
            results.append(F.scaled_dot_product_attention(*[x.t()[None, None, :8]] * 3, m[:, :8]))
        return results


@pytest.mark.filterwarnings("ignore::docc.errors.DoccPerformanceWarning")
@pytest.mark.parametrize("compiler", ["", "gcc"], ids=["preferred", "gcc"])
def test_any_byte_but_zero_is_true(compiled, monkeypatch, compiler):
    if compiler and not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("DOCC_CC", compiler)
    x, plain = torch.randn(BYTES.shape), BYTES.clamp(max=1)
    got = compiled(Masked(BYTES), fallback="warn")(x, BYTES, BYTES.clone().view(torch.bool))
    torch.testing.assert_close(got, Masked(plain)(x, plain, plain.bool()))


def test_a_hash_of_an_integer_is_exact(compiled):
    function = compiled(lambda x, n: x + n * 6364136223846793005 % 1000003, dynamic=True)
    for n in (3, 12345, -(2**62)):
        function.check(torch.zeros(1, dtype=torch.int64), n)


@pytest.mark.parametrize(
    ("formula", "fitting", "too_large"),
    [
        (lambda n: n * n // 10**15, 3_000_000_000, 4_000_000_000),
        (lambda n: n * n * n, -2_000_000, 3_000_000),
        (lambda n: (n + 5) % 7, 2**63 - 6, 2**63 - 5),
        (lambda n: max(n * 4, 9), 2**61 - 1, 2**61),
        (lambda n: n % 1000, 2**63 - 1, 2**64 + 7),
    ],
)
def test_arithmetic_on_an_argument_is_exact_or_raises(compiled, formula, fitting, too_large):
    function, x = compiled(lambda x, n: x + formula(n), dynamic=True), torch.zeros(1).long()
    for n in (3, fitting):
        function.check(x, n)
    try:
        result = function(x, too_large)
    except OverflowError as error:
        assert "64-bit" in str(error)
    else:
        assert result.item() == formula(too_large)


def test_arithmetic_on_a_size_is_exact_or_raises_in_an_export(tmp_path):
    class Hashed(torch.nn.Module):
        def forward(self, x):
            return x + x.shape[0] ** 5 % 1000003

    shapes = ({0: Dim("n")},)
    run = GraphExecutor(docc.pytorch.export(Hashed(), torch.zeros(3), tmp_path, None, shapes))
    assert run(torch.zeros(100))[0][0] == 100**5 % 1000003
    with pytest.raises(InputError, match="too large"):
        run(torch.zeros(10_000))


def test_ordinary_sizes_are_not_checked(compiled, monkeypatch):
    declared, declare = [], Sizes._declare
    monkeypatch.setattr(Sizes, "_declare", lambda *args: declared.append(args[1]) or declare(*args))

    def function(x):
        rows, columns = x.shape
        return x.view(rows * columns)[(rows + 1) // 2 :] * (rows * columns * 64 + 1)

    compiled(function, dynamic=True).check(torch.randn(5, 3))
    assert declared and all(expression.is_Symbol for expression in declared)


LOWEST, HIGHEST = -(2**63), 2**63 - 1
EDGES = [LOWEST, LOWEST + 1, -(2**32), -3037000500, -1, 1, 2, 2**31, 3037000499, 2**62, HIGHEST]


@pytest.mark.parametrize(
    "operation",
    [
        operator.add,
        operator.sub,
        operator.mul,
        operator.floordiv,
        lambda a, b: -a,
        lambda a, b: abs(b),
    ],
)
def test_arithmetic_on_items_is_exact_or_raises(compiled, operation):
    function = compiled(lambda a, b: torch.zeros_like(a) + operation(a.item(), b.item()))
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for a in EDGES:
            for b in EDGES:
                if LOWEST <= operation(a, b) <= HIGHEST:
                    assert function(torch.tensor(a), torch.tensor(b)) == operation(a, b)
                else:
                    with pytest.raises(OutOfRangeError):
                        function(torch.tensor(a), torch.tensor(b))
