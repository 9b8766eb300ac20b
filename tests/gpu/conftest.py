"""These tests run on the stand-in driver. With DOCC_TEST_GPU=cuda or rocm, on a real GPU."""

import os
import warnings
from contextlib import nullcontext

import pytest

from docc.compiler import Options
from docc.ops import Tensor
from docc.plugins import find_target
from docc.sdfg import Graph, Role
from docc.sdfg.dtypes import float32
from docc.sdfg.strides import dense_strides
from docc.sdfg.symbolic import symbol
from docc.testing import assert_matches_interpreter
from docc.testing.gpu import StandIn

REAL = os.environ.get("DOCC_TEST_GPU")
TARGETS = [REAL] if REAL else ["cuda:sm_90", "rocm:gfx942"]


@pytest.fixture(scope="session")
def _gpu_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("gpu-cache"))


@pytest.fixture(autouse=True)
def _environment(monkeypatch, _gpu_cache):
    monkeypatch.setenv("DOCC_CACHE_DIR", _gpu_cache)
    monkeypatch.setenv("DOCC_DEBUG", "verify")
    # Or the plain kernels would pass for a matrix instruction that has failed its check.
    warnings.filterwarnings("error", "docc: a matrix instruction")


@pytest.fixture(params=TARGETS)
def spec(request):
    return request.param


@pytest.fixture
def _driver(spec, need):
    need("g++", target=spec)
    with nullcontext() if REAL else StandIn(find_target(spec)).installed() as stand_in:
        yield stand_in


@pytest.fixture
def target(spec, _driver):
    return find_target(spec)


@pytest.fixture
def stand_in(_driver):
    if REAL:
        pytest.skip("looks into the stand-in driver")
    return _driver


class Program:
    """An SDFG under construction, which checks itself against the interpreter."""

    def __init__(self, target):
        self.target, self.graph, self.sizes = target, Graph("test"), {}

    def symbol(self, value, low=1):
        size = symbol(f"n{len(self.sizes)}", low=low, hint=value)
        self.graph.symbols.append(size)
        self.sizes[size] = value
        return size

    def input(self, *shape, dtype=float32, role=Role.INPUT, order=None):
        strides = dense_strides(shape, order)
        return Tensor(self.graph, self.graph.declare(dtype, shape, role, strides).field)

    def parameter(self, *shape, dtype=float32):
        return self.input(*shape, dtype=dtype, role=Role.PARAMETER)

    def output(self, *tensors):
        for tensor in tensors:
            self.graph.store(tensor.field, Role.OUTPUT)

    @property
    def sdfg(self):
        return self.graph.finish()

    def check(self, inputs=None, sizes=None, **options):
        settings = {"inputs": inputs, "sizes": sizes or self.sizes, "threads": [1]}
        return assert_matches_interpreter(
            self.sdfg, self.target, options=Options(**options), **settings
        )


@pytest.fixture
def program(target):
    return Program(target)
