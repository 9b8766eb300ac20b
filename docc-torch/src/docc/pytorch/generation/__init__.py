"""From a causal language model of `transformers` to a folder whose sessions hold its cache."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from docc.compiler import Options
from docc.errors import OptionError


def export_generator(
    hf_model: torch.nn.Module,
    folder: str | os.PathLike[str],
    max_length: int | None = None,
    *,
    quantize: str | None = None,
    tokenizer: Any = None,
    targets: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
) -> Path:
    """Compile a causal language model into `folder`, for `Generator` and `GraphExecutor`.

    `(logits,) = session(ids)` appends int64 [1, n] to the session's tokens, and gives the last
    one's float32 logits [1, vocabulary]. A session holds up to `max_length` tokens, which defaults
    to the positions that the model has. `tokenizer` defaults to the model's own. The other options
    are those of `export`, and `quantize` also keeps the cache in 16 bits.
    """
    # Whoever only uses torch.compile does not wait for these, nor need transformers.
    from docc import exporter
    from docc.pytorch.exporting import precision, targets_named
    from docc.pytorch.generation.capturing import capture
    from docc.pytorch.generation.decoder import Decoder
    from docc.pytorch.generation.text import generator_extras

    chosen, options = targets_named(targets), Options(quantize=quantize)
    precision.check_arguments(quantize, None, exclude)
    decoder = Decoder(hf_model, narrow_cache=quantize is not None)
    max_length = _checked_length(max_length, decoder.positions)
    extras = generator_extras(hf_model, tokenizer, max_length)
    exporter.check_destination(folder, extras.files)
    model, weights = capture(decoder, max_length)
    if exclude:
        model = precision.excluding(model, exclude)
    model, weights = exporter.round_weights(model, weights, options)
    bundle, _ = exporter.compile_bundle(model, chosen, options)
    exporter.write_folder(folder, bundle, weights, extras)
    return Path(folder)


def _checked_length(asked: Any, positions: int | None) -> int:
    if asked is None and positions is None:
        raise OptionError("give max_length, since the model does not say how many positions it has")
    length: Any = positions if asked is None else asked
    if not hasattr(length, "__index__") or length < 8:
        raise OptionError(f"max_length must be an integer from 8 up, but is {length!r}")
    if positions is not None and length > positions:
        raise OptionError(f"max_length is {length}, but the model has only {positions} positions")
    return operator.index(length)
