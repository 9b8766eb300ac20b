"""Random programs of `docc.ops`, compiled and compared with the interpreter.

Single operators seldom give the passes anything to fuse. `DOCC_TEST_PROGRAMS=500` tries more.
"""

import math
import os
import random

import numpy as np
import pytest

from docc.compiler import Options
from docc.errors import GraphError
from docc.ops import (
    Tensor,
    arithmetic,
    assembly,
    convolution,
    indexing,
    pooling,
    products,
    reductions,
    resampling,
    scattering,
    sequences,
    views,
)
from docc.ops.pointwise import convert, where
from docc.passes.simplify import remove_dead_nodes
from docc.plugins import find_target
from docc.sdfg import Graph, Role
from docc.sdfg.dtypes import float32, int8, int32
from docc.sdfg.symbolic import evaluate, symbol
from docc.testing import assert_matches_interpreter

EXTENTS = [1, 2, 3, 4, 5, 8, 17, 32, 35]


class Program:
    """Its values are small whole numbers, so no order of rounding can tip a comparison."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        size = symbol("n")
        self.sizes = {size: self.random.choice(EXTENTS)} if seed % 3 == 0 else {}
        self.graph = Graph("program", self.sizes)
        shape = [*self.sizes, *self.random.choices(EXTENTS, k=self.random.randint(1, 3))][:3]
        self.values = [self.input(self.random.sample(shape, len(shape)))]

    def input(self, shape, dtype=float32):
        fixed = all(isinstance(extent, int) for extent in shape)
        role = self.random.choice([Role.INPUT, Role.PARAMETER]) if fixed else Role.INPUT
        return Tensor(self.graph, self.graph.declare(dtype, shape, role).field)

    def partner(self, x):
        """An earlier value of the same shape, or a new one that broadcasts to it."""
        fitting = [y for y in self.values if y.shape == x.shape and y is not x]
        if fitting and self.random.random() < 0.7:
            return self.random.choice(fitting)
        return self.input([self.random.choice([1, extent]) for extent in x.shape])

    def step(self, x):
        choose, dim = self.random.choice, self.random.randrange(x.rank)
        few, keep, extent = choose([1, 2, 3]), choose([True, x.rank == 1]), x.shape[dim]

        def places():
            return self.input([choose(EXTENTS)], int32) % extent

        def convolved():
            image, groups = views.unsqueeze(x, 0), choose([1, x.shape[0]])
            window = [choose([1, 3])] * (x.rank - 1)
            weight = self.input([groups * few, x.shape[0] // groups, *window])
            groups = groups if isinstance(groups, int) else 0
            return views.select(convolution.conv(image, weight, None, few, 1, 1, groups), 0, 0)

        return choose(
            [
                lambda: x + self.partner(x),
                lambda: x - self.partner(x),
                lambda: x * arithmetic.sign(self.partner(x)),
                lambda: arithmetic.maximum(x, self.partner(x)),
                lambda: where(self.partner(x) > 0, x, few),
                lambda: convert(convert(x, int8) // few, float32),
                lambda: views.transpose(x, dim, -1),
                lambda: views.reshape(x, (-1, *x.shape[dim + 1 :])),
                lambda: views.reshape(x, x.shape[::-1]),
                lambda: views.slice_along(x, dim, choose([0, 1, -3]), None, few),
                lambda: views.flip(x, [dim]),
                lambda: views.roll(x, few, dim),
                lambda: views.repeat(x, [few if d == dim else 1 for d in range(x.rank)]),
                lambda: assembly.cat([x, views.expand(self.partner(x), x.shape)], dim),
                lambda: assembly.pad(x, [few, choose([0, 2])], value=choose([0, 5])),
                lambda: assembly.pad(x, [0, few], choose(["replicate", "circular"])),
                lambda: assembly.slice_scatter(x, self.input([]), dim, 1, None, few),
                lambda: reductions.total(x, dim, keep),
                lambda: x - reductions.amax(x, dim, True),
                lambda: x + reductions.total(arithmetic.sign(x), [*{dim, x.rank - 1}], True),
                lambda: convert(reductions.argmin(x, dim, keep), float32),
                lambda: sequences.cumsum(x, dim),
                lambda: sequences.sort(x, dim)[0],
                lambda: indexing.index_select(x, dim, places()),
                lambda: scattering.index_update(x, dim, places(), few, choose(["set", "add"])),
                lambda: pooling.max_pool(x, pooling.sliding(x, [3] * min(x.rank, 2), few, 1)),
                lambda: resampling.resize_nearest(x, [choose(EXTENTS)]),
                lambda: products.linear(x, self.input([choose(EXTENTS), x.shape[-1]])),
                lambda: views.transpose(x, -min(x.rank, 2), -1) @ arithmetic.sign(x),
                convolved,
            ]
        )()

    def finish(self, length):
        while len(self.values) < length:
            try:
                y = self.step(self.random.choice(self.values[-2:]))
            except GraphError:
                continue
            count = math.prod(evaluate(extent, self.sizes) for extent in y.shape)
            if y.rank and 0 < count < 20_000:
                self.values.append(y)
        for y in (*self.values[-2:], self.random.choice(self.values)):
            self.graph.store(y.field, Role.OUTPUT)
        return remove_dead_nodes(self.graph.finish())


@pytest.mark.parametrize("seed", range(int(os.environ.get("DOCC_TEST_PROGRAMS", "10"))))
def test_a_random_program(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path))
    program, generator = Program(seed), np.random.default_rng(seed)
    sdfg = program.finish(length=12)
    inputs = [
        generator.integers(-2, 3, [evaluate(n, program.sizes) for n in x.shape], np.int8).astype(
            x.dtype.numpy
        )
        for x in sdfg.inputs
    ]
    # Strict math rules out Winograd's transforms, whose results are not whole.
    options = Options(math="strict")
    assert_matches_interpreter(
        sdfg, find_target("openmp"), inputs=inputs, sizes=program.sizes, options=options
    )
