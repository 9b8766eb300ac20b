"""Packed sequences, in operators that can be traced.

PyTorch's own read the lengths in C++. These give the same `PackedSequence`, whose sizes depend on
data, so a model may do with its `data` what it likes. A recurrent layer runs on the padded form.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from docc.errors import UnsupportedError


class _Packing(NamedTuple):
    """What a tensor of batch sizes was made of."""

    lengths: Tensor
    """A copy, since the model may go on to change its own."""
    steps: int
    """Of the padded sequences."""
    places: Tensor
    """Of each row of the data, among all steps of all sequences."""

    @staticmethod
    def of(batch_sizes: Tensor) -> _Packing:
        if not isinstance(packing := getattr(batch_sizes, "docc_packing", None), _Packing):
            raise UnsupportedError(
                "a PackedSequence must be made inside the model. Give it the padded sequences and "
                "their lengths, and call pack_padded_sequence there."
            )
        return packing

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.places)

    def pad(self, data: Tensor, steps: int, value: float) -> Tensor:
        time = torch.arange(steps, device=data.device)[:, None]
        lengths = self.lengths.to(data.device)
        before = torch.minimum(lengths, time).sum(1, keepdim=True)
        rows = before + torch.arange(lengths.shape[0], device=data.device)
        is_live = time < lengths
        padded = data[torch.where(is_live, rows, 0)]
        return padded.masked_fill(~is_live[(..., *[None] * (data.ndim - 1))], value)


class _Functions:
    """Stands for the C++ functions that `torch.nn.utils.rnn` calls."""

    @staticmethod
    def _pack_padded_sequence(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, ...]:
        x = x.transpose(0, 1) if batch_first else x
        steps, batch = x.shape[:2]
        torch._check(lengths.shape[0] == batch, lambda: "expected a length for each sequence")
        # Lengths that are not sorted, or not from 1 to `steps`, make the call fail.
        earlier = lengths[(torch.arange(batch) - 1).clamp(min=0)]
        is_sound = ((lengths > 0) & (lengths <= earlier)).all()
        longest: Any = (lengths[0] * is_sound).item()
        torch._check(longest >= 1)
        torch._check(longest <= steps)

        is_live = torch.arange(steps)[:, None] < lengths
        places = is_live.flatten().nonzero()[:, 0].to(x.device)
        torch._check(places.shape[0] >= 1)
        batch_sizes = (torch.arange(longest)[:, None] < lengths).sum(1)
        batch_sizes.docc_packing = packing = _Packing(lengths.clone(), steps, places)  # type: ignore[attr-defined]
        return packing.pack(x), batch_sizes

    @staticmethod
    def _pad_packed_sequence(
        data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, steps: int
    ) -> tuple[Tensor, Tensor]:
        packing = _Packing.of(batch_sizes)
        padded = packing.pad(data, steps, value)
        return padded.transpose(0, 1) if batch_first else padded, packing.lengths.clone()


def _packed(layers: Any, sequence: rnn.PackedSequence, first: Any) -> Any:
    packing, is_lstm = _Packing.of(sequence.batch_sizes), layers.mode == "LSTM"
    layers._update_flat_weights()
    x = packing.pad(sequence.data, packing.steps, 0)
    if first is None:
        count = layers.num_layers * (1 + layers.bidirectional)
        widths = [layers.proj_size or layers.hidden_size, layers.hidden_size][: 1 + is_lstm]
        states = [x.new_zeros(count, x.shape[1], width) for width in widths]
    else:
        first = layers.permute_hidden(first, sequence.sorted_indices)
        states = list(first) if is_lstm else [first]
    y, *last = torch.ops.docc.recurrent_layers(
        layers.mode.lower(),
        x,
        states,
        packing.lengths.to(x.device),
        layers._flat_weights,
        layers.bias,
        layers.num_layers,
        layers.dropout if layers.training and layers.num_layers > 1 else 0.0,
        layers.bidirectional,
    )
    hidden = layers.permute_hidden(last if is_lstm else last[0], sequence.unsorted_indices)
    return rnn.PackedSequence(packing.pack(y), *sequence[1:]), tuple(hidden) if is_lstm else hidden


@contextmanager
def traceable_packing() -> Iterator[None]:
    """Other threads go on with PyTorch's own."""
    tracer = threading.get_ident()

    class Either:
        def __getattr__(self, name: str) -> Any:
            return getattr(_Functions if threading.get_ident() == tracer else torch._VF, name)

    def taking_packed(forward: Callable[..., Any]) -> Callable[..., Any]:
        def either(self: Any, input: Any, hx: Any = None) -> Any:
            is_ours = isinstance(input, rnn.PackedSequence) and threading.get_ident() == tracer
            return (_packed if is_ours else forward)(self, input, hx)

        return either

    with ExitStack() as patches:
        patches.enter_context(patch.object(rnn, "_VF", Either()))
        for kind in (nn.LSTM, nn.GRU, nn.RNN):
            patches.enter_context(patch.object(kind, "forward", taking_packed(kind.forward)))
        yield
