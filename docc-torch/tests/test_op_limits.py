"""Where operators meet a limit: an image's edge, a float's precision, an index's range."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from docc.errors import DivisionByZeroError, OutOfRangeError

# Edge windows


def test_pooling_at_the_edges(compiled):
    geometries = [(3, 2, 1), (2, 3, 1), (4, 3, 0)]  # Window, stride and padding.

    def function(x):
        results = []
        for steps, ceil in itertools.product(geometries, (False, True)):
            results += F.max_pool2d(x, *steps, ceil_mode=ceil, return_indices=True)
            results += [F.avg_pool2d(x, *steps, ceil, counted) for counted in (False, True)]
        return (
            results,
            F.max_pool2d(x, 3, 2, 1, dilation=2, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=5),
            F.avg_pool3d(x, 2, 2, 1, ceil_mode=True, count_include_pad=False),
            [F.adaptive_avg_pool2d(x, size) for size in ((3, 5), (11, 9))],
            [F.adaptive_max_pool2d(x, size, return_indices=True) for size in ((3, 5), (11, 9))],
        )

    function = compiled(function)
    x = -1 - torch.rand(2, 3, 8, 7)  # Below zero, so that padding with zeros would win.
    function.check(x)
    x[0, 0], x[0, 1, 0, 0], x[0, 2, -1, -1], x[1, 0] = -math.inf, math.nan, math.inf, 2
    function.check(x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_interpolation_at_the_edges(compiled, layout):
    targets = [{"size": (1, 16)}, {"size": (23, 3)}, {"scale_factor": (1.05, 0.6)}]
    modes = [
        {"mode": "nearest"},
        {"mode": "nearest-exact"},
        {"mode": "bilinear"},
        {"mode": "bilinear", "align_corners": True},
        {"mode": "bicubic"},
        {"mode": "bilinear", "antialias": True},
    ]

    def function(x):
        return [F.interpolate(x, **target, **mode) for target in targets for mode in modes]

    compiled(function).check(torch.randn(1, 4, 14, 7).contiguous(memory_format=layout))


def test_grid_sampling_on_and_past_the_edges(compiled):
    paddings = "zeros", "border", "reflection"
    choices = list(itertools.product(("bilinear", "nearest"), paddings, (False, True)))
    choices += [("bicubic", "reflection", False)]
    steps = torch.tensor([-5.3, -1.26, -1.0, -0.75, 0.0, 0.5, 1.0, 1.01, 3.0])
    grid = torch.cartesian_prod(steps, steps).view(1, 9, 9, 2)
    function = compiled(lambda x, grid: [F.grid_sample(x, grid, *choice) for choice in choices])
    function.check(torch.randn(1, 2, 4, 8), grid)


def test_grid_sampling_of_volumes_at_coordinates_that_are_not_finite(compiled):
    steps = torch.tensor([math.nan, math.inf, -math.inf, 0.3])
    grid = torch.cartesian_prod(steps, steps, steps).view(1, 4, 4, 4, 3)
    paddings = "zeros", "border", "reflection"
    function = compiled(lambda x, g: [F.grid_sample(x, g, "bilinear", p, True) for p in paddings])
    function.check(torch.randn(1, 2, 3, 4, 5), grid)


# Accuracy


def test_long_reductions_stay_accurate(compiled):
    def function(x):
        tall = x.view(-1, 4)
        return (
            *(x.sum(), x.mean(), x.var(), x.norm(), x.logsumexp(0), x.cumsum(0)[-1], x @ x),
            *(tall.sum(0), tall.mean(0), tall.std(0), tall.softmax(0)[0], x.log_softmax(0)[0]),
            F.adaptive_avg_pool2d(x.view(1, 1, 2048, -1), 1),
        )

    x = torch.rand(2**22) * 0.01 + 0.1
    for got, want in zip(compiled(function)(x), function(x.double()), strict=True):
        torch.testing.assert_close(got.double(), want, rtol=1e-5, atol=0)


def test_variance_of_offset_data(compiled):
    def function(x):
        return x.var(0), x.var(1), x.std(), torch.var_mean(x, 1, correction=0)[0]

    ours = compiled(function)
    for x in (torch.randn(400, 300) + 1e6, torch.randn(400, 300) * 1e30):
        for got, want in zip(ours(x), function(x.double()), strict=True):
            torch.testing.assert_close(got, want.float(), rtol=1e-6, atol=0)


def test_norms_of_offset_data(compiled):
    def function(x):
        return F.layer_norm(x, [512]), F.group_norm(x, 2), F.instance_norm(x), x.softmax(-1)

    x = torch.randn(2, 8, 512) + 1e4
    for got, want in zip(compiled(function)(x), function(x.double()), strict=True):
        # A float32 holds the mean to within half of this.
        torch.testing.assert_close(got.double(), want, rtol=0, atol=2 * 2.0**-10)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_summed_in_float32(compiled, dtype):
    function = compiled(lambda x: (x.sum(0), x.mean(0), x.cumsum(0)[-1], (x.T @ x)[0]))
    results = function(torch.ones(8192, 2, dtype=dtype))
    assert [x.tolist() for x in results] == [[8192] * 2, [1] * 2, [8192] * 2, [8192] * 2]


# Indices past 2^31


def test_offsets_past_32_bits(compiled):
    """Only the pages that are written take memory."""
    memory = torch.empty(2**32 + 64, dtype=torch.uint8)
    rows = memory.as_strided((5, 64), (2**30, 1)).copy_(torch.randint(256, (5, 64)))

    def function(memory, rows, places):
        return memory[places], memory[-40:] + 1, rows.sum(0), rows.flip(0), rows.argmax()

    compiled(function).check(memory, rows, torch.tensor([2**31, 2**31 + 5, 2**32 + 1, -1]))


def test_counts_past_32_bits(compiled):
    def function(x):
        places = torch.arange(2**32 - 2, 2**32 + 2)
        return x.expand(2**26 + 1, 64).sum(), places * x[0, :4]

    total, places = compiled(function)(torch.ones(1, 64, dtype=torch.uint8))
    assert total == 2**32 + 64
    assert places.tolist() == list(range(2**32 - 2, 2**32 + 2))


# Faults

INDEXED = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding into a product": lambda x, i: F.embedding(i, x) @ x.T,
    "embedding into a sum": lambda x, i: F.embedding(i, x).sum(),
    "embedding, partly unused": lambda x, i: F.embedding(i, x)[:2] + 1,
    "embedding bag": lambda x, i: F.embedding_bag(i.view(-1, 4), x),
    "gather": lambda x, i: x.gather(0, i.view(-1, 16)),
    "index": lambda x, i: x[i],
    "index into a constant": lambda x, i: torch.ones(10, 16)[i],
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_add": lambda x, i: x.index_add(0, i, torch.ones(len(i), 16)),
    "scatter": lambda x, i: x.scatter(0, i.view(-1, 16), 2.0),
}


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_raises_and_the_next_call_works(compiled, two_threads, name):
    function = compiled(INDEXED[name])
    x, indices = torch.randint(5, (10, 16)).float(), torch.randint(10, (4096,))
    for place, wrong in [(0, 10), (-1, -11), (3000, 2**32), (7, -(2**63))]:
        with pytest.raises(OutOfRangeError):
            function(x, indices.index_fill(0, torch.tensor(place), wrong))
        function.check(x, indices)
    assert len(function.graphs) == 1


def test_negative_indices_count_from_the_end_only_where_eager_mode_lets_them(compiled):
    x, last = torch.randn(10, 16), torch.full((16,), -1)
    compiled(INDEXED["index"]).check(x, last)
    for name in ("embedding", "gather", "scatter"):
        with pytest.raises(IndexError):
            compiled(INDEXED[name])(x, last)


def test_an_empty_dimension_has_no_index(compiled):
    with pytest.raises(OutOfRangeError):
        compiled(lambda x, i: x.index_select(0, i))(torch.empty(0, 3), torch.tensor([0]))


@pytest.mark.filterwarnings("ignore::docc.errors.DoccPerformanceWarning")
@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (lambda x: x.clamp(0, 300), torch.uint8, "overflow"),
        (lambda x: x.masked_fill(x > 0, -1e9), torch.float16, "overflow"),
        (lambda x: x**-1, torch.int64, "negative integer powers"),
    ],
)
def test_a_number_that_eager_mode_refuses_is_refused(compiled, function, dtype, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(function, fallback="warn")(torch.ones(3, dtype=dtype))


DIVISIONS = {
    "floor": lambda a, b: a // b,
    "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "remainder into a sum": lambda a, b: (a % b).sum(),
    "fmod under a mask": lambda a, b: torch.where(b != 0, a.fmod(b), 0),
}


@pytest.mark.parametrize("name", DIVISIONS)
def test_integer_division_by_zero_raises_and_the_next_call_works(compiled, two_threads, name):
    function = compiled(DIVISIONS[name])
    a, b = torch.randint(-99, 99, (20_000,)), torch.randint(1, 9, (20_000,))
    for place in (0, -1):
        with pytest.raises(DivisionByZeroError):
            function(a, b.index_fill(0, torch.tensor(place), 0))
        function.check(a, b)


def test_padding_is_no_divisor_and_no_index(compiled):
    function = compiled(lambda a, b: (F.pad(a // b, (2, 2)) + 1, F.pad(a[b - 1], (2, 2)) + 1))
    function.check(torch.arange(8), torch.arange(1, 9))
