"""The `options` of `torch.compile`, checked."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from docc import compiler
from docc.errors import DoccWarning, OptionError

_FALLBACK_POLICIES = ("warn", "error")


@dataclass(frozen=True)
class Settings:
    target: str | None = None
    fallback: str = "warn"
    math: str = "fast"
    tune: bool = False
    quantize: str | None = None
    exclude: Sequence[str] = ()
    frozen: bool = False
    on_compile: Callable[[dict[str, Any]], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.target, str | None):
            raise OptionError(f'target must be a name such as "openmp", not {self.target!r}')
        if self.fallback not in _FALLBACK_POLICIES:
            raise OptionError(f'fallback must be "warn" or "error", not {self.fallback!r}')
        if not isinstance(self.frozen, bool):
            raise OptionError(f"frozen must be True or False, not {self.frozen!r}")
        if self.on_compile is not None and not callable(self.on_compile):
            raise OptionError(f"on_compile must be a function, not {self.on_compile!r}")
        check_exclude(self.exclude, self.quantize)

    def for_compiler(self) -> compiler.Options:
        return compiler.Options(math=self.math, tune=self.tune, quantize=self.quantize)


def check_exclude(exclude: object, quantize: object) -> None:
    if not isinstance(exclude, list | tuple) or not all(isinstance(x, str) for x in exclude):
        raise OptionError(f"exclude must be a list of names of modules, but is {exclude!r}")
    if exclude and quantize is None:
        raise OptionError("exclude names modules that quantize leaves alone, but quantize is None")


def read_options(options: Mapping[str, Any]) -> Settings:
    known = [field.name for field in fields(Settings)]
    for name in options:
        if name not in known:
            (nearest,) = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0)
            message = f"docc ignores the unknown option {name!r}. Did you mean {nearest!r}?"
            warnings.warn(message, DoccWarning, stacklevel=2)
    return Settings(**{name: options[name] for name in known if name in options})
