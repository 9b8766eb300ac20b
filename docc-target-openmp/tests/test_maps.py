"""Maps, reductions, scans and sorts, against the interpreter."""

import re
from random import Random

import numpy as np
import pytest

from docc.ops import activations, assembly, normalization, pooling, reductions, sequences, views
from docc.sdfg.dtypes import bfloat16, float32, float64, int8, int64
from docc.testing import random_inputs


def random_input(program, random, dtypes=(float32, float32, float64, bfloat16)):
    rank = random.randint(1, 4)
    shape = [random.choice([1, 2, 3, 7, 17, 70, 1100][: 9 - rank - rank // 2]) for _ in range(rank)]
    while np.prod(shape) > 40_000:
        shape[shape.index(max(shape))] = 5
    shape = [program.symbol(n) if random.random() < 0.2 else n for n in shape]
    order = random.sample(range(rank), rank)
    return program.input(*shape, dtype=random.choice(dtypes), order=order)


@pytest.mark.parametrize("seed", range(6))
def test_pointwise_maps_over_views(program, seed):
    random = Random(seed)
    for _ in range(8):
        x = random_input(program, random)
        y = views.flip(x, [random.randrange(x.rank)]) + views.narrow(x, 0, 0, 1)
        y = assembly.pad(y, [random.choice([0, 1, 3]) for _ in range(2 * y.rank)], value=2)
        y = views.permute(activations.silu(y), random.sample(range(y.rank), y.rank))
        program.output(assembly.cat([y, y * 2], random.randrange(y.rank)))
    program.check()


@pytest.mark.parametrize("seed", range(6))
def test_reductions(program, seed):
    random = Random(seed)
    for reduce in (reductions.total, reductions.amax, reductions.amin) * 2:
        x = random_input(program, random, (float32, float64, int8, int64))
        program.output(reduce(x, random.sample(range(x.rank), random.randint(1, x.rank))))
    for along in (normalization.softmax, normalization.log_softmax, reductions.argmax):
        x = random_input(program, random)
        program.output(along(x, random.randrange(x.rank)))
    program.output(normalization.layer_norm(random_input(program, random, [float64])))
    program.check()


@pytest.mark.parametrize("seed", range(5))
def test_pooling(program, seed):
    random = Random(seed)
    for pool in (pooling.max_pool, pooling.avg_pool) * 3:
        shape = (random.choice([1, 2]), random.choice([3, 20]), 11, random.choice([7, 40]))
        x = program.input(*shape, order=random.choice([None, [0, 2, 3, 1]]))
        side = random.choice([2, 3, 6])
        steps = {"stride": random.choice([1, 2]), "padding": random.randint(0, side // 2)}
        windows = pooling.sliding(x, [side, side], ceil=random.random() < 0.5, **steps)
        program.output(pool(x, windows))
    program.check()


@pytest.mark.parametrize("seed", range(5))
def test_group_norm_of_channels_last_images(program, seed):
    random = Random(seed)
    for groups, width, dtype in [(8, 10, float32), (3, 2, float64), (5, 4, bfloat16)]:
        batch, height = (program.symbol(n) if random.random() < 0.4 else n for n in (2, 9))
        x = program.input(batch, groups * width, height, 7, dtype=dtype, order=[0, 2, 3, 1])
        scale, shift = (program.parameter(groups * width, dtype=dtype) for _ in range(2))
        program.output(activations.silu(normalization.group_norm(x, groups, scale, shift)))
    # Sums over a group's channels and its pixels at once would have three axes.
    assert not re.search(r"for r\d < \w+, r\d < \w+, r\d", program.check())


def test_statistics_of_interleaved_groups_stay_apart_and_accurate(program):
    x = normalization.in_groups(program.input(1, 24, 64, 64, order=[0, 2, 3, 1]), 4)
    program.output(reductions.var(x, [2, 3, 4]), reductions.amax(x, [2, 3, 4]))
    (image,) = random_inputs(program.sdfg)
    image += 100
    image[0, 7, 5, 5] = np.nan
    program.check([image])


@pytest.mark.parametrize("seed", range(5))
def test_statistics_along_a_strided_axis_get_maps_of_their_own(program, seed):
    batch = program.symbol(2) if seed % 2 else 2
    pixels = program.input(batch, 21, 19, 23, order=[0, 2, 3, 1])
    program.output(normalization.softmax(views.reshape(pixels, (batch, 21, 19 * 23))))
    sound = program.input(1, 20, 1100, order=[0, 2, 1])
    program.output(normalization.group_norm(sound, 20, None, None))
    inputs = random_inputs(program.sdfg, program.sizes)
    inputs[0][1, 3, 4, 5], inputs[1][0, 7, 9] = -np.inf, np.nan
    stores = re.findall(r"^ +o\d+\[.*", program.check(inputs), re.MULTILINE)
    assert len(stores) == 2 and not any(" for " in store for store in stores)


@pytest.mark.parametrize("seed", range(5))
def test_rows_that_end_within_a_vector(program, seed):
    for length in (7, 21, 77):
        x = program.input(5, length)
        program.output(normalization.softmax(x), reductions.total(x, [1]), reductions.amin(x, [1]))
    program.output(normalization.softmax(program.input(21, 50), 0))
    inputs = random_inputs(program.sdfg)
    for x in inputs:
        x[1, -1], x[2, -4], x[3, 0] = np.nan, np.inf, -np.inf
    program.check(inputs)


def test_long_reductions_are_shared(program):
    row = program.input(70_001)
    program.output(reductions.var(row), reductions.amax(row), normalization.softmax(row))
    program.output(reductions.mean(program.input(1, 40, 45, 45, order=[0, 2, 3, 1]), [2, 3]))
    program.output(reductions.total(program.input(program.symbol(3), 3000)))
    program.output(reductions.total(program.input(2100, 500), [0]))
    listing = program.check()
    assert "map [i0 < 64, i1 < 500]" in listing
    assert listing.count("map [i0 < 64]") >= 4 and "map [i0 < 45" in listing


@pytest.mark.parametrize("seed", range(5))
def test_scans_and_sorts(program, seed):
    random = Random(seed)
    for _ in range(3):
        length = random.choice([1, 2, 13, 64, 150])
        x = program.input(3, program.symbol(length) if random.random() < 0.5 else length)
        program.output(sequences.cumsum(x, 1), *sequences.cummax(x, 1))
        program.output(*sequences.sort(x, random.randrange(2), descending=random.random() < 0.5))
    inputs = [np.round(x * 2) for x in random_inputs(program.sdfg, program.sizes)]
    for x in inputs:
        x[0, ::5] = np.nan
    program.check(inputs)


@pytest.mark.parametrize("machine", ["sanitized"])
def test_a_row_of_padding_reads_nothing(program, machine):
    """Each row has one element to read, whose load may move out of the loop over the row."""
    for rows in (5, program.symbol(5)):
        column = program.input(rows, 1)
        for x in (column, views.expand(column, (rows, 9))):
            program.output(assembly.pad(x, [4, 7, 3, 3]))
    program.check()
