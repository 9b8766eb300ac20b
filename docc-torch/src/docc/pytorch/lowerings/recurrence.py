"""`nn.LSTM`, `nn.GRU` and `nn.RNN`.

PyTorch unrolls these while it traces, which fixes the length. Its operators for them are composite,
so no graph of ATen operators can hold one. Each is traced as an operator of docc's own instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from docc.errors import UnsupportedError
from docc.ops import Tensor, assembly, recurrence, views
from docc.pytorch.lowerings.table import Site, aten, lowers

_library = torch.library.Library("docc", "FRAGMENT")
_library.define(
    "recurrent_layers(str cell, Tensor x, Tensor[] states, Tensor? lengths, Tensor[] weights, "
    "bool has_biases, int layers, float dropout, bool bidirectional) -> Tensor[]"
)


def _run(cell: str, x: torch.Tensor, states: Sequence[torch.Tensor], *rest: Any) -> Any:
    lengths, *layers, dropout, bidirectional = rest
    first = states if cell == "lstm" else states[0]
    settings = first, *layers, dropout, dropout > 0, bidirectional
    if lengths is None:
        y, *last = getattr(torch, cell)(x, *settings, False)
    else:
        data, batch_sizes = torch._pack_padded_sequence(x, lengths.cpu(), False)
        data, *last = getattr(torch, cell)(data, batch_sizes, *settings)
        y, _ = torch._pad_packed_sequence(data, batch_sizes, False, 0, len(x))
    return [result.contiguous() for result in (y, *last)]


def _shapes(cell: str, x: torch.Tensor, states: Sequence[torch.Tensor], *rest: Any) -> Any:
    features = states[0].shape[2] * (2 if rest[-1] else 1)
    return [x.new_empty((*x.shape[:2], features)), *(h.new_empty(h.shape) for h in states)]


_library.impl("recurrent_layers", _run, "CompositeExplicitAutograd")
torch.library.register_fake("docc::recurrent_layers", _shapes, lib=_library)


def _whole(cell: str, x: torch.Tensor, first: Any, weights: Any, *rest: Any) -> Any:
    has_biases, layers, dropout, training, bidirectional, batch_first = rest
    y, *last = torch.ops.docc.recurrent_layers(
        cell,
        x.transpose(0, 1) if batch_first else x,
        first if cell == "lstm" else [first],
        None,
        weights,
        has_biases,
        layers,
        dropout if training and layers > 1 else 0.0,
        bidirectional,
    )
    return y.transpose(0, 1) if batch_first else y, *last


COMPOSITES: dict[Any, Callable[..., Any]] = {
    getattr(aten, cell).input: partial(_whole, cell)
    for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}


@lowers(torch.ops.docc.recurrent_layers)
def _layers(site: Site, cell: str, x: Tensor, states: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    lengths, flat, has_biases, layers, dropout, bidirectional = rest
    if dropout:
        raise UnsupportedError("dropout between the layers draws random numbers")
    directions = (False, True) if bidirectional else (False,)
    each = len(flat) // (layers * len(directions))
    last: list[list[Tensor]] = []
    for _ in range(layers):
        outputs = []
        for backward in directions:
            number = len(last)
            own = flat[number * each : (number + 1) * each]
            weights = recurrence.Weights(*(own if has_biases else [*own[:2], None, None, *own[2:]]))
            first = [views.select(h, 0, number) for h in states]
            output, final = recurrence.layer(cell, x, first, weights, backward, lengths)
            outputs.append(output)
            last.append(final)
        x = assembly.cat(outputs, 2)
    return [x, *map(assembly.stack, zip(*last, strict=True))]
