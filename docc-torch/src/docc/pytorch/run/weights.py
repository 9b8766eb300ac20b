"""Keeps the buffers that `prepare` computes in step with the model's weights.

Dynamo passes weights as ordinary inputs, so each call may bring other ones, or the same with new
values. A packed buffer counts as current while each of its sources has the same address and the
same stamp, which `changes` gives.

A packed buffer is never written twice. New weights get a new one, and calls that are under way
finish on the old.
"""

from __future__ import annotations

import os
import threading
import weakref
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from docc.pytorch.run import changes
from docc.pytorch.run.changes import Watch, address, is_marked
from docc.pytorch.run.placement import Memory, Placement
from docc.sdfg import SDFG
from docc.sdfg.symbolic import evaluate


@dataclass(eq=False)
class _Copy:
    """A packed buffer, and the state of its sources when it was made."""

    buffer: Memory
    stamp: list[object]


@dataclass(eq=False)
class Binding:
    """The packed buffers of one graph for one set of weights. They live as long as it does."""

    addresses: array[int]
    """A call's list of buffers, with the sources and the packed buffers filled in."""
    copies: list[_Copy]
    stamps: list[object]
    storages: list[int] = field(default_factory=list)
    """The identity of each source's storage. One that has moved leaves its address to others."""
    starts: list[int] = field(default_factory=list)
    """Where each of those began."""
    watchers: list[weakref.ref[torch.UntypedStorage]] = field(default_factory=list)
    """Their callbacks drop the binding as soon as one of the storages is freed."""
    marks_set: int | None = None
    """`Watch.marks_set` when it was last found current. None if a mark cannot be trusted."""


_storage_of: Callable[[torch.Tensor], int] = vars(torch._C)["_storage_address"]
_start_of_storage: Callable[[torch.Tensor], int] = vars(torch._C)["_data_address"]

_lock = threading.RLock()
# A forked child must not inherit it from a thread that it lacks.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_copies: weakref.WeakValueDictionary[tuple[object, ...], _Copy] = weakref.WeakValueDictionary()
"""By recipe and the addresses of the sources, for all graphs."""
_graphs: weakref.WeakSet[PackedWeights] = weakref.WeakSet()


def refresh_weights() -> None:
    """Make every compiled model read its weights afresh on its next call.

    This is needed only after an edit to a model that was compiled with `frozen=True`.
    """
    with _lock:
        changes.forget_all()
        _copies.clear()
        for graph in _graphs:
            graph.forget(lambda _: True)


def _forget_former_places(tensors: Sequence[torch.Tensor]) -> None:
    """A storage lives on when it moves, as by `share_memory_` or an offloading's `resize_`."""
    now = {_storage_of(tensor): _start_of_storage(tensor) for tensor in tensors}

    def has_moved(binding: Binding) -> bool:
        return [*map(now.get, binding.storages, binding.starts)] != binding.starts

    for graph in _graphs:
        graph.forget(has_moved)


