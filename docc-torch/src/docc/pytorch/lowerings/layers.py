"""Matrix products, convolution, norms and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from docc.errors import UnsupportedError
from docc.ops import (
    Scalar,
    Tensor,
    convolution,
    creation,
    normalization,
    pooling,
    products,
    reductions,
    views,
)
from docc.ops.convolution import Steps, per_dimension
from docc.ops.pointwise import convert, converted
from docc.pytorch.lowerings.table import Entry, Lowered, Site, aten, direct, entries, lowers
from docc.sdfg.dtypes import int32
from docc.sdfg.symbolic import Size

direct(
    {
        (aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.vdot): products.matmul,
        (aten.addmm.default, aten.baddbmm.default, aten.addmv): products.addmm,
        aten._int_mm: lambda a, b: converted(a, int32) @ converted(b, int32),
        aten._safe_softmax: lambda x, dim, dtype: normalization.softmax(x, dim, dtype, safe=True),
    }
)

entries(
    {
        aten._softmax: lambda site, x, dim, _: normalization.softmax(x, dim, site.dtype),
        aten._log_softmax: lambda site, x, dim, _: normalization.log_softmax(x, dim, site.dtype),
    }
)


@lowers(aten.convolution)
def _convolution(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = rest
    if transposed:
        return convolution.conv_transpose(
            x, weight, bias, stride, padding, dilation, groups, output_padding
        )
    return convolution.conv(x, weight, bias, stride, padding, dilation, groups)


@lowers(aten.addbmm)
def _addbmm(site: Site, bias: Tensor, a: Tensor, b: Tensor, *factors: Scalar) -> Tensor:
    """The batch joins the dimension that is summed over."""
    depth = a.shape[0] * a.shape[2]
    rows = views.reshape(views.transpose(a, 0, 1), (a.shape[1], depth))
    return products.addmm(bias, rows, views.reshape(b, (depth, b.shape[2])), *factors)


@lowers(aten._trilinear)
def _bilinear(site: Site, a: Tensor, weight: Tensor, b: Tensor, *rest: Any) -> Tensor:
    if [list(dims) for dims in rest[:4]] != [[1, 3], [0], [1, 2], [2, 3]]:
        raise UnsupportedError("docc knows this operator only as `nn.Bilinear` uses it")
    halfway = products.matmul(a, weight)
    return reductions.total(views.transpose(halfway, 0, 1) * views.unsqueeze(b, 1), -1)


@lowers(aten.native_dropout)
def _dropout(site: Site, x: Tensor, _: Scalar, training: bool | None) -> Lowered:
    if training is not False:
        raise UnsupportedError("random numbers come from PyTorch's generator")
    return x, creation.full(site.graph, x.shape, 1)


# Norms. Their further results serve training; the passes remove the maps that nothing reads.


def _statistics(site: Site, x: Tensor, dims: Sequence[int], eps: Scalar) -> list[Tensor]:
    moments = normalization.moments(x, dims, eps, site.result(1).dtype)
    return [views.reshape(moment, site.result(1).shape) for moment in moments]


@lowers(aten.native_layer_norm)
def _layer_norm(site: Site, x: Tensor, shape: Sequence[Size], *rest: Any) -> Lowered:
    weight, bias, eps = rest
    normalized = normalization.layer_norm(x, weight, bias, eps, len(shape))
    return normalized, *_statistics(site, x, range(-len(shape), 0), eps)


@lowers(aten.native_group_norm)
def _group_norm(site: Site, x: Tensor, *rest: Any) -> Lowered:
    weight, bias, _, _, _, groups, eps = rest
    grouped = normalization.in_groups(x, groups)
    normalized = normalization.group_norm(x, groups, weight, bias, eps)
    return normalized, *_statistics(site, grouped, range(2, grouped.rank), eps)


@lowers(aten._native_batch_norm_legit_no_training)
def _batch_norm(site: Site, x: Tensor, *rest: Any) -> Sequence[Tensor]:
    weight, bias, mean, variance, _, eps = rest
    normalized = normalization.batch_norm(x, mean, variance, weight, bias, eps)
    if site.result(1).shape == (0,):  # On the CPU, PyTorch saves no statistics.
        return normalized, *[creation.full(site.graph, [0], 0)] * 2
    return normalized, mean, (convert(variance, x.dtype.arithmetic) + eps) ** -0.5


@lowers(aten._native_batch_norm_legit.no_stats)
def _batch_norm_by_own_statistics(site: Site, x: Tensor, *rest: Any) -> Sequence[Tensor]:
    weight, bias, _, _, eps = rest
    normalized = normalization.batch_norm_by_own_statistics(x, weight, bias, eps)
    return normalized, *_statistics(site, x, [0, *range(2, x.rank)], eps)


@lowers(aten._native_batch_norm_legit_functional)
def _batch_norm_with_updates(site: Site, x: Tensor, *rest: Any) -> Any:
    """After the usual results come the new running statistics."""
    weight, bias, mean, variance, training, momentum, eps = rest
    if not training:
        return *_batch_norm(site, x, weight, bias, mean, variance, momentum, eps), mean, variance
    wide, dims = converted(x, x.dtype.arithmetic), [0, *range(2, x.rank)]
    pairs = (reductions.mean(wide, dims), mean), (reductions.var(wide, dims), variance)
    return (
        *_batch_norm_by_own_statistics(site, x, weight, bias, training, momentum, eps),
        *(new * momentum + converted(old, wide.dtype) * (1 - momentum) for new, old in pairs),
    )


@lowers(aten._batch_norm_with_update_functional)
def _batch_norm_with_reserve(site: Site, x: Tensor, *rest: Any) -> Any:
    """The reserve is for cuDNN's backward pass."""
    results = _batch_norm_with_updates(site, x, *rest[:4], True, *rest[4:])
    return *results[:3], creation.full(site.graph, site.result(3).shape, 0), *results[3:]


# Pooling


def _with_indices(x: Tensor, windows: pooling.Windows) -> Lowered:
    return pooling.max_pool(x, windows), pooling.max_pool_indices(x, windows)


def _max_pool(rank: int) -> Entry:
    def entry(site: Site, x: Tensor, window: Steps, *geometry: Any) -> Lowered:
        sizes = per_dimension("window", window, rank, 1)
        return _with_indices(x, pooling.sliding(x, sizes, *geometry))

    return entry


def _avg_pool(rank: int) -> Entry:
    def entry(site: Site, x: Tensor, window: Steps, *rest: Any) -> Tensor:
        stride, padding, ceil, count_padding, divisor = rest
        sizes = per_dimension("window", window, rank, 1)
        windows = pooling.sliding(x, sizes, stride, padding, ceil=ceil)
        return pooling.avg_pool(x, windows, count_padding, divisor)

    return entry


entries(
    {
        aten.max_pool2d_with_indices: _max_pool(2),
        aten.max_pool3d_with_indices: _max_pool(3),
        aten.avg_pool2d: _avg_pool(2),
        aten.avg_pool3d: _avg_pool(3),
    }
)

direct(
    {
        (aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d): (
            lambda x, counts: pooling.avg_pool(x, pooling.adaptive(x, counts))
        ),
        (aten.adaptive_max_pool2d, aten.adaptive_max_pool3d): (
            lambda x, counts: _with_indices(x, pooling.adaptive(x, counts))
        ),
    }
)
