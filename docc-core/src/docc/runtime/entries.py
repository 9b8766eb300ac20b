"""From Python's arguments to a call of one of a model's entries, and back."""

from __future__ import annotations

import importlib
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import addressof, c_char
from typing import Any, NamedTuple

import numpy as np

from docc.errors import InputError
from docc.runtime import abi
from docc.runtime.instance import Instance
from docc.runtime.manifest import Manifest, spec_text
from docc.runtime.tensors import Array, Tensor, numpy_dtype, to_c

_MOST_SHORTCUTS = 64
_LARGEST_SHORTCUT_OUTPUT = 1 << 17
"""In bytes. The system would map and fault in a larger array anew, where the runtime reuses one."""

_first_byte: Callable[[Any], c_char] = c_char.from_buffer


class _Shortcut(NamedTuple):
    """What a call has learnt, for later ones on NumPy arrays of the same layout.

    Describing tensors to C takes several times as long as a small model does.
    """

    request: bytes
    outputs: list[tuple[tuple[int, ...], np.dtype[Any]]]
    pack: Callable[..., bytes]
    """Makes the list of addresses."""
    kept: object
    """What `request` points to."""


class Caller:
    """Calls one entry of a model, in any of its sessions."""

    def __init__(self, position: int, described: Manifest) -> None:
        self.name: str = described["name"]
        self.inputs, self.outputs = described["inputs"], described["outputs"]
        self._position, self._by_name_only = position, described["by_name_only"]
        self._names = [spec["name"] for spec in self.inputs]
        self._labels = [(f'input "{spec["name"]}"', spec_text(spec)) for spec in self.inputs]
        self._dtypes = [numpy_dtype(spec["dtype"]) for spec in self.inputs]
        self._shortcuts: dict[object, _Shortcut] = {}

    def __str__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec['name']}: {spec_text(spec)}" for spec in specs)
            for specs in (self.inputs, self.outputs)
        )
        return f"({inputs}) -> ({outputs})"

    def allow_positions(self) -> None:
        if self._by_name_only:
            raise InputError(
                f"give the inputs by name: {quoted(self._names)}. The model was exported with them "
                f"in an order that may not be that of its `{self.name}`."
            )

    def input(self, instance: Instance, position: int, value: object) -> Tensor:
        tensor = instance.dense(value, *self._labels[position])
        given, wanted = tensor.memory.dtype, self._dtypes[position]
        if given != wanted and widens(given.name, wanted.name):
            return Tensor(instance.on_host(tensor).astype(wanted))
        return tensor

    def call(
        self, instance: Instance, values: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Sequence[Tensor | Array], Sequence[Tensor | Array]]:
        """Gives the inputs in their order, and the outputs."""
        if named or self._by_name_only:
            values = self._in_order(values, named)
        layout = tuple(
            [(x.shape, x.strides, x.dtype) if type(x) is np.ndarray else 0 for x in values]
        )
        if (shortcut := self._shortcuts.get(layout)) is not None and instance.sessions:
            request, kinds, pack, _ = shortcut
            results = [np.empty(shape, dtype) for shape, dtype in kinds]
            try:
                addresses = pack(*[addressof(_first_byte(x)) for x in (*values, *results)])
            except (TypeError, ValueError):  # An array is read-only or empty, or holds bfloat16.
                addresses = pack(*[x.ctypes.data for x in (*values, *results)])
            # A refused call has changed nothing, and the long way gives the reason.
            if not instance.sessions.call_into(instance.handle, request, addresses):
                return values, results

        self._check_count(len(values))
        inputs = [self.input(instance, position, value) for position, value in enumerate(values)]
        outputs = instance.call(self._position, inputs, len(self.outputs))
        as_given = all(tensor.memory is x for tensor, x in zip(inputs, values, strict=True))
        if as_given and 0 not in layout and instance.device == "cpu":
            self._remember(layout, inputs, outputs)
        return inputs, outputs

    def _check_count(self, count: int) -> None:
        if count != (wanted := len(self._names)):
            raise InputError(
                f"expected {wanted} input{'s' * (wanted != 1)} ({quoted(self._names)}), "
                f"but got {count}"
            )

    def _in_order(self, values: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        self._check_count(len(values) + len(named))
        if values:
            self.allow_positions()
        given = dict(enumerate(values))
        for name, value in named.items():
            if (position := position_of("input", self._names, name)) in given:
                raise InputError(f'input "{name}" is given both by position and by name')
            given[position] = value
        return [given[position] for position in range(len(given))]

    def _remember(self, layout: object, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if any(output.memory.nbytes > _LARGEST_SHORTCUT_OUTPUT for output in outputs):
            return
        if len(self._shortcuts) >= _MOST_SHORTCUTS:
            self._shortcuts.clear()
        sides = to_c(inputs), len(inputs), to_c(outputs), len(outputs)
        request = abi.Request(self._position, True, *sides)
        kinds = [(output.shape, output.memory.dtype) for output in outputs]
        pack = struct.Struct(f"{len(inputs) + len(outputs)}P").pack
        self._shortcuts[layout] = _Shortcut(bytes(request), kinds, pack, request)


def widens(given: str, wanted: str) -> bool:
    """Whether both name integer types, and the second holds every value of the first."""
    are_integers = all(name.startswith(("int", "uint")) for name in (given, wanted))
    return are_integers and np.can_cast(given, wanted)


def present(instance: Instance, outputs: Sequence[Tensor | Array], output_type: str) -> list[Any]:
    if output_type == "numpy":
        return [instance.on_host(x) if isinstance(x, Tensor) else x for x in outputs]
    tensors = [x if isinstance(x, Tensor) else Tensor(x) for x in outputs]
    if output_type == "torch":
        return list(map(importlib.import_module("torch").from_dlpack, tensors))
    return tensors


class Described:
    """What an entry takes and gives. A dynamic dimension is a string: its name or its formula."""

    _caller: Caller

    @property
    def input_count(self) -> int:
        return len(self._caller.inputs)

    @property
    def input_names(self) -> list[str]:
        return [spec["name"] for spec in self._caller.inputs]

    @property
    def input_shapes(self) -> list[tuple[int | str, ...]]:
        return [tuple(spec["shape"]) for spec in self._caller.inputs]

    @property
    def input_dtypes(self) -> list[str]:
        return [spec["dtype"] for spec in self._caller.inputs]

    @property
    def output_count(self) -> int:
        return len(self._caller.outputs)

    @property
    def output_names(self) -> list[str]:
        return [spec["name"] for spec in self._caller.outputs]

    @property
    def output_shapes(self) -> list[tuple[int | str, ...]]:
        return [tuple(spec["shape"]) for spec in self._caller.outputs]

    @property
    def output_dtypes(self) -> list[str]:
        return [spec["dtype"] for spec in self._caller.outputs]


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def position_of(what: str, names: list[str], key: Any) -> int:
    try:
        return names.index(key) if isinstance(key, str) else range(len(names))[operator.index(key)]
    except (ValueError, IndexError, TypeError):
        raise InputError(
            f"the model has no {what} {key!r}; it has {len(names)}: {quoted(names)}"
        ) from None
