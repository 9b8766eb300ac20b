"""Attributes that a method assigns to while it is traced.

A graph knows tensors that are written, but not names that are bound anew. `torch.export` turns a
buffer that is bound anew into a write at the end, and forgets any other assignment.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from docc.errors import UnsupportedError
from docc.pytorch.capture.compiled_modules import inner_name

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class _Snapshot:
    """What the attributes of a module and of those inside it are bound to."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = dict(root.named_modules())
        self._attributes = {path: _attributes(module) for path, module in self._modules.items()}
        self._contents = {
            id(x): copy.copy(x)
            for attributes in self._attributes.values()
            for x in attributes.values()
            if type(x) in (list, dict)
        }
        self.buffers = {
            (path, key): (x, x.untyped_storage())
            for path, module in self._modules.items()
            for key, x in module._buffers.items()
            if x is not None and x.layout is torch.strided
        }

    def changed_attributes(self) -> Iterator[str]:
        for path, module in self._modules.items():
            before = self._attributes[path]
            for key, now in _attributes(module).items():
                if key not in before or not self._is_same(before[key], now):
                    yield _name(path, key)

    def restore_attributes(self) -> None:
        for path, module in self._modules.items():
            for key in _attributes(module):
                del vars(module)[key]
            vars(module).update(self._attributes[path])
            for x in self._attributes[path].values():
                if id(x) in self._contents:
                    x.clear()
                    (x.extend if isinstance(x, list) else x.update)(self._contents[id(x)])

    def _is_same(self, before: Any, now: Any) -> bool:
        if id(before) not in self._contents or now is not before:
            return now is before
        sides = (x.values() if isinstance(x, dict) else x for x in (self._contents[id(now)], now))
        return len({tuple(map(id, side)) for side in sides}) == 1


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {key: x for key, x in vars(module).items() if key not in _OF_EVERY_MODULE}


def _name(path: str, key: str) -> str:
    return inner_name(f"{path}.{key}".lstrip("."))


@contextmanager
def watching_attributes(root: nn.Module) -> Iterator[set[str]]:
    """Gives the names of the attributes, other than buffers, that tracing has assigned to."""
    assigned: set[str] = set()
    snapshots: list[_Snapshot] = []

    def after(_: nn.Module, __: object, result: Any) -> Any:
        before = snapshots.pop()
        assigned.update(before.changed_attributes())
        if not _copy_rebound_buffers(root, before):
            return result
        # A result may be a buffer's old tensor, which the write at the end would reach.
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, result)

    start = root.register_forward_pre_hook(
        lambda *_: snapshots.append(_Snapshot(root)), prepend=True
    )
    with start, root.register_forward_hook(after):
        yield assigned


def _copy_rebound_buffers(root: nn.Module, before: _Snapshot) -> bool:
    """A new value may be an input or another buffer, which the last writes must not mix up."""
    names, found = Counter(id(old) for old, _ in before.buffers.values()), False
    for (path, key), (old, storage) in before.buffers.items():
        module = root.get_submodule(path)
        new, name = module._buffers.get(key), _name(path, key)
        if old.untyped_storage() is not storage:
            raise UnsupportedError(f"the model assigns to {name}.data. Assign to {name} itself.")
        if new is not old and new is not None:
            if names[id(old)] > 1:
                raise UnsupportedError(
                    f"the model binds {name!r} anew, which has a second name. Use {key}.copy_(...)."
                )
            setattr(module, key, new.clone())
            found = True
    return found


def refuse_state_in_attributes(
    root: nn.Module, inputs: Any, assigned: set[str], state: Sequence[torch.Tensor]
) -> None:
    """Most such attributes are caches or notes. Refuse the model if a second call shows otherwise.

    `state` are the tensors that a call changes. The model is left as it was.
    """
    (args, kwargs), before, values = inputs, _Snapshot(root), [x.clone() for x in state]

    def second_call(remembers: bool) -> list[Any]:
        try:
            with torch.random.fork_rng(devices=[]):
                root(*args, **kwargs)
                if not remembers:
                    before.restore_attributes()
                results = pytree.tree_leaves((root(*args, **kwargs), [*root.buffers()]))
            return [x.clone() for x in results if isinstance(x, torch.Tensor)]
        except Exception:  # An example need not be one that the model can run on.
            return []
        finally:
            before.restore_attributes()
            for (path, key), (old, _) in before.buffers.items():
                root.get_submodule(path)._buffers[key] = old
            for tensor, value in zip(state, values, strict=True):
                tensor.copy_(value)

    try:
        torch.testing.assert_close(second_call(True), second_call(False), equal_nan=True)
    except AssertionError:
        raise UnsupportedError(
            f"the model keeps state in Python, in {', '.join(sorted(assigned))}, so that a second "
            "call gives other results. Only tensors can be state: make that a buffer."
        ) from None
