"""Who else can reach a tensor's memory.

PyTorch sees a write that goes through one of its tensors. It cannot see one through a NumPy array
or a DLPack capsule that was made earlier, but each of those holds a reference, and references are
counted. So memory is safe if ordinary tensors account for all references to it.
"""

from __future__ import annotations

import bisect
import gc
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

_C: Any = torch._C


def counts(tensors: list[Any]) -> list[int]:
    """How many tensors their storage has, and then how many references each of them has."""
    on_storage = _C._storage_Use_Count(_C._storage_address(tensors[0])) - 1  # Its Python object.
    return [on_storage, *(tensor._use_count() for tensor in tensors)]


def with_bases(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Each one once, and those that they are views of."""
    found = (x for tensor in tensors for x in (tensor, tensor._base) if x is not None)
    return list({id(tensor): tensor for tensor in found}.values())


def are_alone(tensors: list[torch.Tensor]) -> bool:
    """Whether nothing but these tensors, which share a storage, refers to it or to them."""
    on_storage, *references = counts(tensors)
    bases = [id(tensor._base) for tensor in tensors]
    return on_storage == len(tensors) and all(
        (expected := 1 + bases.count(id(tensor))) == found or _autograd_explains(tensor, expected)
        for tensor, found in zip(tensors, references, strict=True)
    )


def _autograd_explains(tensor: Any, expected: int) -> bool:
    """A loss that is still alive holds each parameter once, by the node that sums its gradient."""
    if not (tensor.requires_grad and tensor.is_leaf) or tensor.is_inference():
        return False
    with torch.inference_mode(False):
        edge = torch.autograd.graph.get_gradient_edge(tensor)  # Finds that node, or makes it.
    return edge is not None and bool(tensor._use_count() == expected + 1)


class Census:
    """All of the process's tensors and storages. Finding them takes some tens of milliseconds."""

    def tensors_on(self, storage: torch.UntypedStorage) -> list[torch.Tensor]:
        """Without those that may be the hidden owner of a NumPy array."""
        found = self._tensors.get(storage._cdata, [])
        if storage.resizable():  # `.numpy()` leaves a storage that cannot be resized.
            return found
        return [x for x in found if isinstance(x, torch.nn.Parameter) or id(x) in self._in_dicts]

    def is_private_part_of_a_file(self, storage: torch.UntypedStorage) -> bool:
        """Whether it is a slice of a file that PyTorch has mapped, whose bytes no other one has.

        That is how safetensors and `torch.load(mmap=True)` leave weights.
        """
        if storage.device.type != "cpu":
            return False
        start = storage.data_ptr()
        mappings = self._private_files
        first, end = mappings[bisect.bisect(mappings, (start + 1,)) - 1]
        others = [
            (low, key)
            for low, high, key in self._fixed_storages
            if low < start + storage.nbytes() and start < high and key != storage._cdata
        ]
        is_whole_file = [low == first and key not in self._tensors for low, key in others]
        return first <= start < end and is_whole_file == [True]

    @cached_property
    def _objects(self) -> list[Any]:
        everything = gc.get_objects()
        wanted = {
            kind
            for kind in set(map(type, everything))
            if kind is torch.UntypedStorage
            # Fake tensors and other wrappers have no memory of their own.
            or (torch.Tensor in kind.__mro__ and _dispatch(kind) is _dispatch(torch.Tensor))
        }
        return [x for x in everything if type(x) in wanted]

    @cached_property
    def _in_dicts(self) -> set[int]:
        """The identities of the tensors that a dict holds, as a state dict or a module does."""
        known = set(map(id, self._objects))
        dicts = [x for x in gc.get_objects() if type(x) in (dict, OrderedDict)]
        return known.intersection(map(id, gc.get_referents(*dicts)))

    @cached_property
    def _tensors(self) -> dict[int, list[torch.Tensor]]:
        found = defaultdict(list)
        for x in self._objects:
            if isinstance(x, torch.Tensor) and _has_own_memory(x):
                found[_C._storage_address(x)].append(x)
        return dict(found)

    @cached_property
    def _fixed_storages(self) -> set[tuple[int, int, int]]:
        """The span and the identity of each that may lie in memory which it does not own."""
        storages = [x for x in self._objects if isinstance(x, torch.UntypedStorage)]
        storages += [tensors[0].untyped_storage() for tensors in self._tensors.values()]
        return {
            (x.data_ptr(), x.data_ptr() + x.nbytes(), x._cdata)
            for x in storages
            if not x.resizable() and x.device.type == "cpu"
        }

    @cached_property
    def _private_files(self) -> list[tuple[int, int]]:
        spans = [(0, 0)]
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, permissions, _, _, inode = line.split()[:5]
            if permissions.endswith(b"p") and inode != b"0":
                low, high = span.split(b"-")
                spans.append((int(low, 16), int(high, 16)))
        return spans


def _dispatch(kind: Any) -> object:
    return kind.__torch_dispatch__


def _has_own_memory(tensor: torch.Tensor) -> bool:
    wrapped = torch._is_functional_tensor(tensor) or _C._functorch.is_functorch_wrapped_tensor(
        tensor
    )
    return _C._has_storage(tensor) and not wrapped
