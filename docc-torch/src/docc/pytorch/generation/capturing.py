"""From a decoder to a model whose cache is state that grows.

    forward(ids[1, tokens], cache[past, ...]) -> logits, cache[past + tokens, ...]

is traced like any method. The cache then leaves its inputs and outputs, and the session gives `past`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch.export import Dim

from docc.errors import UnsupportedError
from docc.model import Entry, Model, Weight
from docc.model.model import GROWING_STATE, requirement
from docc.pytorch.exporting.assembling import assemble
from docc.pytorch.exporting.size_one import size_oblivious
from docc.pytorch.exporting.tracing import Method, trace_method
from docc.pytorch.generation.decoder import Decoder
from docc.runtime.tensors import Array, numpy_dtype


def capture(decoder: Decoder, max_length: int) -> tuple[Model, dict[str, Array]]:
    try:
        with torch.no_grad():
            method = _trace(decoder, max_length)
    except Exception as error:  # The model's code may raise anything.
        reason = str(error).strip().partition("\n")[0]
        name = type(decoder.model).__name__
        raise UnsupportedError(f"docc cannot capture {name}: {reason}") from error
    for source in method.weights:
        source.names = [name.removeprefix("model.") for name in source.names]
    model, values = assemble({"forward": method})
    (entry,) = model.entries
    caches = [
        Weight((f"docc.cache{n}",), c.dtype, (0, *c.shape[1:]), True, capacity=max_length)
        for n, (_, c) in enumerate(entry.inputs[1:])
    ]
    values |= {x.names[0]: np.empty(x.shape, numpy_dtype(x.dtype.name)) for x in caches}
    entry = _limited(_with_cache_as_state(entry, len(model.weights)), max_length)
    entry = replace(entry, vocabularies={0: decoder.vocabulary})
    return Model([entry], [*model.weights, *caches]), values


def _trace(decoder: Decoder, max_length: int) -> Method:
    ids = torch.zeros(1, min(max_length // 2, 32), dtype=torch.int64, device=decoder.model.device)
    cache = decoder.cache_after(ids)
    tokens, past = Dim("tokens", min=1, max=max_length), Dim("past", min=0, max=max_length)
    shapes = {1: tokens}, [{0: past}] * len(cache)
    # One trace then holds for a single token and for an empty cache, or its guards say otherwise.
    with size_oblivious():
        program = torch.export.export(decoder, (ids, cache), dynamic_shapes=shapes)
    return trace_method(program, None)


def _with_cache_as_state(entry: Entry, first_weight: int) -> Entry:
    containers, weights = dict(entry.sdfg.containers), dict(entry.weights)
    pairs = zip(entry.inputs[1:], entry.outputs[1:], strict=True)
    for number, ((_, old), (_, new)) in enumerate(pairs, first_weight):
        containers[new.name] = replace(new, reuses=old.name)
        weights[old.name] = weights[new.name] = number
    return replace(
        entry,
        sdfg=replace(entry.sdfg, containers=containers),
        inputs=entry.inputs[:1],
        outputs=[("logits", entry.outputs[0][1])],
        weights=weights,
        dimensions={
            symbol: replace(shown, input=GROWING_STATE) if shown.input else shown
            for symbol, shown in entry.dimensions.items()
        },
    )


def _limited(entry: Entry, max_length: int) -> Entry:
    tokens, past = entry.dimensions
    has_room = requirement("le", past + tokens, max_length)
    refusals = {
        requirement("le", 1, tokens): "the prompt is empty: expected at least one token",
        requirement("le", tokens, max_length): (
            f"the prompt is too long: the model was exported with max_length = {max_length}"
        ),
        has_room: f"the cache is full: a session holds max_length = {max_length} tokens in all",
    }
    return replace(entry, conditions=[has_room, *entry.conditions], refusals=refusals)
