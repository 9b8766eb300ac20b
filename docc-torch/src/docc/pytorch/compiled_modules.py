"""Getting at the module inside the wrapper that `torch.compile(module)` gives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


def original(model: Any) -> Any:
    """The module that was compiled. Anything but such a wrapper is given as it is."""
    return original(model._orig_mod) if isinstance(model, torch._dynamo.OptimizedModule) else model


def with_hooks_of(model: Any, inner: Any) -> Any:
    """`inner` stands for `original(model)`. The wrapper's hooks are part of what is computed."""
    if not isinstance(model, torch._dynamo.OptimizedModule):
        return inner
    inner = with_hooks_of(model._orig_mod, inner)
    return _Hooked(model, inner) if model._forward_pre_hooks or model._forward_hooks else inner


def inner_name(name: str) -> str:
    """What the original module calls a weight of `with_hooks_of(...)`."""
    return name.rpartition("_hooked_module.")[2]


class _Hooked(torch.nn.Module):
    def __init__(self, wrapper: torch.nn.Module, inner: torch.nn.Module) -> None:
        super().__init__()
        self._hooked_module = inner

        # Inputs are named after the parameters of `forward`.
        @functools.wraps(inner.forward, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            return inner(*args, **kwargs)

        self.forward = forward
        for key, hook in wrapper._forward_pre_hooks.items():
            with_kwargs = key in wrapper._forward_pre_hooks_with_kwargs
            self.register_forward_pre_hook(_called_for(wrapper, hook), with_kwargs=with_kwargs)
        for key, hook in wrapper._forward_hooks.items():
            with_kwargs = key in wrapper._forward_hooks_with_kwargs
            self.register_forward_hook(_called_for(wrapper, hook), with_kwargs=with_kwargs)


def _called_for(wrapper: torch.nn.Module, hook: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *rest: hook(wrapper, *rest)
