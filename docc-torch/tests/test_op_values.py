"""Element by element, docc gives eager mode's values, also at the ends of each type."""

import math

import pytest
import torch
import torch.nn.functional as F

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 3, -7, 100]


@pytest.fixture
def agree(compiled):
    """Compiles a function that gives tensors by name, and reports each that differs from eager."""

    def check(function, *args, exact=False, **options):
        expected, actual = function(*args), compiled(function, **options)(*args)
        found = {name: _difference(actual[name], expected[name], exact) for name in expected}
        assert not any(found.values()), "\n".join(f"{k}: {v}" for k, v in found.items() if v)

    return check


def _difference(got, want, exact):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)} is not {want.dtype}{list(want.shape)}"
    good = got == want
    if want.is_floating_point():
        eps = 0 if exact else torch.finfo(want.dtype).eps * (1 if want.itemsize == 2 else 4)
        good = torch.isclose(got.double(), want.double(), eps, eps, equal_nan=True)
        good &= (got.signbit() == want.signbit()) | (got != 0) | (want != 0)
    places = (~good).nonzero()[:4].tolist()
    return places and f"{got[~good][:4].tolist()} is not {want[~good][:4].tolist()} at {places}"


def each(names, *args):
    return {name: (getattr(F, name, None) or getattr(torch, name))(*args) for name in names.split()}


def all_pairs(values):
    return tuple(x.contiguous() for x in torch.meshgrid(values, values, indexing="ij"))


