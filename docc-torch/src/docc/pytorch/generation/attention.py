"""The attention that docc registers with `transformers`, and its masks.

Unlike those of `transformers`, it takes one path for all lengths, and repeats no keys.
"""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import masking_utils

from docc.errors import UnsupportedError
from docc.ops import products
from docc.pytorch.lowerings.table import direct

ATTENTION = "docc"
_POSITIONS = "position_ids", "cache_position"
"""The mask and the keys have these in them. Any other tensor, such as sinks, would be lost."""


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _POSITIONS:
            raise UnsupportedError(f"its attention takes {name}")
    if attention_mask is None:
        raise UnsupportedError("its attention gets no causal mask")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    dtype, query, value = query.dtype, query.to(key.dtype), value.to(key.dtype)
    if softcap is None:
        mixed = nn.functional.scaled_dot_product_attention(
            query, key, value, attention_mask, scale=scale, enable_gqa=True
        )
    else:
        mixed = _capped_attention(query, key, value, attention_mask, scale, softcap)
    return mixed.to(dtype).transpose(1, 2).contiguous(), None


@torch.library.custom_op("docc::capped_attention", mutates_args=())
def _capped_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, cap: float
) -> Tensor:
    keys, values = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.tanh(q.float() @ keys.mT * (scale / cap)) * cap
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    return (scores.softmax(-1) @ values).to(q.dtype)


def _mask(**arguments: Any) -> Any:
    return masking_utils.sdpa_mask(**arguments | {"allow_is_causal_skip": False})


_capped_attention.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:-1], v.shape[-1]))
direct(
    {
        torch.ops.docc.capped_attention.default: lambda q, k, v, mask, scale, cap: (
            products.attention(q, k, v, mask, scale=scale, cap=cap)
        )
    }
)
transformers.AttentionInterface.register(ATTENTION, _attend)
transformers.AttentionMaskInterface.register(ATTENTION, _mask)
