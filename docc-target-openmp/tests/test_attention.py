"""The attention kernels, and the pass that finds attention which is spelt out."""

from random import Random

import numpy as np
import pytest

from docc.ops import normalization, products, views
from docc.sdfg.dtypes import bfloat16, boolean, float32, float64
from docc.testing import random_inputs


@pytest.mark.parametrize("seed", range(8))
def test_attention(program, seed):
    random = Random(seed)
    for queries in (random.choice([1, 2]), random.choice([5, 37, 80]), random.choice([4, 400])):
        dtype = random.choice([float32] * 4 + [float64, bfloat16])
        keys = random.choice([1, 7, 64, 130, 390, 800])
        heads, shared = random.choice([(1, 1), (3, 3), (4, 2)]) if queries < 100 else (1, 1)
        depth, features = random.choice([(8, 8), (20, 5), (16, 70)])
        if queries > 2 and random.random() < 0.4:
            queries = program.symbol(queries)
        if random.random() < 0.4:
            keys = program.symbol(keys)
        q = program.input(1, heads, queries, depth, dtype=dtype, order=[0, 2, 1, 3])
        k, v = (program.input(1, shared, keys, n, dtype=dtype) for n in (depth, features))
        kind = random.choice([None, boolean, dtype])
        mask = kind and program.input(random.choice([1, queries]), keys, dtype=kind)
        causal = mask is None and random.random() < 0.7
        program.output(views.transpose(products.attention(q, k, v, mask, causal), 1, 2))
    listing = program.check()
    assert listing.count("= DecodeAttention") == 1
    assert listing.count("= TiledAttention") + listing.count("= CachedAttention") == 2


@pytest.mark.parametrize("seed", range(5))
def test_attention_over_a_cache_copies_no_keys(program, seed):
    """One kernel takes a step and a prompt. Windows hide whole runs of keys, or all of them."""
    dtype, cap = [float32, bfloat16][seed == 1], [None, 2.0][seed == 2]
    heads, shared, features = [(6, 2, 32), (4, 4, 16), (3, 1, 21), (18, 1, 8), (4, 2, 70)][seed]
    queries, past = program.symbol(1), program.symbol(0, low=0)
    q = program.input(1, heads, queries, 24, dtype=dtype, order=[0, 2, 1, 3])
    k, v = (
        program.input(1, shared, past + queries, n, dtype=dtype, order=[0, 2, 1, 3])
        for n in (24, features)
    )
    mask = program.input(queries, past + queries, dtype=boolean)
    program.output(views.transpose(products.attention(q, k, v, mask, cap=cap), 1, 2))
    for count, before, window in [
        (1, 0, 9),
        (1, 500, 999),
        (2, 130, 40),
        (3, 70, 0),
        (50, 400, 390),
    ]:
        program.sizes.update({queries: count, past: before})
        inputs = random_inputs(program.sdfg, program.sizes)
        behind = np.arange(before, before + count)[:, None] - np.arange(before + count)
        inputs[-1][...] = (behind >= 0) & (behind < window)
        listing = program.check(inputs)
    assert "= TiledAttention" not in listing
    assert listing.count("transient") == (dtype is bfloat16)  # The queries are widened.


def spelt_out(program, queries, safe=False):
    q, k, v = (program.input(2, 3, n, 16) for n in (queries, 400, 400))
    scores = q @ views.transpose(k, -1, -2) / 4 + program.input(queries, 400)
    weights = normalization.softmax(scores, safe=safe)
    program.output(weights @ v)
    return weights


@pytest.mark.parametrize("queries", [3, 9])
@pytest.mark.parametrize("safe", [False, True])
def test_spelt_out_attention_keeps_the_meaning_of_special_scores(program, queries, safe):
    spelt_out(program, queries, safe)
    *_, mask = inputs = random_inputs(program.sdfg)
    mask[0], mask[1, :390], mask[2, 395] = -np.inf, -np.inf, np.nan
    mask[3:4, 7], mask[4:5, 399], mask[5:6], mask[6:7, :384] = np.inf, 80, np.nan, np.nan
    assert "Attention" in program.check(inputs)
    assert "Attention" not in program.check(inputs, math="strict")


def test_weights_that_are_also_an_output_are_kept(program):
    program.output(spelt_out(program, 5))
    assert "Attention" not in program.check()


def test_a_softmax_over_the_queries_is_no_attention(program):
    q, k, v = (program.input(8, 8) for _ in range(3))
    program.output(normalization.softmax(q @ k, dim=0) @ v)
    program.output(views.transpose(normalization.softmax(k @ q)) @ v)
    program.output(normalization.softmax((q @ v) * (q @ v)) @ v)
    assert "Attention" not in program.check()
