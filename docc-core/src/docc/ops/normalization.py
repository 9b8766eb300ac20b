"""Softmax and the norms. Each is one map, so that a row is read while it is in the cache."""

from __future__ import annotations

import math
from collections.abc import Sequence

from docc.errors import GraphError
from docc.ops.creation import scalar
from docc.ops.reductions import Dims, Fiber, as_floats, reduction
from docc.ops.tensor import Scalar, Tensor, differ
from docc.ops.views import reshape
from docc.sdfg.dtypes import DType
from docc.sdfg.scalar import Expr, cast, equal, op, select
from docc.sdfg.symbolic import Size


def softmax(x: Tensor, dim: int = -1, dtype: DType | None = None, safe: bool = False) -> Tensor:
    """With `safe`, a row of nothing but -inf gives zeros instead of NaN."""
    x = as_floats(x, dtype)

    def element(*at: Size) -> Expr:
        row = Fiber.through(x, x.dims(dim), at)
        peak = row.fold("max")
        share = op("exp", x.wide(*at) - peak) * (1 / row.sum(op("exp", row.value - peak)))
        return select(equal(peak, -math.inf), 0, share) if safe else share

    return x.map(x.shape, element)


def log_softmax(x: Tensor, dim: int = -1, dtype: DType | None = None) -> Tensor:
    x = as_floats(x, dtype)

    def element(*at: Size) -> Expr:
        row = Fiber.through(x, x.dims(dim), at)
        peak = row.fold("max")
        return x.wide(*at) - peak - op("log", row.sum(op("exp", row.value - peak)))

    return x.map(x.shape, element)


def _inverse_root(variance: Expr, eps: Scalar) -> Expr:
    return 1 / op("sqrt", variance + scalar(eps, variance.dtype))


def _inverse_deviation(fiber: Fiber, eps: Scalar) -> Expr:
    return _inverse_root(fiber.squared_deviations() / fiber.count, eps)


def _standardized(x: Tensor, dims: Sequence[int], eps: Scalar, at: Sequence[Size]) -> Expr:
    fiber = Fiber.through(x, dims, at)
    return (x.wide(*at) - fiber.mean()) * _inverse_deviation(fiber, eps)


def _affine(value: Expr, weight: Tensor | None, bias: Tensor | None, *at: Size) -> Expr:
    if weight is not None:
        value = value * cast(weight.at(*at), value.dtype)
    return value if bias is None else value + cast(bias.at(*at), value.dtype)


def _require_shape(name: str, shape: Sequence[Size], *operands: Tensor | None) -> None:
    for x in operands:
        if x is not None and (x.rank != len(shape) or any(map(differ, x.shape, shape))):
            raise GraphError(f"{name} needs parameters of the shape {list(shape)}, but got {x}")


def _channels(name: str, x: Tensor, *parameters: Tensor | None) -> Size:
    if x.rank < 2:
        raise GraphError(f"{name} needs a batch and a channel dimension, but got {x}")
    _require_shape(name, x.shape[1:2], *parameters)
    return x.shape[1]


def moments(x: Tensor, dims: Dims, eps: Scalar, dtype: DType) -> tuple[Tensor, Tensor]:
    """The mean and the inverse standard deviation that a norm over `dims` uses."""
    return (
        reduction(x, dims, True, Fiber.mean, dtype),
        reduction(x, dims, True, lambda fiber: _inverse_deviation(fiber, eps), dtype),
    )


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Scalar = 1e-5,
    rank: int = 1,
) -> Tensor:
    """Normalise over the last `rank` dimensions."""
    dims = x.dims(range(-rank, 0))
    _require_shape("layer_norm", x.shape[-rank:], weight, bias)
    return x.map(
        x.shape, lambda *at: _affine(_standardized(x, dims, eps, at), weight, bias, *at[-rank:])
    )


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: Scalar = 1e-6, rank: int = 1) -> Tensor:
    _require_shape("rms_norm", x.shape[-rank:], weight)

    def element(*at: Size) -> Expr:
        row = Fiber.through(x, x.dims(range(-rank, 0)), at)
        scale = _inverse_root(row.mean(row.value * row.value), eps)
        return _affine(x.wide(*at) * scale, weight, None, *at[-rank:])

    return x.map(x.shape, element)


def in_groups(x: Tensor, groups: int) -> Tensor:
    """[n, c, ...] as [n, groups, c / groups, ...]."""
    if differ(x.shape[1] % groups, 0):
        raise GraphError(f"the channels of {x} do not form {groups} groups")
    return reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Scalar = 1e-5,
) -> Tensor:
    _channels("group_norm", x, weight, bias)
    # With the group as an axis of the map, its statistics are plainly the same for its channels.
    grouped = in_groups(x, groups)

    def element(*at: Size) -> Expr:
        value = _standardized(grouped, range(2, grouped.rank), eps, at)
        return _affine(value, weight, bias, at[1] * grouped.shape[2] + at[2])

    return reshape(x.map(grouped.shape, element), x.shape)


def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Scalar = 1e-5,
) -> Tensor:
    """With given statistics this is `x * scale + shift`, which passes can fold into weights."""
    channels, wide = _channels("batch_norm", x, mean, variance, weight, bias), x.dtype.arithmetic

    def factor(c: Size) -> Expr:
        return _affine(_inverse_root(cast(variance.at(c), wide), eps), weight, None, c)

    scale = x.map([channels], factor, wide)
    shift = x.map(
        [channels], lambda c: _affine(-cast(mean.at(c), wide) * scale.at(c), None, bias, c), wide
    )
    return x.map(x.shape, lambda *at: x.wide(*at) * scale.at(at[1]) + shift.at(at[1]))


def batch_norm_by_own_statistics(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: Scalar = 1e-5
) -> Tensor:
    """What batch norm does in training, and instance norm always."""
    _channels("batch_norm", x, weight, bias)
    dims = [0, *range(2, x.rank)]
    return x.map(x.shape, lambda *at: _affine(_standardized(x, dims, eps, at), weight, bias, at[1]))
