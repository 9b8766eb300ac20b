"""Guards that Dynamo lacks, on where in their storages the inputs of a graph lie.

AOT autograd builds the overlap of mutated inputs into the functional graph, down to the offsets,
and `as_strided` may count from the start of a storage. Given inputs that lie in another way, such
a graph would silently compute something else than eager.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import guards
from torch._dynamo.source import is_from_global_source, is_from_local_source
from torch._guards import Source
from torch._subclasses import FakeTensor


def guard_offsets(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Make Dynamo compile anew when an input moves from under a view at a given storage offset."""
    bases = map(_viewed_at_an_offset, module.graph.nodes)
    viewed = {_storage(x) for x in bases if isinstance(x, FakeTensor)}
    if not viewed:
        return
    examples = [
        node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")
    ]
    sources = {
        position: source
        for position, source in _sources(module, inputs).items()
        if _storage(x := examples[position]) in viewed and isinstance(x.storage_offset(), int)
    }
    if sources:
        claim = "inputs of as_strided have the storage offsets that were traced"
        _guard(claim, lambda tensors: [x.storage_offset() for x in tensors], sources, inputs)


def _viewed_at_an_offset(node: fx.Node) -> Any:
    name = getattr(node.target, "__name__", str(node.target))
    if not node.op.startswith("call") or not name.startswith("as_strided"):
        return None
    place = 4 if "scatter" in name else 3
    offset = node.args[place] if len(node.args) > place else node.kwargs.get("storage_offset")
    return None if offset is None else node.all_input_nodes[0].meta.get("example_value")


def guard_overlap(
    module: fx.GraphModule, inputs: Sequence[Any], mutated: Collection[int | None]
) -> None:
    """Make Dynamo compile anew when the inputs at the positions `mutated` overlap differently."""
    sources = _sources(module, inputs)
    # Of overlapping inputs, AOT autograd names any one as mutated.
    storages = {position: _storage(inputs[position]) for position in sources}
    changed = {storage for position, storage in storages.items() if position in mutated}
    written = [i for i, storage in enumerate(storages.values()) if storage in changed]
    if written and len(sources) > 1:
        claim = "mutated inputs overlap the other inputs as they did when traced"
        _guard(claim, functools.partial(_overlaps, written), sources, inputs)


def _sources(module: fx.GraphModule, inputs: Sequence[Any]) -> dict[int, Source]:
    """The tensors that a guard can reach, by their positions among the inputs."""
    return {
        position: source
        for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if isinstance(inputs[position], torch.Tensor)
        and inputs[position].layout is torch.strided
        and (source := getattr(node, "_dynamo_source", None)) is not None
        and (is_from_local_source(source) or is_from_global_source(source))
    }


def _guard(
    claim: str,
    describe: Callable[[Sequence[torch.Tensor]], object],
    sources: dict[int, Source],
    inputs: Sequence[Any],
) -> None:
    traced = describe([inputs[position] for position in sources])

    def as_traced(builder: Any, _: object) -> None:
        tensors = ", ".join(builder.arg_ref(source.name) for source in sources.values())
        builder.add_python_lambda_leaf_guard_to_root(
            [f"___docc_describe([{tensors}]) == ___docc_traced"],
            [f"docc: {claim}"],
            {**guards._get_closure_vars(), "___docc_describe": describe, "___docc_traced": traced},
        )

    guards.install_guard(next(iter(sources.values())).make_guard(as_traced))


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _overlaps(written: Sequence[int], tensors: Sequence[torch.Tensor]) -> list[object]:
    """The place of each tensor that shares memory with a written one."""
    storages = list(map(_storage, tensors))
    if len(set(storages)) == len(storages):
        return []
    return [
        (i, j, _place(tensors[i]), _place(tensors[j]))
        for i in written
        for j, storage in enumerate(storages)
        if i != j and storage == storages[i] and spans_meet(tensors[i], tensors[j])
    ]


def _span(tensor: torch.Tensor) -> range:
    """In bytes from the start of the storage."""
    first = int(tensor.storage_offset())
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize if tensor.numel() else 0)


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return _storage(first) == _storage(second) and spans_meet(first, second)


def spans_meet(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For two tensors on one storage."""
    a, b = _span(first), _span(second)
    return max(a.start, b.start) < min(a.stop, b.stop)


def _place(tensor: torch.Tensor) -> object:
    """The graph receives the base of overlapping inputs, on which Dynamo has no guard either."""
    base = tensor._base if tensor._base is not None else tensor
    views = [(x.shape, x.stride(), x.storage_offset()) for x in (tensor, base)]
    return views, tensor.untyped_storage().nbytes()
