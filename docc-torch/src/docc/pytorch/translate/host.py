"""The part of a graph that stays in Python.

Before and between the native steps of a call, Python values lie in a list of slots. The first
slots hold the call's arguments. An extern fills slots from containers, runs a few steps and hands
back the results that native code reads. After the native call, the epilogue makes the outputs that
are views or numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.node import map_aggregate

from docc.sdfg import SDFG, Container
from docc.sdfg.symbolic import Symbol

Boxed = Callable[[Sequence[Any]], list[Any]]
"""Runs a graph on all of its arguments, given as one list."""


@dataclass(frozen=True)
class Slot:
    index: int


@dataclass(frozen=True)
class Step:
    """`target = function(*args, **kwargs)`, where each Slot stands for its value."""

    target: Slot
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def run(self, slots: list[Any]) -> None:
        def value(x: Any) -> Any:
            return slots[x.index] if isinstance(x, Slot) else x

        args, kwargs = map_aggregate((self.args, dict(self.kwargs)), value)
        slots[self.target.index] = self.function(*args, **kwargs)

    @property
    def reads(self) -> list[Slot]:
        leaves: list[Any] = []
        map_aggregate((self.args, dict(self.kwargs)), leaves.append)
        return [leaf for leaf in leaves if isinstance(leaf, Slot)]


@dataclass
class Handover:
    """Containers that Python takes over from native code, and the steps that follow."""

    received: list[tuple[Slot, Container]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    def run(self, slots: list[Any], tensors: Sequence[torch.Tensor]) -> None:
        for (slot, _), tensor in zip(self.received, tensors, strict=True):
            slots[slot.index] = tensor
        for step in self.steps:
            step.run(slots)


@dataclass
class Fallback:
    """What one extern does. The last step of its handover is the operator itself."""

    name: str
    reason: str
    handover: Handover
    returned: list[tuple[int, Container]]
    """The operator's results that native code reads, by position."""
    released: list[Slot] = field(default_factory=list)
    """The slots that nothing reads afterwards."""

    def run(self, slots: list[Any], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.handover.run(slots, tensors)
        result = slots[self.handover.steps[-1].target.index]
        for slot in self.released:
            slots[slot.index] = None
        results = result if isinstance(result, list | tuple) else [result]
        return [results[position] for position, _ in self.returned]


class Host:
    """The Python side of one graph, nested graphs included."""

    def __init__(self, argument_count: int, gpu: torch.device | None) -> None:
        self._argument_count, self.gpu = argument_count, gpu
        self._initial: list[Any] = []
        self.sizes = self.slot()
        """Holds the values of the SDFG's symbols."""
        self.prologue: list[Step] = []
        self.inputs: list[Slot] = []
        """For each input of the SDFG, the argument or the constant that it is."""
        self.fallbacks: list[Fallback] = []
        """By the index of their Extern nodes."""
        self.epilogue = Handover()
        """Receives the outputs of the SDFG."""
        self.results: list[Slot] = []

    def slot(self, constant: object = None) -> Slot:
        self._initial.append(constant)
        return Slot(self._argument_count + len(self._initial) - 1)

    def start(self, args: Sequence[Any]) -> list[Any]:
        slots = [*args, *self._initial]
        for step in self.prologue:
            step.run(slots)
        return slots

    def finish(self, slots: list[Any], outputs: Sequence[torch.Tensor]) -> list[Any]:
        self.epilogue.run(slots, outputs)
        return [slots[slot.index] for slot in self.results]

    def slots_read(self) -> set[Slot]:
        handovers = [self.epilogue, *(call.handover for call in self.fallbacks)]
        steps = (step for handover in handovers for step in handover.steps)
        return {*self.results, *(slot for step in steps for slot in step.reads)}

    def release_early(self) -> None:
        """Let each extern drop the temporaries that it is the last to use."""
        needed = {*self.results, *(slot for step in self.epilogue.steps for slot in step.reads)}
        written = {step.target for call in self.fallbacks for step in call.handover.steps}
        written |= {slot for call in self.fallbacks for slot, _ in call.handover.received}
        for call in reversed(self.fallbacks):
            used = {slot for step in call.handover.steps for slot in (step.target, *step.reads)}
            call.released = list((used & written) - needed)
            needed |= used


@dataclass(frozen=True)
class Imported:
    sdfg: SDFG
    host: Host
    symbols: Mapping[Symbol, Callable[[Sequence[Any]], int]]
    """How to find the value of each of the SDFG's symbols in a call's arguments."""

    @property
    def fallbacks(self) -> dict[str, str]:
        """The operators that run in PyTorch, each with the reason."""
        return {call.name: call.reason for call in self.host.fallbacks}

    def describe_fallbacks(self) -> str:
        return ", ".join(f"{name} ({reason})" for name, reason in self.fallbacks.items())
