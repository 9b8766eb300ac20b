import os
import platform

import pytest

from docc.compiler import Options
from docc.compiler.driver import optimise
from docc.ops import Tensor
from docc.passes.implement import cheapest
from docc.plugins import find_target
from docc.sdfg import Graph, Role
from docc.sdfg.dtypes import float32
from docc.sdfg.symbolic import dense_strides, symbol
from docc.testing import assert_matches_interpreter

# The three sizes of vector. Each seed takes the next, so each kind of test meets them all.
ARCHES = ["", ":x86-64-v3", "", ":x86-64-v2"] if platform.machine() == "x86_64" else [""]


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["DOCC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["DOCC_DEBUG"] = "verify"


class Program:
    """An SDFG under construction, which checks itself against the interpreter."""

    def __init__(self, target):
        self.target, self.graph, self.sizes = target, Graph("test"), {}

    def symbol(self, value, low=1):
        size = symbol(f"n{len(self.sizes)}", low=low)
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

    def optimised(self, fast_math=True):
        return optimise(self.sdfg, self.target, fast_math, cheapest, lambda *_: None)

    def check(self, inputs=None, threads=(1, 2, 7), **options):
        """Gives the listing after the passes."""
        settings = {"inputs": inputs, "sizes": self.sizes, "threads": threads}
        return assert_matches_interpreter(
            self.sdfg, self.target, options=Options(**options), **settings
        ).sdfg


@pytest.fixture
def program(request):
    seed = getattr(request.node, "callspec", None) and request.node.callspec.params.get("seed")
    return Program(find_target("openmp" + ARCHES[(seed or 0) % len(ARCHES)]))
