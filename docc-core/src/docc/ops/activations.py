"""Activation functions. Each formula keeps NaN, the infinities and -0.0 as PyTorch's does."""

from __future__ import annotations

import math

from docc.ops.arithmetic import clamped, is_nan
from docc.ops.pointwise import Pointwise, floating, rounded
from docc.sdfg.scalar import Expr, op, select

relu = Pointwise(lambda x: op("max", x, 0))
leaky_relu = floating(lambda x, slope=0.01: select(x > 0, x, x * slope))
threshold = Pointwise(lambda x, limit, value: select(x <= limit, value, x))
hardtanh = rounded(lambda x, low=-1, high=1: clamped(x, low, high))
hardsigmoid = floating(lambda x: clamped(x + 3, 0, 6) / 6)
hardswish = floating(lambda x: x * clamped(x + 3, 0, 6) / 6)
hardshrink = rounded(lambda x, limit=0.5: select(op("abs", x) <= limit, 0, x))
sigmoid = floating(lambda x: op("times_sigmoid", 1, x))
silu = floating(lambda x: op("times_sigmoid", x, x))
mish = floating(lambda x: x * op("tanh", op("log1p", op("exp", x))))
gelu = floating(lambda x: x * op("normal_cdf", x))
log_sigmoid = floating(lambda x: op("min", x, 0) - op("log1p", op("exp", -op("abs", x))))


@floating
def gelu_tanh(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u.
    slope = 2 * math.sqrt(2 / math.pi)
    return op("times_sigmoid", x, x * (x * x * (0.044715 * slope) + slope))


@floating
def elu(x: Expr, alpha: Expr | float = 1, scale: Expr | float = 1, rate: Expr | float = 1) -> Expr:
    return select(x < 0, op("expm1", x * rate) * (alpha * scale), x * scale)


@floating
def softplus(x: Expr, beta: Expr | float = 1, limit: Expr | float = 20) -> Expr:
    return select(x * beta > limit, x, op("log1p", op("exp", x * beta)) / beta)


@floating
def softshrink(x: Expr, limit: Expr | float = 0.5) -> Expr:
    return select(x > limit, x - limit, select((x < -limit) | is_nan(x), x + limit, 0))
