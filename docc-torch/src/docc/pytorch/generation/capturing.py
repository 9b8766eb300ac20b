"""From a decoder to a model whose cache is state that grows.

    forward(ids[1, tokens], cache[past, ...]) -> logits, cache[past + tokens, ...]

is assembled like any method. The cache then leaves its inputs and outputs for the session.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from docc.errors import UnsupportedError
from docc.model import Entry, Model, Weight
from docc.model.model import requirement
from docc.pytorch.exporting.assembling import assemble
from docc.pytorch.generation.decoder import Decoder
from docc.pytorch.generation.tracing import trace_decoder
from docc.runtime.tensors import Array, numpy_dtype
from docc.sdfg.symbolic import hint


def capture(decoder: Decoder, max_length: int) -> tuple[Model, dict[str, Array]]:
    try:
        with torch.no_grad():
            traced = trace_decoder(decoder, max_length)
    except Exception as error:  # The model's code may raise anything.
        reason = str(error).strip().partition("\n")[0]
        name = type(decoder.model).__name__
        raise UnsupportedError(f"docc cannot capture {name}: {reason}") from error
    model, values = assemble({"forward": [traced]})
    (entry,) = model.entries
    caches = [
        Weight((name,), c.dtype, (0, *c.shape[1:]), optional=True, capacity=max_length)
        for name, c in entry.inputs[1:]
    ]
    values |= {
        x.names[0]: np.empty([*map(hint, x.shape)], numpy_dtype(x.dtype.name)) for x in caches
    }
    entry = _limited(_with_cache_as_state(entry, len(model.weights)), max_length)
    entry = replace(entry, vocabularies={0: decoder.vocabulary})
    return Model([entry], [*model.weights, *caches]), values


def _with_cache_as_state(entry: Entry, first_weight: int) -> Entry:
    containers, weights = dict(entry.sdfg.containers), dict(entry.weights)
    pairs = zip(entry.inputs[1:], entry.outputs[1:], strict=True)
    for number, ((_, old), (_, new)) in enumerate(pairs, first_weight):
        containers[new.name] = replace(new, reuses=old.name)
        weights[old.name] = weights[new.name] = number
    sdfg = replace(entry.sdfg, containers=containers)
    return replace(
        entry, sdfg=sdfg, inputs=entry.inputs[:1], outputs=entry.outputs[:1], weights=weights
    )


def _limited(entry: Entry, max_length: int) -> Entry:
    tokens, past = entry.dimensions
    has_room = requirement("le", past + tokens, max_length)
    refusals = {
        requirement("le", 1, tokens): "the prompt is empty: expected at least one token",
        requirement("le", tokens, max_length): (
            f"the prompt is too long: expected at most max_length = {max_length} tokens"
        ),
        has_room: f"the cache is full: expected at most max_length = {max_length} tokens in all",
    }
    return replace(entry, conditions=[has_room, *entry.conditions], refusals=refusals)
