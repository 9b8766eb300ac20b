"""Operators that PyTorch picks in the place of the usual ones when the tensors are on a GPU.

Their further results serve the backward pass, so no graph that docc takes reads them.
"""

from __future__ import annotations

from typing import Any

from docc.errors import UnsupportedError
from docc.ops import Tensor, normalization, products, recurrence, resampling
from docc.ops.pointwise import converted
from docc.pytorch.lowerings.table import Lowered, Site, aten, lowers


def _first_only(site: Site, result: Tensor) -> Lowered:
    return [result, *[None] * (len(site.results) - 1)]


def _attention(site: Site, operands: Any, dropout: float, causal: bool, scale: Any) -> Lowered:
    if dropout != 0 or not isinstance(scale, float | int | None):
        raise UnsupportedError("attention with dropout, or with a scale that varies")
    q, k, v, bias = operands
    return _first_only(site, products.attention(q, k, v, bias, causal, scale))


@lowers(aten._scaled_dot_product_flash_attention.default)
def _flash_attention(site: Site, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Lowered:
    dropout, causal, _, scale = rest
    # This kernel alone lines the diagonal up with the last query, and not with the first.
    if causal and q.shape[-2] != k.shape[-2]:
        raise UnsupportedError("causal flash attention with more keys than queries, or fewer")
    return _attention(site, (q, k, v, None), dropout, causal, scale)


@lowers(aten._scaled_dot_product_efficient_attention, aten._scaled_dot_product_cudnn_attention)
def _biased_attention(site: Site, *arguments: Any) -> Lowered:
    dropout, causal = arguments[5:7]
    return _attention(site, arguments[:4], dropout, causal, arguments[-1])


@lowers(aten.miopen_batch_norm.default)
def _batch_norm(site: Site, x: Tensor, *rest: Any) -> Lowered:
    weight, bias, mean, variance, training, _, eps = rest
    if training and mean is not None:
        raise UnsupportedError("it updates its statistics")
    if training:
        return _first_only(site, normalization.batch_norm_by_own_statistics(x, weight, bias, eps))
    return _first_only(site, normalization.batch_norm(x, mean, variance, weight, bias, eps))


@lowers(aten._thnn_fused_lstm_cell.default, aten._thnn_fused_gru_cell.default)
def _cell(
    site: Site, from_input: Tensor, from_state: Tensor, state: Tensor, *biases: Any
) -> Lowered:
    """An LSTM gives its two states, and a GRU its one."""
    wide = site.dtype.arithmetic
    gates = [
        converted(x, wide) if bias is None else converted(x, wide) + converted(bias, wide)
        for x, bias in zip((from_input, from_state), biases, strict=True)
    ]
    state = converted(state, wide)
    if len(site.results) == 2:
        return [*recurrence.CELLS["gru"](*gates, state), None]
    return [*recurrence.CELLS["lstm"](*gates, None, state), None]


@lowers(aten.cudnn_grid_sampler.default)
def _grid_sampler(site: Site, x: Tensor, grid: Tensor) -> Lowered:
    """PyTorch picks it for these settings alone."""
    return resampling.grid_sample(x, grid, "linear", "zeros", True)
