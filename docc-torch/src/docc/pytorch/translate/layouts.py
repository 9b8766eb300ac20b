"""What fake tensors tell about the memory of the tensors that they stand for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from docc.sdfg import Shape
from docc.sdfg.strides import dense_strides
from docc.sdfg.symbolic import hint


def memory_order(strides: Shape) -> list[int]:
    """The dimensions from the outermost in memory inwards."""
    return sorted(range(len(strides)), key=lambda d: -hint(strides[d]))


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the elements are certain to fill their memory, with no gap and no overlap."""
    dense = dense_strides(shape, memory_order(strides))
    return 0 in shape or all(
        n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True)
    )


def writable_strides(shape: Shape, strides: Shape) -> Shape:
    """`strides`, or dense ones in their order if two elements would share a place."""
    reach = 0
    for d in reversed(memory_order(strides)):
        if hint(shape[d]) > 1 and hint(strides[d]) <= reach and 0 not in shape:
            return dense_strides(shape, memory_order(strides))
        reach += (hint(shape[d]) - 1) * hint(strides[d])
    return strides


def unshared(outputs: Sequence[object], inputs: Iterable[object]) -> dict[int, torch.Tensor]:
    """The outputs, by position, whose storage belongs to no input and no other output."""
    owners = Counter(map(storage_of, (*outputs, *inputs)))
    return {
        position: value
        for position, value in enumerate(outputs)
        if isinstance(value, torch.Tensor) and storage_of(value) and owners[storage_of(value)] == 1
    }


def storage_of(value: object) -> StorageWeakRef | None:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return StorageWeakRef(value.untyped_storage())
    return None
