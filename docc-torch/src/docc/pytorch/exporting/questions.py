"""Where a model's own Python asks about a size while it is traced, or makes an `int` of one."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

Namespaces = dict[int, dict[str, Any]]
"""The globals of some Python modules, by their `id`."""


@dataclass
class Questions:
    places: dict[int, str] = field(default_factory=dict)
    """The file and line behind some of the guards, by their positions."""
    branches: set[int] = field(default_factory=set)
    """The guards that an `if` or its like has made."""
    converters: Namespaces = field(default_factory=dict)
    """Of the code that has made a number of a size."""


@contextmanager
def noting_questions() -> Iterator[Questions]:
    noted = Questions()

    def noting(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def converted(size: Any) -> Any:
            guards = getattr(getattr(size.node, "shape_env", None), "guards", ())
            before, result, caller = len(guards), convert(size), _caller(sys._getframe(1))
            file = caller.f_code.co_filename
            if len(guards) > before and not Path(file).is_relative_to(Path(torch.__file__).parent):
                noted.places[before] = f"{file}:{caller.f_lineno}"
                if isinstance(size, torch.SymBool):
                    noted.branches.add(before)
                else:
                    noted.converters[id(caller.f_globals)] = caller.f_globals
            return result

        return converted

    methods = (torch.SymBool, "__bool__"), (torch.SymInt, "__int__"), (torch.SymInt, "__index__")
    with ExitStack() as patches:
        for kind, name in methods:
            patches.enter_context(patch.object(kind, name, noting(getattr(kind, name))))
        yield noted


def _caller(frame: FrameType) -> FrameType:
    """One of PyTorch's symbolic numbers may convert itself by way of another."""
    is_inner = frame.f_code.co_filename == torch.__file__
    return _caller(frame.f_back) if is_inner and frame.f_back else frame


class _KeepsSizes(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.SymInt | torch.SymFloat):
            return torch.sym_int(args[0])
        return int(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, int | torch.SymInt)


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else len(x)


_STAND_INS = {"int": _KeepsSizes("int", (int,), {}), "len": _length}


class _PrivateName(str):
    """A global that only the thread which made it finds. For others `int` must stay `int`."""

    def __init__(self, _: str) -> None:
        self._thread = threading.get_ident()

    def __eq__(self, other: object) -> bool:
        return threading.get_ident() == self._thread and str.__eq__(self, other)

    __hash__ = str.__hash__


@contextmanager
def symbolic_builtins(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """In these modules `len(x)` and `int(256 * long / short)` stay formulas, as under Dynamo.

    The built-ins can only give a number, which would fix the size.
    """
    shadowed = [(names, key) for names in namespaces for key in _STAND_INS if key not in names]
    for names, key in shadowed:
        names[_PrivateName(key)] = _STAND_INS[key]
    try:
        yield
    finally:
        for names, key in shadowed:
            del names[key]