class PackedWeights:
    """The packed buffers of one graph, for every set of weights that it has met and that lives."""

    def __init__(self, library: Placement, sdfg: SDFG, slots: Sequence[int], frozen: bool) -> None:
        """`slots` says where in a call's values each of the SDFG's inputs is."""
        self._library, self._outputs, self._frozen = library, len(sdfg.outputs), frozen
        self.sources = sorted({i for packed in library.signature.packed for i in packed.sources})
        self._slots = [slots[i] for i in self.sources]
        inputs = sdfg.inputs
        self._inputs = len(inputs)
        self._bytes = [evaluate(inputs[i].bytes, {}) for i in self.sources]
        self._bindings: dict[tuple[int, ...], Binding] = {}
        self.unwatched: dict[str, int] = {}
        """How many bytes the last call had to look at, for each reason."""
        with _lock:
            _graphs.add(self)

    def current(self, values: list[Any], threads: int) -> Binding:
        """Packed buffers that match a call's values. Keep the result while they are in use."""
        # Each pass over hundreds of weights shows in a small model's time.
        tensors = [values[slot] for slot in self._slots]
        binding = self._bindings.get(tuple(map(address, tensors)))
        if binding is not None and (
            binding.storages == [*map(_storage_of, tensors)]
            if self._frozen
            else all(map(is_marked, tensors)) and binding.marks_set == Watch.marks_set
        ):
            return binding
        del binding
        with _lock:
            return self._look_closely(tensors, threads)

    def packed_anew(self, values: list[Any], threads: int) -> Binding:
        """For a call that a program captures in a graph. No Python runs when that is replayed.

        So the graph gets the packing too, and with it the weights' values at each replay. The
        buffers come from the graph's own pool of memory, which lives as long as it does.
        """
        addresses = self._addresses([address(values[slot]) for slot in self._slots])
        packed = self._library.signature.packed
        copies = [_Copy(self._library.allocate(each.bytes), []) for each in packed]
        addresses += [copy.buffer.address for copy in copies]
        if copies:
            self._library.prepare(addresses, threads)
        return Binding(array("Q", addresses), copies, [])

    def forget(self, is_stale: Callable[[Binding], bool]) -> None:
        for key, binding in self._bindings.copy().items():
            if is_stale(binding):
                self._bindings.pop(key, None)

    def _look_closely(self, tensors: Sequence[torch.Tensor], threads: int) -> Binding:
        replays = Watch.replays
        watches = [Watch() for _ in tensors] if self._frozen else changes.watch(tensors)
        stamps = list(map(changes.stamp, tensors, self._bytes, watches))
        key, storages = tuple(map(address, tensors)), [*map(_storage_of, tensors)]
        if (binding := self._bindings.get(key)) is None:
            _forget_former_places(tensors)
        if binding is None or (binding.stamps, binding.storages) != (stamps, storages):
            del binding
            binding = self._bindings[key] = self._bind(key, stamps, tensors, threads)
        unwatched: dict[str, int] = {}
        for known, size in zip(watches, self._bytes, strict=True):
            if known.obstacle:
                unwatched[known.obstacle] = unwatched.get(known.obstacle, 0) + size
        self.unwatched, binding.marks_set = unwatched, None if unwatched else Watch.marks_set
        if replays != Watch.replays:  # On another thread, meanwhile.
            binding.marks_set = None
        return binding

    def _bind(
        self,
        key: tuple[int, ...],
        stamps: list[object],
        tensors: Sequence[torch.Tensor],
        threads: int,
    ) -> Binding:
        addresses = self._addresses(key)
        copies = self._pack(dict(zip(self.sources, stamps, strict=True)), addresses, threads)
        graph = weakref.ref(self)

        def drop(_: object) -> None:
            # The collector may run this anywhere, so it takes no lock.
            if (owner := graph()) is not None:
                owner._bindings.pop(key, None)
                # Dynamo keeps a graph long after its model is gone.
                owner._library.free_workspaces()

        watchers = [weakref.ref(tensor.untyped_storage(), drop) for tensor in tensors]
        places = [*map(_storage_of, tensors)], [*map(_start_of_storage, tensors)]
        addresses += [copy.buffer.address for copy in copies]
        return Binding(array("Q", addresses), copies, stamps, *places, watchers)

    def _addresses(self, of_sources: Sequence[int]) -> list[int]:
        known = dict(zip(self.sources, of_sources, strict=True))
        return [known.get(i, 0) for i in range(self._inputs + self._outputs)]

    def _pack(
        self, stamps: Mapping[int, object], addresses: list[int], threads: int
    ) -> list[_Copy]:
        """Share the buffers that are current, and compute the others."""
        copies: list[_Copy] = []
        made: dict[tuple[object, ...], _Copy] = {}
        stale: set[_Copy] = set()
        to_fill = []
        for packed in self._library.signature.packed:
            key = packed.recipe, *(addresses[i] for i in packed.sources)
            stamp = [stamps[i] for i in packed.sources]
            copy = made.get(key) or _copies.get(key)
            if copy is not None and copy.stamp == stamp:
                to_fill.append(0)
            else:
                stale.update([copy] if copy else [])
                copy = made[key] = _Copy(self._library.allocate(packed.bytes), stamp)
                to_fill.append(copy.buffer.address)
            copies.append(copy)
        if stale:
            # Before the new buffers are touched, so that memory never holds both.
            for graph in _graphs:
                graph.forget(lambda binding: not stale.isdisjoint(binding.copies))
            stale.clear()
        if made:
            with torch.profiler.record_function("docc::prepare"):
                self._library.prepare([*addresses, *to_fill], threads)
            _copies.update(made)
        return copies
