import pytest
import torch
from torch.utils._pytree import tree_leaves

import docc.pytorch
from docc.runtime import GraphExecutor


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _fresh_inference_state():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Forward(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(scope="session")
def as_module():
    return Forward


@pytest.fixture
def exported(tmp_path):
    def export(model, inputs, **options):
        run = GraphExecutor(docc.pytorch.export(model, inputs, tmp_path / "model", **options))
        run.set_output_type("torch")
        return run

    return export


class Compiled:
    """A function under `torch.compile`, with what `on_compile` was told about its graphs."""

    def __init__(self, function, dynamic=None, fullgraph=True, **options):
        self.eager, self.graphs = function, []
        options = {"fallback": "error", "on_compile": self.graphs.append, **options}
        self.compiled = torch.compile(
            function, backend="docc", dynamic=dynamic, fullgraph=fullgraph, options=options
        )

    def __call__(self, *args):
        return self.compiled(*args)

    @property
    def fallbacks(self):
        return {name for graph in self.graphs for name in graph["fallbacks"]}

    def check(self, *args, **tolerances):
        """Call it, and compare values, types and strides with eager's."""
        with torch.random.fork_rng():
            expected = self.eager(*args)
        actual = self.compiled(*args)
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
        assert _steps(actual) == _steps(expected)
        return actual


def _steps(outputs):
    """The strides that lead to an element. PyTorch gives the others no meaning."""
    return [
        [stride for stride, extent in zip(x.stride(), x.shape, strict=True) if extent > 1]
        for x in tree_leaves(outputs)
        if isinstance(x, torch.Tensor) and x.layout is torch.strided and x.numel()
    ]


@pytest.fixture
def compiled():
    return Compiled
