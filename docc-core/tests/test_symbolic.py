"""The algebra of sizes and indices, against Python's integers."""

import itertools
import operator
from random import Random

import pytest

from docc.sdfg.reindex import inverse, recombined
from docc.sdfg.strides import dense_strides, flatten, unflatten
from docc.sdfg.symbolic import Axis, at_most, coefficient, evaluate, larger, smaller, span, symbol

N, M = symbol("n"), symbol("m", low=4, high=40, multiple_of=4)
ROW, COLUMN, LANE = Axis("row", N), Axis("column", M), Axis("lane", 8)
OPERATORS = [
    *[(f, f) for f in (operator.add, operator.add, operator.sub, operator.mul)],
    (smaller, min),
    (larger, max),
]


def random_values(random):
    n, m = random.choice([1, 2, 3, 10]), 4 * random.randint(1, 10)
    axes = {ROW: n, COLUMN: m, LANE: 8}
    ends = {axis: random.choice([0, end - 1, random.randrange(end)]) for axis, end in axes.items()}
    return {N: n, M: m, **ends}


def random_size(random, points, depth):
    """A size, and the value that integer arithmetic gives it at each of the points."""
    if depth == 0:
        leaf = random.choice([N, M, ROW, COLUMN, LANE, random.randint(-3, 9), 4, 8])
        return leaf, [point.get(leaf, leaf) for point in points]
    a, values = random_size(random, points, depth - 1)
    if random.random() < 0.35:
        divide = random.choice([operator.floordiv, operator.mod])
        b = random.choice([2, 3, 4, 8, 16, N, M, N * 4, N + 1, N * M, LANE + 1])
        return divide(a, b), [
            divide(x, evaluate(b, p)) for x, p in zip(values, points, strict=True)
        ]
    b, others = random_size(random, points, random.randrange(depth))
    symbolic, exact = random.choice(OPERATORS)
    return symbolic(a, b), list(map(exact, values, others))


@pytest.mark.parametrize("seed", range(10))
def test_simplified_sizes_keep_their_values_and_bounds(seed):
    random = Random(seed)
    points = [random_values(random) for _ in range(24)]
    for _ in range(150):
        (a, values), (b, others) = (random_size(random, points, depth) for depth in (4, 2))
        assert [evaluate(a, point) for point in points] == values, a
        assert [evaluate(recombined(a), point) for point in points] == values, a
        assert span(a)[0] <= min(values) and max(values) <= span(a)[1], a
        if at_most(a, b):
            assert all(map(operator.le, values, others)), (a, b)
        if (step := coefficient(a, LANE)) is not None:
            for point, value in zip(points, values, strict=True):
                assert evaluate(a, point | {LANE: point[LANE] + 1}) - value == evaluate(step, point)


def test_the_indices_of_a_reshape_lose_their_divisions():
    position = (ROW * M + COLUMN) * 8 + LANE
    assert unflatten(position, (N, M, 8)) == (ROW, COLUMN, LANE)
    flat = Axis("flat", N * M * 8)
    assert flatten(unflatten(flat, (N, M, 8)), dense_strides((N, M, 8))) is flat
    assert (M % 4, (ROW * 4 + LANE // 2) // 8) == (0, ROW // 2)


def test_only_a_permutation_has_an_inverse():
    a, b = Axis("a", 3), Axis("b", 4)
    for at in itertools.product(range(2), range(6)):
        found = inverse((a, b), unflatten(b * 3 + a, (2, 6)), (2, 6), at)
        assert found[1] * 3 + found[0] == at[0] * 6 + at[1]
    assert inverse((a, b), (a + b,), (12,), (0,)) is None
    assert inverse((a, b), (a * 4 + b,), (13,), (0,)) is None


def test_recombining_leaves_an_axis_the_variable_that_it_is():
    block = Axis("block", (N + -N % 8) // 8)
    position = flatten((block, LANE), (8, 1)) + -N % 8 * block + -N // 8 * 8 * block
    assert position.free == recombined(position).free == {N, block, LANE}
