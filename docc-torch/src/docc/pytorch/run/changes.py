"""Notices when the values of weights change, by whatever route.

Version counters miss many edits. PyTorch's copy-on-write mark does not: a lazy clone that is
dropped at once leaves it on the storage, and the first access that could write takes it off.
Nothing is copied. A missing mark means "perhaps changed", and a hash of all bytes then decides.

Memory that others can write cannot be watched so, and is hashed on every call. On a GPU the host
would have to wait for a hash, so there "perhaps changed" counts as changed.

The replay of a CUDA graph writes to addresses that it took long ago, and leaves the mark. Nothing
tells which those are, so after any replay all weights on GPUs have perhaps changed.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import xxhash

from docc.pytorch.run.holders import Census, are_alone, counts, with_bases

_C: Any = torch._C

SHARED = "an array, a DLPack capsule or a running operator refers to their memory"
BUSY = "another thread was using them"
FOREIGN = "their memory is shared, or is not PyTorch's own and cannot be moved there"

is_marked: Callable[[torch.Tensor], bool] = _C._is_cow_tensor


def _address_by_offset(tensor: torch.Tensor) -> int:
    return int(_C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize)


address: Callable[[torch.Tensor], int] = getattr(torch.Tensor, "const_data_ptr", _address_by_offset)
"""For reading. `data_ptr` would take the mark off. The method is new in torch 2.13."""


@dataclass(eq=False)
class Watch:
    """What is known of one storage."""

    marks_set: ClassVar[int] = 0
    """In all, with the replays. While this stands still, a mark that is there means no change."""
    replays: ClassVar[int] = 0
    """Of all CUDA graphs."""

    is_set: bool = False
    obstacle: str | None = None
    """Why the mark cannot be trusted."""
    stamps: dict[tuple[int, int], object] = field(default_factory=dict)
    """By address and length. They hold while the mark does."""
    replays_seen: int = 0
    holders: list[weakref.ref[torch.Tensor]] = field(default_factory=list)
    """The tensors on it that the last census found."""
    counted: list[int] = field(default_factory=list)
    """Its references when an obstacle was found, so that it is not looked for on every call."""
    former: torch.UntypedStorage | None = None
    """Where it was moved from. Calls on other threads may still be reading there."""


_watches: weakref.WeakKeyDictionary[torch.UntypedStorage, Watch] = weakref.WeakKeyDictionary()


def watch(tensors: Sequence[torch.Tensor]) -> list[Watch]:
    """Set the marks that are missing. This may move tensors. For one thread at a time."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.untyped_storage()].append(tensor)
    census = Census()
    with _C.DisableTorchFunction():
        for storage, group in groups.items():
            known = _watches.setdefault(storage, Watch())
            if not (known.is_set and is_marked(group[0])):
                _renew(known, with_bases(group), census)
            if group[0].is_cuda:
                _count_replays()
                if known.replays_seen != (replays := Watch.replays):
                    known.replays_seen = replays
                    known.stamps.clear()
    return [_watches[tensor.untyped_storage()] for tensor in tensors]


def stamp(tensor: torch.Tensor, size: int, known: Watch) -> object:
    """Equal stamps mean that the first `size` bytes are equal."""
    span = address(tensor), size
    if span not in known.stamps:
        if tensor.is_cpu:
            content = (ctypes.c_char * size).from_address(span[0])
            known.stamps[span] = xxhash.xxh3_128_digest(memoryview(content))
        else:
            known.stamps[span] = object()
    return known.stamps[span]


def forget_all() -> None:
    for known in _watches.values():
        known.stamps.clear()


@functools.cache
def _count_replays() -> None:
    """PyTorch has a hook for this only from 2.14 on. Each of its ways to replay ends here."""
    replay = _C._CUDAGraph.replay

    def counted(graph: object) -> None:
        try:
            replay(graph)
        finally:
            Watch.replays += 1
            Watch.marks_set += 1

    _C._CUDAGraph.replay = counted


def _renew(known: Watch, tensors: list[torch.Tensor], census: Census) -> None:
    known.is_set = False
    known.stamps.clear()
    if known.obstacle in (SHARED, FOREIGN) and counts(tensors) == known.counted:
        return
    storage, holders = tensors[0].untyped_storage(), _holders(known, tensors, census)
    known.obstacle = _mark(known, holders) if holders else SHARED
    if known.obstacle is FOREIGN and census.is_private_part_of_a_file(storage):
        _watches[_move(holders)] = _watches.pop(storage)
        known.former = storage
        known.obstacle = _mark(known, holders)
    known.is_set, known.counted = known.obstacle is None, counts(tensors)


def _mark(known: Watch, holders: list[torch.Tensor]) -> str | None:
    """Set the mark on the storage of these tensors. Gives what keeps it from being trusted."""
    Watch.marks_set += 1  # First, since other threads run while PyTorch sets the mark.
    tensor, before = holders[0], address(holders[0])
    try:
        twin = torch._lazy_clone(tensor.detach()).untyped_storage()
    except RuntimeError:  # The memory is not from PyTorch's allocator.
        return FOREIGN
    _let_it_resize(tensor.untyped_storage())
    if are_alone(holders) and address(tensor) == before:
        return None
    # Another thread has begun to use it. A write moves it and leaves the old memory to the twin,
    # while an operator may still be reading there.
    known.former = twin
    return BUSY


def _let_it_resize(storage: torch.UntypedStorage) -> None:
    """Offloading frees weights with `resize_(0)`, after which PyTorch cannot take a mark off."""
    held = weakref.ref(storage)

    def resize_(size: int) -> Any:
        own: Any = held()
        own.data_ptr()  # Takes the mark off.
        return torch.UntypedStorage.resize_(own, size)

    vars(storage)["resize_"] = resize_


def _holders(known: Watch, tensors: list[torch.Tensor], census: Census) -> list[torch.Tensor]:
    """All tensors on the storage, or none if something else refers to it too."""
    storage = tensors[0].untyped_storage()
    if are_alone(tensors):
        return tensors
    earlier = (x for held in known.holders if (x := held()) is not None)
    holders = with_bases([*tensors, *(x for x in earlier if x.untyped_storage() is storage)])
    if are_alone(holders):
        return holders
    others = [x for x in census.tensors_on(storage) if not any(x is y for y in tensors)]
    known.holders = list(map(weakref.ref, others))
    holders = with_bases([*tensors, *others])
    return holders if are_alone(holders) else []


def _move(tensors: list[torch.Tensor]) -> torch.UntypedStorage:
    """Put all tensors of one storage on a copy of it in PyTorch's own memory."""
    copy: torch.UntypedStorage = tensors[0].untyped_storage().clone()
    for tensor in tensors:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.data = tensor.new_empty(0).set_(copy, *place)
    return copy
