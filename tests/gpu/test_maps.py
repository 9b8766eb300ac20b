"""Maps, reductions, updates, scans and sorts, against the interpreter."""

from random import Random

import numpy as np
import pytest

from docc.compiler import compile_sdfg
from docc.ops import (
    activations,
    assembly,
    indexing,
    normalization,
    pointwise,
    pooling,
    reductions,
    scattering,
    sequences,
    views,
)
from docc.sdfg import interpret
from docc.sdfg.dtypes import (
    DTYPES,
    bfloat16,
    boolean,
    float16,
    float32,
    float64,
    int8,
    int32,
    int64,
)
from docc.testing import execute, random_inputs


def random_input(program, random, dtypes=(float32, float32, float64, bfloat16, float16)):
    rank = random.randint(1, 4)
    extents = [1, 2, 3, 8, 17, 72, 1100][: 9 - rank - rank // 2]
    shape = [random.choice(extents) for _ in range(rank)]
    while np.prod(shape) > 30_000:
        shape[shape.index(max(shape))] = 4
    shape = [program.symbol(n) if random.random() < 0.2 else n for n in shape]
    order = random.sample(range(rank), rank)
    return program.input(*shape, dtype=random.choice(dtypes), order=order)


def test_pointwise_maps_over_views(program, spec):
    random = Random(spec)
    for _ in range(6):
        x = random_input(program, random)
        y = views.flip(x, [random.randrange(x.rank)]) + views.narrow(x, 0, 0, 1)
        y = assembly.pad(y, [random.choice([0, 1, 4]) for _ in range(2 * y.rank)], value=2)
        y = views.permute(activations.silu(y), random.sample(range(y.rank), y.rank))
        program.output(assembly.cat([y, y * 2], random.randrange(y.rank)))
    program.check()


def test_every_type_with_wide_accesses_where_they_are_aligned(program):
    for dtype in DTYPES.values():
        x = program.input(5, 16, dtype=dtype)
        program.output(x * x + x, pointwise.convert(views.narrow(x, 1, 1, 8), float32))
    source = program.check().source
    for vector in ("float32x4", "bfloat16x8", "int32x4"):
        assert f"*(docc_{vector} *)&in1[" in source


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
def test_half_precision_rounds_exactly_in_pairs_and_alone(program, dtype):
    bits = np.arange(1 << 16, dtype=np.uint16)
    near = bits ^ np.random.default_rng(0).integers(1 << 13, size=len(bits), dtype=np.uint16)
    inputs = [bits.view(dtype.numpy), np.where(bits % 3, near, bits).view(dtype.numpy)]
    x, y = (program.input(len(bits), dtype=dtype) for _ in inputs)
    program.output(x + y, x - y, x * y, x * 1.5, pointwise.convert(x, float32))
    compiled = compile_sdfg(program.sdfg, program.target)
    assert all(f"docc_{name}_{dtype}s(" in compiled.source for name in ("add", "sub", "mul"))
    results = execute(program.sdfg, compiled, inputs), interpret(program.sdfg, inputs)
    for found, wanted in zip(*results, strict=True):
        found, wanted = found.astype(np.float32), wanted.astype(np.float32)
        np.testing.assert_array_equal(found, wanted)
        assert np.array_equal(*(np.signbit(z[wanted == 0]) for z in (found, wanted)))


def test_signed_integers_wrap_around(program):
    x = program.input(4, dtype=int32)
    program.output(x + 1 > x, -x < 0, x * x, reductions.prod(x, dtype=int32))
    program.check([np.array([2**31 - 1, -(2**31), 70_000, 5], np.int32)])


def test_reductions(program, spec):
    random = Random(spec)
    for reduce in (reductions.total, reductions.amax, reductions.amin) * 3:
        x = random_input(program, random, (float32, float64, int8, int64))
        program.output(reduce(x, random.sample(range(x.rank), random.randint(1, x.rank))))
    for along in (normalization.softmax, normalization.log_softmax, reductions.argmax) * 2:
        x = random_input(program, random)
        program.output(along(x, random.randrange(x.rank)))
    program.check()


def test_groups_of_each_size_along_and_across_rows(program):
    for length in (5, 40, 100, 300, 768, 5000):
        program.output(normalization.layer_norm(program.input(19, length)))
    program.output(normalization.softmax(program.input(3, 200, 21), 1))
    program.output(reductions.any_true(program.input(700, 33, dtype=boolean), 0))
    program.output(normalization.group_norm(program.input(2, 12, 9, 8, dtype=float16), 3))
    source = program.check().source
    assert "docc_shuffle" in source and "docc_barrier" in source


def test_a_long_reduction_is_shared_among_blocks(program):
    x = program.input(3, program.symbol(70_001))
    program.output(reductions.var(x, 1), reductions.amax(x - 9))
    assert sum("256]" in kernel for kernel in program.check().signature.kernels) == 3


def test_pooling(program):
    for order in (None, [0, 2, 3, 1]):
        x = program.input(2, 8, 11, 12, order=order)
        program.output(pooling.max_pool(x, pooling.sliding(x, [3, 3], 2, 1)) * 2)
        program.output(pooling.avg_pool(x, pooling.adaptive(x, [3, 5])))
    program.check()


@pytest.mark.parametrize("sizes", [(0, 5), (1, 1), (3, 0), (130, 67)])
def test_one_library_serves_all_sizes(program, sizes):
    n, m = program.symbol(8, low=0), program.symbol(64, low=0)
    x = program.input(n, m)
    program.output(x + 1, reductions.total(x, 1), sequences.cumsum(x, 1), sequences.argsort(x, 1))
    program.check(sizes=dict(zip((n, m), sizes, strict=True)))


@pytest.mark.parametrize("count", [20, 500])
def test_updates_that_meet(program, count):
    places = program.input(count, dtype=int64)
    kinds = [("set", float32), ("add", float32), ("max", float32), ("mul", float64)]
    for how, dtype in [*kinds, ("add", int64), ("min", int32), ("add", int8), ("set", boolean)]:
        x, values = program.input(7, 6, dtype=dtype), program.input(count, 6, dtype=dtype)
        program.output(scattering.index_update(x, 0, places, values, how))
    program.output(indexing.embedding(program.input(7, 8), places))
    inputs = random_inputs(program.sdfg)
    source = program.check([inputs[0] % 6, *inputs[1:]]).source
    assert ("docc_atomic_add" in source) == ("docc_compare_and_swap" in source) == (count == 500)


def test_scans_and_sorts(program):
    for shape, dtype in [((3, 9), float32), ((5, 333), int8), ((1, 1500), bfloat16)]:
        x = program.input(*shape, dtype=dtype)
        program.output(sequences.cumsum(x, 1), *sequences.cummax(x, 0))
        program.output(*sequences.sort(x, 1, descending=dtype is int8))
    inputs = random_inputs(program.sdfg)
    inputs[0][0, ::4] = np.nan
    program.check(inputs)