def ends_of(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 64, high // 2 + 1, high - 1, high]
    return torch.tensor(values).to(dtype)


# NaN, infinity and signed zero


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_of_special_values(agree, dtype):
    def function(x):
        return {
            **each("abs neg sign signbit reciprocal floor ceil trunc round frac nan_to_num", x),
            **each("isnan isinf isfinite isposinf isneginf logical_not sqrt square", x),
            **each("exp expm1 log log1p log2 sin cos atan asinh tanh erf erfc sigmoid", x),
            **each("relu relu6 leaky_relu elu selu celu silu mish softplus logsigmoid", x),
            **each("hardtanh hardsigmoid hardswish hardshrink softsign tanhshrink", x),
            "gelu": F.gelu(x, approximate="tanh"),
            "clamp": x.clamp(-1, 2),
            "threshold": F.threshold(x, 0.5, 9),
            **{f"pow {p}": x**p for p in (0, 1, 2, 3, -1, -2, 2.5)},
            **{"x + 0": x + 0, "x * 0": x * 0, "x - x": x - x, "x / x": x / x, "0 - x": 0 - x},
        }

    agree(function, torch.tensor(SPECIAL, dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_pairs_of_special_values(agree, dtype):
    def function(a, b):
        # Which of 0.0 and -0.0 is the larger differs between PyTorch's own kernels.
        extremes = {name: x + 0 for name, x in each("maximum minimum fmax fmin", a, b).items()}
        return {
            **each("eq ne lt le gt ge logical_and logical_or logical_xor isclose", a, b),
            **each("add sub mul div floor_divide remainder fmod copysign", a, b),
            **each("pow atan2 hypot logaddexp xlogy heaviside", a, b),
            **extremes,
            "trunc": torch.div(a, b, rounding_mode="trunc"),
            "not less": ~(a < b),
            "where": torch.where(a > b, a, b),
            "clamp": a.clamp(b, torch.ones_like(b)) + 0,
        }

    agree(function, *all_pairs(torch.tensor(SPECIAL, dtype=dtype)))


@pytest.mark.parametrize("dim", [0, 1])
def test_reductions_of_special_values(agree, dim):
    """Each value comes in the first lane, in a later vector, in the remainder, and everywhere."""
    rows = []
    for value in SPECIAL[:5]:
        for places in ([0], [37], [69], [5, 50], slice(None)):
            rows.append(torch.rand(70) + 0.5)
            rows[-1][places] = value
    rows.append(torch.tensor([math.inf, -math.inf]).repeat(35))

    def function(x):
        picked = each("max min median nanmedian cummax cummin", x, dim)
        picked["sort"] = x.sort(dim=dim, stable=True)
        picked["descending"] = x.sort(dim=dim, descending=True, stable=True)
        return {
            **each("sum nansum mean nanmean amax amin argmax argmin any all", x, dim),
            **each("var std logsumexp softmax log_softmax cumsum count_nonzero", x, dim),
            **{name: pair[0] for name, pair in picked.items()},
            **{f"{name} at": pair[1] for name, pair in picked.items() if "median" not in name},
            **{f"norm {p}": torch.linalg.vector_norm(x, p, dim) for p in (0, 1, 2, math.inf)},
            "topk": x.topk(3, dim).values,
        }

    agree(function, torch.stack(rows, dim=1 - dim))


def test_sums_start_from_zero(agree):
    def function(x, nan):
        return {
            **{"one": x[:1].sum(), "all": x.sum(), "scan": x.cumsum(0)},
            "window": F.avg_pool1d(x[None], 1),
            "no product": torch.addmm(x + 1, nan, nan, alpha=0),
            "no addend": torch.addmm(nan, x.expand(2, 2), x.expand(2, 2), beta=0),
        }

    agree(function, torch.tensor([-0.0, -0.0]), torch.full((2, 2), math.nan))


# Integers


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_around_and_round_as_in_eager_mode(agree, dtype):
    def function(a, b, divisor):
        return {
            **each("add sub mul maximum minimum lt ge bitwise_and bitwise_xor", a, b),
            **each("bitwise_left_shift bitwise_right_shift", a, b),
            **each("floor_divide remainder fmod div", a, divisor),
            **each("abs neg sign square bitwise_not relu", a),
            **each("sum prod cumsum cumprod amax argmin", a, 0),
            "trunc": torch.div(a, divisor, rounding_mode="trunc"),
            "by constants": a // 7 + a % 3 + a // 4 + torch.fmod(a, 4),
            "power": a ** (b % 70),
            "overflow is seen": a + 1 > a,
            "overflow is not undone": a * 2 // 2,
            "widened afterwards": (a + b).double(),
            "narrow sum": a.sum(0, dtype=dtype),
            "matmul": a @ b,
        }

    a, b = all_pairs(ends_of(dtype))
    # Eager mode itself traps on the lowest value over -1.
    agree(function, a, b, b.masked_fill((b == 0) | ((b == -1) & (a == a.min())), 5), exact=True)


def test_the_lowest_integer_over_minus_one_wraps(compiled):
    def divide(a, b):
        return a // b, torch.div(a, b, rounding_mode="trunc"), a % b, a.fmod(b)

    results = compiled(divide)(torch.tensor([-(2**63)]), torch.tensor([-1]))
    assert [x.item() for x in results] == [-(2**63), -(2**63), 0, 0]


def test_index_arithmetic_wraps_like_any_integers(agree):
    def function(x):
        steps = torch.arange(-6, 300)
        return {
            "narrow": steps.to(torch.int8) + x,
            "narrow range": torch.arange(100, dtype=torch.uint8) * 7 // 2,
            "wide": steps * 2**60 > 0,
            "floor": steps // 4 + steps % -5,
            "trunc": torch.div(steps, 4, rounding_mode="trunc") + torch.fmod(steps, 5),
        }

    agree(function, torch.tensor([3], dtype=torch.int8), exact=True)


def test_float_division_rounds_the_exact_quotient(agree):
    def function(a, b):
        return {**each("floor_divide remainder fmod", a, b), "by 3": a / 3, "floor": a // 0.1}

    values = torch.tensor([1, -1, 0.1, -0.1, 0.3, 6, 1e-8, -1e-8, 1e8, 16777215, 7.5, -7.5])
    agree(function, *all_pairs(values), exact=True)


# Casts and promotion


@pytest.mark.parametrize("mode", ["fast", "strict"])
def test_explicit_casts_are_never_dropped(agree, mode):
    def function(x, n):
        narrow = torch.float16, torch.bfloat16, torch.int32, torch.int8, torch.bool
        return {
            **{f"through {dtype}": (x + 1).to(dtype).float() * 2 for dtype in narrow},
            "through float32": (x.double() / 3).float().double(),
            "integer through float32": n.float().long(),
            "integer through int16": n.short().long(),
            "before a reduction": x.bfloat16().float().amax(1),
            "after a reduction": x.amax(1).bfloat16().float(),
            "before a product": x.bfloat16().float() @ torch.eye(32),
            "after a product": (x @ torch.eye(32)).half().float(),
            "by assignment": torch.empty(32, 32, dtype=torch.bfloat16).copy_(x).float(),
            "by argument": x[:, :1].sum(1, dtype=torch.float16).float(),
            "overflow": (x * 1e4).half().float(),
        }

    x, n = torch.randn(32, 32) * 20, torch.randint(-(2**40), 2**40, (64,))
    agree(function, x, n, exact=True, math=mode)


def test_half_precision_converts_exactly(agree):
    def function(bits, x):
        return {
            "from float16": bits.view(torch.float16).float(),
            "from bfloat16": bits.view(torch.bfloat16).float(),
            "to float16": x.half(),
            "to bfloat16": x.bfloat16(),
        }

    bits = torch.arange(-(2**15), 2**15).short()
    # The ties of both types, and their neighbours.
    ties = (bits.int() << 16)[:, None] + torch.tensor([0x0FFF, 0x1000, 0x3000, 0x8000, 0x8001])
    agree(function, bits, ties.int().view(torch.float32), exact=True)


def test_bytes_are_read_as_types_of_other_sizes(agree):
    def function(x):
        kinds = torch.uint8, torch.int16, torch.bfloat16, torch.int64, torch.float64
        views = {str(dtype): (x + 1).view(dtype).flip(1) for dtype in kinds}
        return {**views, "back": views["torch.uint8"].view(torch.int32) + 1}

    agree(function, torch.randn(3, 6), exact=True)


def test_linspace_rounds_as_eager_mode_does(agree):
    def function(x):
        kinds = FLOATS[2:] + INTEGERS[3:]
        return {
            **{str(dtype): torch.linspace(50, -3, 700, dtype=dtype) for dtype in kinds},
            "to a tensor": torch.linspace(4.3, x, 50, dtype=torch.int64),
        }

    agree(function, torch.tensor(1), exact=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.float16], ids=str)
def test_promotion(agree, dtype):
    others = [torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float32, torch.float64]

    def function(x, rows, points):
        results = {"sum": x.sum(), "sqrt": x.sqrt(), "cat": torch.cat([x, *rows[:3]])}
        for number, y in enumerate([*rows, *points, True, 3, 300, 2.5]):
            results[f"mul {number}"], results[f"lt {number}"] = x * y, x < y
        for number, y in enumerate([rows[1], rows[3], points[2], points[5], 2.5]):
            results[f"add {number}"], results[f"div {number}"] = x + y, x / y
            results[f"where {number}"] = torch.where(x > 1, x, y)
        return results

    values = torch.tensor([0, 1, 2, 44, 100, 200, 257, 2049])
    rows = [values.flip(0).to(other) for other in others]
    points = [torch.tensor(257.25).to(other) for other in others]
    agree(function, values.to(dtype), rows, points, exact=True)


def test_the_default_dtype_decides_what_integers_become(agree):
    torch.set_default_dtype(torch.float64)
    try:
        agree(
            lambda n: {"div": n / 3, "sqrt": n.sqrt(), "near": n > 2.0**24, "lse": n.logsumexp(0)},
            torch.tensor([1, 2**24 + 1]),
        )
    finally:
        torch.set_default_dtype(torch.float32)


def test_wide_unsigned_integers(agree):
    def function(n):
        kinds = torch.uint16, torch.uint32, torch.uint64
        return {
            **{f"{dtype} as float": n.to(dtype).double() for dtype in kinds},
            **{f"{dtype} squared": (n.to(dtype) * n.to(dtype)).long() for dtype in kinds},
        }

    agree(function, ends_of(torch.int64), exact=True)


# Half precision


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_strict_math_rounds_after_each_operator(agree, dtype):
    def function(a, b):
        return {
            "cancels": (a + 256) - 256,
            "chain": (a * b + a) / (b.abs() + 1) - b,
            "scalars": (a * 0.1 + 0.3) / 0.7 - 0.9,
            "reflected": 0.3 - a,
            "compared": a * b > 0.1,
            "reduced": (a * b).amax(1) * 3,
            "clamped": (a * 3).clamp(-0.3, 0.7) * b,
            "fused operator": torch.addcmul(a, a, b, value=2),
        }

    agree(function, *torch.randn(2, 16, 64).to(dtype), exact=True, math="strict")


def test_strict_math_neither_fuses_nor_reassociates(agree):
    def function(a, b, c):
        return {"fma": a * b + c, "order": (a + 1e6) - 1e6, "scales": a * 0.1 * 10, "div": a / 3}

    agree(function, *torch.randn(3, 100), exact=True, math="strict")


@pytest.mark.parametrize("mode", ["fast", "strict"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(compiled, dtype, mode):
    convolution, norm = torch.nn.Conv2d(4, 16, 3), torch.nn.LayerNorm(16)
    linear = torch.nn.Linear(16, 16)

    def function(x):
        tokens = convolution(x).relu().flatten(2).transpose(1, 2)
        heads = linear(norm(tokens))[:, None]
        mixed = F.scaled_dot_product_attention(heads, heads, heads)
        return tokens, mixed, mixed.softmax(-1), F.mse_loss(tokens, mixed[:, 0])

    x = torch.randn(2, 4, 6, 6)
    with torch.autocast("cpu", dtype):
        expected, actual = function(x), compiled(function, math=mode)(x)
    assert [y.dtype for y in expected] == [dtype, dtype, dtype, torch.float32]
    for got, want in zip(actual, expected, strict=True):
        rounding = torch.finfo(dtype).eps * want.abs().max().item()
        torch.testing.assert_close(got, want, rtol=0, atol=2 * rounding)


def test_a_constant_nan_keeps_its_sign(agree):
    for nan in (math.nan, -math.nan):
        torch.compiler.reset()
        agree(lambda x, nan=nan: {"copysign": torch.copysign(x, nan)}, torch.ones(3), exact=True)
