"""Recurrent layers, as a loop over time whose code does not depend on the length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from docc.errors import GraphError
from docc.ops import views
from docc.ops.activations import relu, sigmoid
from docc.ops.creation import full
from docc.ops.elementary import tanh
from docc.ops.loops import most, repeat
from docc.ops.pointwise import converted, where
from docc.ops.products import linear
from docc.ops.scattering import updated
from docc.ops.tensor import Tensor, differ
from docc.sdfg.scalar import index, lookup

Step = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]
"""Takes one row of the sequence, the states and the weights, and gives the new states."""


def recur(
    step: Step,
    sequence: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    backward: bool = False,
    lengths: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Gives the first state after each row, in the rows' order, and all states at the end.

    `lengths` has one for each of the batch. Past it the states stay, and the result has no meaning.
    """
    length = sequence.shape[0]
    blank = full(sequence.graph, (length, *states[0].shape), 0, states[0].dtype)
    if 0 in blank.shape:
        return blank, list(states)

    inputs = [sequence] if lengths is None else [sequence, lengths, most(lengths)]
    times = length if lengths is None else inputs[-1]

    def advance(count: Tensor, history: Tensor, *rest: Tensor) -> list[Tensor]:
        old, given = rest[: len(states)], rest[len(states) :]
        (rows, *limits), own_weights = given[: len(inputs)], given[len(inputs) :]
        end = limits[1].at() if limits else index(length)
        now = lookup(end - 1 - count.at() if backward else count.at(), length)
        new = step(rows.view(rows.shape[1:], lambda *at: rows.at(now, *at)), old, own_weights)
        if limits:
            is_live = views.unsqueeze(limits[0], 1) > index(now)
            new = [where(is_live, *pair) for pair in zip(new, old, strict=True)]
        return [updated(history, lambda *at: (now, *at), new[0]), *new]

    history, *final = repeat(times, advance, [blank, *states], inputs, weights, in_place=[0])
    return history, final


@dataclass(frozen=True)
class Weights:
    """Of one direction of one layer. Each matrix is [outputs, inputs], with the gates stacked."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


def layer(
    cell: str,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Weights,
    backward: bool = False,
    lengths: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """`x` is [time, batch, features]. A cell is "lstm", "gru", "rnn_tanh" or "rnn_relu"."""
    if x.rank != 3 or any(h.rank != 2 or differ(h.shape[0], x.shape[1]) for h in states):
        raise GraphError(f"the states {list(states)} do not fit the sequence {x}")
    named = {"hidden": weights.hidden, "bias": weights.hidden_bias, "out": weights.projection}
    present = {name: weight for name, weight in named.items() if weight is not None}

    def step(row: Tensor, old: Sequence[Tensor], given: Sequence[Tensor]) -> Sequence[Tensor]:
        own = dict(zip(present, given, strict=True))
        from_state = linear(old[0], own["hidden"], own.get("bias"))
        wide = [converted(part, x.dtype.arithmetic) for part in (row, from_state, *old)]
        h, *others = (converted(state, x.dtype) for state in CELLS[cell](*wide))
        return linear(h, own["out"]) if "out" in own else h, *others

    # What the input adds to the gates needs no state, so it is one product for all steps.
    from_input = linear(x, weights.input, weights.input_bias)
    return recur(step, from_input, states, list(present.values()), backward, lengths)


def _gates(stacked: Tensor, count: int) -> list[Tensor]:
    return views.split(stacked, [stacked.shape[1] // count] * count, 1)


def _lstm(from_input: Tensor, from_state: Tensor, _: Tensor, memory: Tensor) -> list[Tensor]:
    admit, keep, candidate, show = _gates(from_input + from_state, 4)
    memory = sigmoid(keep) * memory + sigmoid(admit) * tanh(candidate)
    return [sigmoid(show) * tanh(memory), memory]


def _gru(from_input: Tensor, from_state: Tensor, h: Tensor) -> list[Tensor]:
    a, b = _gates(from_input, 3), _gates(from_state, 3)
    reset, keep = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
    candidate = tanh(a[2] + b[2] * reset)
    return [(h - candidate) * keep + candidate]


CELLS: dict[str, Callable[..., list[Tensor]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_state, _: [tanh(from_input + from_state)],
    "rnn_relu": lambda from_input, from_state, _: [relu(from_input + from_state)],
}
