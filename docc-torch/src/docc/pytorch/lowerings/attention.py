"""Attention, and the fused operators that `nn.MultiheadAttention` and its kin call in inference."""

from __future__ import annotations

import math
from typing import Any

from docc.errors import UnsupportedError
from docc.ops import Tensor, activations, normalization, products, reductions, views
from docc.ops.pointwise import converted, where
from docc.pytorch.lowerings.table import Lowered, Site, aten, lowers
from docc.sdfg.dtypes import boolean

_PADDING_MASK = 1
"""The type of a mask of [batch, keys]. The other types broadcast against the scores as they are."""


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def _attention(site: Site, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Lowered:
    dropout, causal, mask, scale = rest
    if dropout != 0 or not isinstance(scale, float | int | None):
        raise UnsupportedError("attention with dropout, or with a scale that varies")
    return (
        products.attention(q, k, v, mask, causal, scale),
        products.attention_logsumexp(q, k, mask, causal, scale),
    )


@lowers(aten._native_multi_head_attention)
def _multi_head(site: Site, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    width, heads, weight, bias, out_weight, out_bias, mask, with_weights, averaged, kind = rest

    def in_heads(number: int, x: Tensor) -> Tensor:
        parameters = (views.narrow(p, 0, number * width, width) for p in (weight, bias))
        projected = products.linear(x, *parameters)
        return views.transpose(views.reshape(projected, (*x.shape[:2], heads, -1)), 1, 2)

    q, k, v = (in_heads(number, x) for number, x in enumerate((query, key, value)))
    hidden = None if mask is None else converted(mask, boolean)  # Any value but zero hides a key.
    if hidden is not None and kind == _PADDING_MASK and hidden.rank == 2:
        hidden = views.reshape(hidden, (hidden.shape[0], 1, 1, hidden.shape[1]))
    if with_weights:
        scores = (q / math.sqrt(width // heads)) @ views.transpose(k, -2, -1)
        shares = normalization.softmax(
            scores if hidden is None else where(hidden, -math.inf, scores)
        )
        mixed, weights = shares @ v, reductions.mean(shares, 1) if averaged else shares
    elif hidden is None:
        mixed, weights = products.attention(q, k, v), None
    else:
        blind = reductions.all_true(hidden, -1, keepdim=True)
        mixed, weights = where(blind, math.nan, products.attention(q, k, v, ~hidden)), None
    joined = views.reshape(views.transpose(mixed, 1, 2), query.shape)
    return products.linear(joined, out_weight, out_bias), weights


@lowers(aten._transformer_encoder_layer_fwd)
def _encoder_layer(site: Site, x: Tensor, *rest: Any) -> Tensor:
    attention, (gelu, norm_first, eps), (mask, kind) = rest[:6], rest[6:9], rest[17:]
    first_norm, second_norm, up, down = (rest[n : n + 2] for n in range(9, 17, 2))

    def attend(x: Tensor) -> Any:
        return _multi_head(site, x, x, x, *attention, mask, False, True, kind)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = activations.gelu if gelu else activations.relu
        return products.linear(activation(products.linear(x, *up)), *down)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(normalization.layer_norm(x, weight, bias, eps))
        else:
            x = normalization.layer_norm(x + block(x), weight, bias, eps)
    return x
