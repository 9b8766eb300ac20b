"""Programs that use more of PyTorch than operators on dense tensors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::docc.errors.DoccPerformanceWarning")


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * x


def autocast_inside(x):
    with torch.autocast("cpu"):
        y = x @ torch.eye(8)
    return y, x @ x.t()


def reshaped_in_place(x):
    y = x + 1
    return y.t_().unsqueeze_(0).relu_()


NATIVE = {
    "checkpoint": lambda x: checkpoint(torch.sigmoid, x + 1, use_reentrant=False),
    "autograd function": lambda x: Square.apply(x) + 1,
    "vmap": lambda x: torch.vmap(lambda row: row.softmax(0) @ x.t())(x),
    "autocast inside": autocast_inside,
    "reshaped in place": reshaped_in_place,
    "out argument": lambda x: torch.add(x, 1, out=torch.empty_like(x)),
    "no input": lambda x: torch.arange(5.0).cumsum(0),
    "numpy": lambda x: torch.from_numpy(x.numpy().sum(0) * 2),
}


@pytest.mark.parametrize("name", NATIVE)
def test_functions(compiled, name):
    compiled(NATIVE[name]).check(torch.randn(4, 8))


def tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    return model


MODULES = {
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3)),
    "tied": tied,
}


@pytest.mark.parametrize("name", MODULES)
def test_modules(compiled, name):
    compiled(MODULES[name]().eval()).check(torch.randn(2, 4, 8))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(compiled, kind):
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled(kind(8, 6).eval()).check(torch.randn(3, 2, 8))


def test_a_batch_norm_in_training_updates_its_statistics(compiled):
    model, x = nn.BatchNorm1d(4), torch.randn(6, 4)
    twin, function = copy.deepcopy(model), compiled(model)
    for _ in range(2):
        torch.testing.assert_close(function(x), twin(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    function.eager.eval()
    function.check(x)


def test_results_that_depend_on_weights_alone_are_new_tensors(compiled):
    layer = nn.Linear(4, 4)
    function = compiled(lambda: (layer.weight.exp(), layer.weight.t()))
    for _ in range(2):
        computed, view = function.check()
        computed.zero_()
    assert view.data_ptr() == layer.weight.data_ptr()


def test_weights_at_odd_addresses_and_with_odd_strides(compiled):
    weight, bias = nn.Parameter(torch.randn(40, 67)[:, 3:].t()), nn.Parameter(torch.randn(65)[1:])
    compiled(lambda x: F.linear(x, weight, bias)).check(torch.randn(401)[1:].view(10, 40))


def test_an_input_reshaped_in_place(compiled):
    x = torch.randn(2, 3)
    expected = x.t() + 1
    torch.testing.assert_close(compiled(lambda x: x.t_() + 1, fullgraph=False)(x), expected)
    assert x.shape == (3, 2)


def test_a_change_of_the_gradient_mode_outlasts_the_call(compiled):
    def function(x):
        torch.set_grad_enabled(False)
        return x + 1

    for _ in range(2):
        torch.compiler.reset()
        with torch.enable_grad():
            compiled(function)(torch.ones(2))
            assert not torch.is_grad_enabled()


def test_a_tensor_subclass(compiled):
    a, b = torch.randn(3, 4), torch.randn(3, 4)
    y = compiled(lambda x: x.sin().sum(0))(TwoTensor(a, b))
    torch.testing.assert_close((y.a, y.b), (a.sin().sum(0), b.sin().sum(0)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_runs_in_pytorch(compiled):
    def function(x):
        return flex_attention(x + 1, x, x, lambda score, b, h, q, k: score + (q - k)) * 2

    function = compiled(function, fallback="warn")
    function.check(torch.randn(1, 2, 8, 16), rtol=1e-4, atol=1e-4)
    assert function.fallbacks == {"flex_attention"}


def test_a_failed_assertion_raises(compiled):
    def function(x):
        torch._assert_async((x > 0).all(), "not positive")
        return x.log()

    function = compiled(function, fallback="warn")
    function.check(torch.ones(3))
    with pytest.raises(RuntimeError, match="not positive"):
        function(-torch.ones(3))


def test_a_generator_of_ones_own(compiled):
    generator = torch.Generator()
    function = compiled(
        lambda x: (x + torch.rand(3, generator=generator)) * 2, fullgraph=False, fallback="warn"
    )
    generator.manual_seed(1)
    expected = function.eager(torch.ones(3))
    generator.manual_seed(1)
    torch.testing.assert_close(function(torch.ones(3)), expected)
