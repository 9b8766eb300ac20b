"""Modules that stand for others: the one inside `torch.compile(module)`, and one for a method."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from docc.errors import OptionError


def original(model: Any) -> Any:
    """The module that was compiled. Anything but such a wrapper is given as it is."""
    return original(model._orig_mod) if isinstance(model, torch._dynamo.OptimizedModule) else model


def with_hooks_of(model: Any, inner: Any) -> Any:
    """`inner` stands for `original(model)`. The wrapper's hooks are part of what is computed."""
    if not isinstance(model, torch._dynamo.OptimizedModule):
        return inner
    inner = with_hooks_of(model._orig_mod, inner)
    return _Hooked(model, inner) if model._forward_pre_hooks or model._forward_hooks else inner


def as_module(model: Any, method: str) -> Any:
    """What computes `model.method(...)` when it is called, since only `forward` can be traced."""
    inner = original(model)
    if method == "forward":
        return with_hooks_of(model, inner)
    if not isinstance(method, str) or not callable(getattr(inner, method, None)):
        raise OptionError(f"{type(inner).__name__} has no method {method!r}")
    return _Wrapper(inner, method)


def inner_name(name: str) -> str:
    """What the original module calls a weight of `as_module(...)`."""
    return name.rpartition("_wrapped_by_docc.")[2]


class _Wrapper(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, method: str | None = None) -> None:
        super().__init__()
        self._wrapped_by_docc = inner
        called = inner if method is None else getattr(inner, method)

        # Inputs are named after the parameters of `forward`.
        @functools.wraps(getattr(called, "forward", called), updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            return called(*args, **kwargs)

        self.forward = forward


class _Hooked(_Wrapper):
    def __init__(self, wrapper: torch.nn.Module, inner: torch.nn.Module) -> None:
        super().__init__(inner)
        for key, hook in wrapper._forward_pre_hooks.items():
            with_kwargs = key in wrapper._forward_pre_hooks_with_kwargs
            self.register_forward_pre_hook(_called_for(wrapper, hook), with_kwargs=with_kwargs)
        for key, hook in wrapper._forward_hooks.items():
            with_kwargs = key in wrapper._forward_hooks_with_kwargs
            self.register_forward_hook(_called_for(wrapper, hook), with_kwargs=with_kwargs)


def _called_for(wrapper: torch.nn.Module, hook: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *rest: hook(wrapper, *rest)
