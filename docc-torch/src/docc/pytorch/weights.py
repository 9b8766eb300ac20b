"""Keeps the buffers that `prepare` computes in step with the model's weights.

Dynamo passes weights as ordinary inputs, so each call may bring other ones, or the same with new
values. A packed buffer counts as current while each of its sources has the same storage, address,
version counter and fingerprint. The fingerprint, a hash of a few samples, is there for writes
through `.data` and to inference tensors, which no version counter sees.

A packed buffer is never written twice. New weights get a new one, and calls that are under way
finish on the old.
"""

from __future__ import annotations

import ctypes
import operator
import os
import threading
import weakref
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from docc.runtime.memory import Buffer
from docc.runtime.program import Program
from docc.sdfg import SDFG
from docc.sdfg.symbolic import evaluate

_HASH_BYTES = 8
_version = operator.attrgetter("_version")
_address = torch.Tensor.data_ptr


@dataclass(eq=False)
class _Copy:
    """A packed buffer, and the state of its sources when it was made."""

    buffer: Buffer
    stamp: list[object]


@dataclass(eq=False)
class Binding:
    """The packed buffers of one graph for one set of weights. They live as long as it does."""

    addresses: array[int]
    """A call's list of buffers, with the sources and the packed buffers filled in."""
    copies: list[_Copy]
    regions: ctypes.Array[ctypes.c_int64]
    versions: list[int | None]
    fingerprints: bytes
    watches: list[weakref.ref[torch.UntypedStorage]]
    """Their callbacks drop the binding as soon as one of the weights is freed."""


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

    This is needed only after a change to part of a tensor that PyTorch does not count: one through
    `.data` or NumPy, or to a tensor made under `torch.inference_mode()`.
    """
    with _lock:
        _copies.clear()
        for graph in _graphs:
            graph.forget(lambda _: True)


class PackedWeights:
    """The packed buffers of one graph, for every set of weights that it has met and that lives."""

    def __init__(self, program: Program, sdfg: SDFG, slots: Sequence[int]) -> None:
        """`slots` says where in a call's values each of the SDFG's inputs is."""
        self._program, self._outputs = program, len(sdfg.outputs)
        self.sources = sorted({i for packed in program.signature.packed for i in packed.sources})
        self._slots = [slots[i] for i in self.sources]
        inputs = sdfg.inputs
        self._inputs = len(inputs)
        self._bytes = [evaluate(inputs[i].bytes, {}) for i in self.sources]
        self._all_counted = True
        self._bindings: dict[tuple[int, ...], Binding] = {}
        with _lock:
            _graphs.add(self)

    def current(self, values: list[Any], threads: int) -> Binding:
        """Packed buffers that match a call's values. Keep the result while they are in use."""
        # Each pass over hundreds of weights shows in a small model's time.
        tensors = [values[slot] for slot in self._slots]
        key, versions = tuple(map(_address, tensors)), self._versions(tensors)
        binding = self._bindings.get(key)
        if (
            binding is not None
            and binding.versions == versions
            and (not key or binding.fingerprints == self._program.fingerprints(binding.regions))
        ):
            return binding
        del binding
        with _lock:
            self._bindings[key] = fresh = self._bind(key, versions, tensors, threads)
        return fresh

    def forget(self, is_stale: Callable[[Binding], bool]) -> None:
        for key, binding in self._bindings.copy().items():
            if is_stale(binding):
                self._bindings.pop(key, None)

    def _versions(self, tensors: list[torch.Tensor]) -> list[int | None]:
        if self._all_counted:
            try:
                return list(map(_version, tensors))
            except RuntimeError:
                self._all_counted = False
        return [None if tensor.is_inference() else tensor._version for tensor in tensors]

    def _bind(
        self,
        key: tuple[int, ...],
        versions: list[int | None],
        tensors: Sequence[torch.Tensor],
        threads: int,
    ) -> Binding:
        spans = [n for span in zip(key, self._bytes, strict=True) for n in span]
        regions = (ctypes.c_int64 * len(spans))(*spans)
        hashes = self._program.fingerprints(regions)
        storages = [tensor.untyped_storage() for tensor in tensors]
        stamps = {
            i: (weakref.ref(storages[n]), versions[n], hashes[n * _HASH_BYTES :][:_HASH_BYTES])
            for n, i in enumerate(self.sources)
        }
        known = dict(zip(self.sources, key, strict=True))
        addresses = [known.get(i, 0) for i in range(self._inputs + self._outputs)]
        copies = self._pack(stamps, addresses, threads)
        graph = weakref.ref(self)

        def drop(_: object) -> None:
            # The collector may run this anywhere, so it takes no lock.
            if (owner := graph()) is not None:
                owner._bindings.pop(key, None)
                # Dynamo keeps a graph long after its model is gone.
                owner._program.workspaces.release()

        watches = [weakref.ref(storage, drop) for storage in storages]
        addresses += [copy.buffer.address for copy in copies]
        return Binding(array("Q", addresses), copies, regions, versions, hashes, watches)

    def _pack(
        self, stamps: Mapping[int, object], addresses: list[int], threads: int
    ) -> list[_Copy]:
        """Share the buffers that are current, and compute the others."""
        copies: list[_Copy] = []
        made: dict[tuple[object, ...], _Copy] = {}
        stale: set[_Copy] = set()
        to_fill = []
        for packed in self._program.signature.packed:
            key = packed.recipe, *(addresses[i] for i in packed.sources)
            stamp = [stamps[i] for i in packed.sources]
            copy = made.get(key) or _copies.get(key)
            if copy is not None and copy.stamp == stamp:
                to_fill.append(0)
            else:
                stale.update([copy] if copy else [])
                copy = made[key] = _Copy(self._program.allocate(packed.bytes), stamp)
                to_fill.append(copy.buffer.address)
            copies.append(copy)
        if stale:
            # Before the new buffers are touched, so that memory never holds both.
            for graph in _graphs:
                graph.forget(lambda binding: not stale.isdisjoint(binding.copies))
            stale.clear()
        if made:
            with torch.profiler.record_function("docc::prepare"):
                self._program.prepare([*addresses, *to_fill], threads)
            _copies.update(made)
        return copies
