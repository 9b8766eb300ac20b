"""Operators that run in PyTorch, in the middle of a native call."""

import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F

from docc.errors import DoccPerformanceWarning

pytestmark = pytest.mark.filterwarnings("ignore::docc.errors.DoccPerformanceWarning")

seen = []


@torch.library.custom_op("docc_tests::remember", mutates_args=())
def remember(x: torch.Tensor, factor: float) -> torch.Tensor:
    if x.isnan().any():
        raise ValueError("remember got a NaN")
    seen.append(x)
    return x * factor


@torch.library.custom_op("docc_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("docc_tests::shorten", mutates_args=())
def shorten(x: torch.Tensor) -> torch.Tensor:
    return x[:1].clone()


@torch.library.custom_op("docc_tests::count_alive", mutates_args=())
def count_alive(x: torch.Tensor) -> torch.Tensor:
    result = x + sum(earlier() is not None for earlier in seen)
    seen.append(weakref.ref(x))
    return result


remember.register_fake(lambda x, factor: torch.empty_like(x))
shorten.register_fake(torch.empty_like)
count_alive.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def _forget():
    seen.clear()


def spectral(x):
    spectrum = torch.fft.rfft(x.sin())
    return torch.fft.irfft(spectrum.sqrt() * spectrum.abs().sigmoid(), x.shape[-1]) + x, spectrum


def complex_view(x):
    z = torch.view_as_complex((x + 1)[:, :4].reshape(-1, 2))
    return torch.view_as_real(z.sin() * (x * 3).exp().sum()) * 2, z


OPERATORS = {
    "linalg": lambda x: torch.linalg.solve(x @ x.t() + 4 * torch.eye(len(x)), x.cos()) * 2,
    "several results": lambda x: [part + 1 for part in torch.linalg.eigh(x[:3, :3] * 2)],
    "fft": spectral,
    "complex view": complex_view,
    "random": lambda x: (torch.rand_like(x.t() + 1) + torch.randn(len(x)), F.dropout(x) * 2),
    "custom": lambda x: remember(x.t() + 1, 2.0).relu(),
    "float8": lambda x: (x * 2).to(torch.float8_e4m3fn).float() + 1,
    "mask": lambda x: (x + 1)[x > 0].sum() * x,
    "nonzero": lambda x: ((found := (x > 0).nonzero()) + 1, x * found.shape[0]),
    "integer item": lambda x: x[(x[0, 0] > 0).long().item()] * 2,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", OPERATORS)
def test_results_match(compiled, name, dynamic):
    function = compiled(OPERATORS[name], dynamic, fallback="warn")
    for rows in (4, 5) if dynamic else (4, 4):
        function.check(torch.randn(rows, 6), rtol=1e-4, atol=1e-4)
    assert function.fallbacks


def test_the_rest_of_the_graph_stays_native(compiled):
    function = compiled(lambda x: remember(x.sin(), 2.0).cos(), fallback="warn")
    function.check(torch.randn(4))
    assert function.fallbacks == {"docc_tests.remember.default"}


def test_one_warning_names_every_operator(compiled):
    function = compiled(
        lambda x: remember(x, 2.0) + remember(x, 3.0).cumsum(0) + torch.rand(4), fallback="warn"
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(torch.randn(4))
        function(torch.randn(4))
    (message,) = [str(w.message) for w in caught if w.category is DoccPerformanceWarning]
    assert message.count("docc_tests.remember") == 1
    assert "rand" in message


def test_fallback_error_names_every_operator(compiled):
    with pytest.raises(Exception, match=r"UnsupportedError.*docc_tests\.remember.*rand"):
        compiled(lambda x: remember(x, 2.0) + torch.rand(4))(torch.randn(4))


def test_an_operator_may_keep_its_operand(compiled):
    function = compiled(lambda x: remember(x + 1, 2.0) + 1, fallback="warn")
    function(torch.zeros(3))
    function(torch.ones(3))
    assert [x.tolist() for x in seen] == [[1, 1, 1], [2, 2, 2]]


def test_operands_are_freed_as_the_call_goes_on(compiled):
    function = compiled(
        lambda x: count_alive(count_alive(count_alive(x + 1) + 1) + 1), fallback="warn"
    )
    assert function(torch.zeros(1)).item() == 3


def test_a_mutating_operator(compiled):
    def function(x):
        y = x + 1
        double_(y[1:])
        double_(x)
        return y + x

    function, x = compiled(function, fallback="warn"), torch.ones(3)
    assert function(x).tolist() == [4, 6, 6]
    assert x.tolist() == [2, 2, 2]
    assert function.fallbacks == {"docc_tests.double_.default"}


def test_an_exception_passes_through_and_the_next_call_works(compiled):
    function = compiled(lambda x: remember(x.sqrt(), 2.0) + 1, fallback="warn")
    with pytest.raises(ValueError, match="remember got a NaN"):
        function(-torch.ones(3))
    function.check(torch.ones(3))


def test_checks_with_no_result_still_run(compiled):
    function = compiled(lambda x: torch.linalg.inv(x * 2) + 1, fallback="warn")
    function.check(torch.eye(3))
    with pytest.raises(torch.linalg.LinAlgError):
        function(torch.zeros(3, 3))


def test_a_result_of_the_wrong_shape_is_refused(compiled):
    with pytest.raises(RuntimeError, match=r"shorten.* returned .*\[1\].* promised .*\[3\]"):
        compiled(lambda x: shorten(x) + 1, fallback="warn")(torch.ones(3))
