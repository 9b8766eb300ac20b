"""A guard that Dynamo lacks: on how the mutated inputs of a graph overlap its other inputs.

AOT autograd builds the overlap that it sees into the functional graph, down to the offsets. Given
inputs that overlap in another way, that graph would silently compute something else than eager.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import guards
from torch._dynamo.source import is_from_global_source, is_from_local_source


def guard_overlap(
    module: fx.GraphModule, inputs: Sequence[Any], mutated: Collection[int | None]
) -> None:
    """Make Dynamo compile anew when the inputs at the positions `mutated` overlap differently."""
    sources = {
        position: source
        for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if isinstance(inputs[position], torch.Tensor)
        and inputs[position].layout is torch.strided
        and (source := getattr(node, "_dynamo_source", None)) is not None
        and (is_from_local_source(source) or is_from_global_source(source))
    }
    # Of overlapping inputs, AOT autograd names any one as mutated.
    storages = {position: inputs[position].untyped_storage()._cdata for position in sources}
    changed = {storage for position, storage in storages.items() if position in mutated}
    written = [i for i, storage in enumerate(storages.values()) if storage in changed]
    if not written or len(sources) < 2:
        return
    describe = functools.partial(_overlaps, written)
    traced = describe([inputs[position] for position in sources])

    def same_overlap(builder: Any, _: object) -> None:
        tensors = ", ".join(builder.arg_ref(source.name) for source in sources.values())
        builder.add_python_lambda_leaf_guard_to_root(
            [f"___docc_overlaps([{tensors}]) == ___docc_traced"],
            ["docc: mutated inputs overlap the other inputs as they did when traced"],
            {**guards._get_closure_vars(), "___docc_overlaps": describe, "___docc_traced": traced},
        )

    guards.install_guard(next(iter(sources.values())).make_guard(same_overlap))


def _overlaps(written: Sequence[int], tensors: Sequence[torch.Tensor]) -> list[object]:
    """The place of each tensor that shares memory with a written one."""
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    if len(set(storages)) == len(storages):
        return []
    return [
        (i, j, _place(tensors[i]), _place(tensors[j]))
        for i in written
        for j, storage in enumerate(storages)
        if i != j and storage == storages[i] and _meet(_span(tensors[i]), _span(tensors[j]))
    ]


def _span(tensor: torch.Tensor) -> range:
    """In bytes from the start of the storage."""
    first = int(tensor.storage_offset())
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize if tensor.numel() else 0)


def _meet(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def _place(tensor: torch.Tensor) -> object:
    """The graph receives the base of overlapping inputs, on which Dynamo has no guard either."""
    base = tensor._base if tensor._base is not None else tensor
    views = [(x.shape, x.stride(), x.storage_offset()) for x in (tensor, base)]
    return views, tensor.untyped_storage().nbytes()
