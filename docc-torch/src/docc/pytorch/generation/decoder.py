"""A causal language model of `transformers` as a function that can be traced for any lengths.

    logits, *longer_cache = decoder(ids, *cache)

The model's own code runs. docc supplies only two parts that `transformers` lets anybody supply: the
cache, and the function that attends.
"""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import cache_utils

from docc.errors import OptionError, UnsupportedError
from docc.pytorch.generation.attention import ATTENTION

_KEY_VALUE_LAYERS = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer


class Decoder(nn.Module):
    """The cache has keys and values for each layer in turn, each [tokens, heads, features].

    Tokens come first so that appending moves nothing. A sliding window is left to the mask.
    """

    def __init__(self, model: Any, narrow_cache: bool) -> None:
        super().__init__()
        _check_kind(model)
        # It gets another mode and another attention. Only its parameters are the user's own.
        self.model = copy.deepcopy(model, {id(x): x for x in model.parameters()}).eval()
        self.model.set_attn_implementation(ATTENTION if model.is_backend_compatible() else "eager")
        # A model's own attention takes only the type that the model computes in.
        self._narrows = narrow_cache and model.is_backend_compatible()
        config = model.config.get_text_config(decoder=True)
        self.positions: int | None = getattr(config, "max_position_embeddings", None)
        for rotary in (x for x in self.model.modules() if hasattr(x, "rope_type")):
            if rotary.rope_type == "dynamic":
                # It differs only past the model's positions, where an earlier call may have been.
                rotary.rope_type = "default"
                rotary.inv_freq = rotary.original_inv_freq.to(rotary.inv_freq, copy=True)
        # Past its first positions, LongRoPE would need other frequencies in all cached keys.
        rope = getattr(config, "rope_parameters", None) or {}
        for settings in (rope, *rope.values()):
            if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
                self.positions = settings["original_max_position_embeddings"]
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]

    def forward(self, ids: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        layers = [*map(_Layer, cache[::2], cache[1::2])]
        logits = self._last_logits(ids, transformers.Cache(layers=layers))
        return logits, *(x for layer in layers for x in layer.held)

    def run_as_usual(self, ids: Tensor) -> tuple[Tensor, list[Tensor]]:
        """With a cache of the model's own kind, which shows what it keeps."""
        cache = transformers.DynamicCache(config=self.model.config)
        for layer in cache.layers:
            if type(layer) not in _KEY_VALUE_LAYERS:
                raise UnsupportedError(f"it keeps a {type(layer).__name__}, not keys and values")
        cache = transformers.DynamicCache()
        logits = self._last_logits(ids, cache)
        if not cache.layers or not all(layer.is_initialized for layer in cache.layers):
            raise UnsupportedError("not all of its layers put keys and values in the cache")
        held = [x[0].transpose(0, 1) for layer in cache.layers for x in (layer.keys, layer.values)]
        return logits, [x.bfloat16() if self._narrows and x.itemsize > 2 else x for x in held]

    def _last_logits(self, ids: Tensor, cache: Any) -> Tensor:
        takes = inspect.signature(self.model.forward).parameters
        options = {"cache" if "cache" in takes else "past_key_values": cache}
        options |= {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        logits: Tensor = self.model(ids, use_cache=True, return_dict=True, **options).logits
        return logits[:, -1].float()


def _check_kind(model: Any) -> None:
    is_model = isinstance(model, transformers.PreTrainedModel)
    if not is_model or not model.can_generate() or model.config.is_encoder_decoder:
        raise OptionError(
            "expected a causal language model, as transformers.AutoModelForCausalLM gives, but got "
            f"{type(model).__name__}"
        )


class _Layer(cache_utils.DynamicLayer):  # type: ignore[misc, unused-ignore]
    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.is_initialized = True
        self._hold([keys, values])

    def _hold(self, held: list[Tensor]) -> None:
        self.held = held
        self.keys, self.values = (x.transpose(0, 1)[None] for x in held)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        pairs = zip(self.held, (keys, values), strict=True)
        self._hold([torch.cat([old, new[0].transpose(0, 1).to(old.dtype)]) for old, new in pairs])
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.held[0].shape[0]
