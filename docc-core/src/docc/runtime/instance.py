"""A session of an exported model on one device. The library does the work and the checks."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from docc.errors import InputError
from docc.runtime import abi
from docc.runtime.manifest import Manifest, spec_text
from docc.runtime.tensors import Array, Tensor, dense, from_c, to_c, view_of

Params: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | Mapping[str, Any]


class Instance:
    """It holds the state of one session. Several may share the weights."""

    def __init__(self, tables: abi.Tables, manifest: Manifest, handle: ctypes.c_void_p) -> None:
        self.api, self.sessions = self._tables = tables
        self._manifest, self.handle = manifest, handle
        # At exit another thread may still be in a call, and the memory goes anyway.
        weakref.finalize(self, self.api.destroy, handle).atexit = False
        self.device: str = self.api.device(handle).decode()
        self._kind, self._dlpack_type = self.device.partition(":")[0], self.api.dlpack_type()

    @staticmethod
    def create(tables: abi.Tables, manifest: Manifest, device: str) -> Instance:
        """It has no weights yet."""
        abi.call(tables.api.create, abi.c_text(device), handle := ctypes.c_void_p())
        return Instance(tables, manifest, handle)

    def another(self, copies_state: bool) -> Instance:
        if self.sessions is None:
            return self
        abi.call(self.sessions.open, self.handle, copies_state, handle := ctypes.c_void_p())
        return Instance(self._tables, self._manifest, handle)

    def reset(self) -> None:
        if self.sessions is not None:
            abi.call(self.sessions.reset, self.handle)

    def seed(self, seed: int) -> None:
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
            raise InputError(f"a seed must be an integer from 0 and below 2**64, not {seed!r}")
        if self.sessions is not None:
            abi.call(self.sessions.seed, self.handle, int(seed))

    def state(self) -> dict[int, Array]:
        """Copies of what calls have used, by the positions of the params."""
        # Another thread's call may come between two params, so they are read from a copy.
        found, still = {}, self.another(copies_state=True)
        for position, spec in enumerate(self._manifest["params"]):
            if self.sessions is not None and spec["state"]:
                abi.call(self.sessions.get_state, still.handle, position, value := abi.Tensor())
                if value.data:
                    found[position] = from_c(value, self._dlpack_type).memory
        return found

    def set_state(self, state: Mapping[int, Array]) -> None:
        for position, values in state.items():
            assert self.sessions is not None
            abi.call(self.sessions.set_state, self.handle, position, to_c([Tensor(values)]))

    def threads(self, count: int = 0) -> int:
        return int(self.api.threads(self.handle, count))

    def view(self, value: object, what: str, expected: str) -> Tensor:
        return view_of(value, what, expected, self._kind, self._dlpack_type)

    def dense(self, value: object, what: str, expected: str) -> Tensor:
        return dense(self.view(value, what, expected), what, expected)

    def check_input(self, position: int, tensor: Tensor) -> None:
        abi.call(self.api.check_input, position, to_c([tensor]))

    def copy(self, tensor: Tensor, device: str) -> Tensor:
        made = abi.Tensor()
        abi.call(self.api.copy, to_c([tensor]), device.encode(), made)
        return from_c(made, self._dlpack_type)

    def on_host(self, tensor: Tensor) -> Array:
        return (tensor if tensor.device == "cpu" else self.copy(tensor, "cpu")).memory

    def uploaded(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.device == "cpu":
            return inputs
        return [self.copy(x, self.device) if x.device == "cpu" else x for x in inputs]

    def call(self, entry: int, inputs: Sequence[Tensor], count: int) -> list[Tensor]:
        """Gives `count` outputs. The caller has put the inputs in order by their names."""
        inputs, outputs = self.uploaded(inputs), (abi.Tensor * count)()
        arguments = to_c(inputs), len(inputs), outputs, count
        if self.sessions is None:
            abi.call(self.api.forward, self.handle, *arguments)
        else:
            abi.call(self.sessions.call, self.handle, abi.Request(entry, True, *arguments))
        return [from_c(output, self._dlpack_type) for output in outputs]

    def time(self, inputs: Sequence[Tensor], calls: int) -> float:
        """In seconds, by the device's clock. The inputs are on the device."""
        seconds = ctypes.c_double()
        abi.call(self.api.time, self.handle, to_c(inputs), len(inputs), calls, seconds)
        return seconds.value

    def params(self) -> dict[str, Array]:
        specs = self._manifest["params"]
        values = (abi.Tensor * len(specs))()
        abi.call(self.api.get_params, self.handle, values)
        arrays = [from_c(value, self._dlpack_type).memory for value in values]
        for array in arrays:
            array.flags.writeable = False
        return {spec["name"]: array for spec, array in zip(specs, arrays, strict=True)}

    def load_params(self, params: Params) -> None:
        if isinstance(params, str | os.PathLike):
            abi.call(self.api.load_file, self.handle, abi.c_text(params))
        elif isinstance(params, bytes | bytearray | memoryview):
            content = np.frombuffer(params, np.uint8)
            abi.call(self.api.load_memory, self.handle, content.ctypes.data, content.size)
        elif isinstance(params, Mapping):
            specs = {spec["name"]: spec_text(spec) for spec in self._manifest["params"]}
            params, values = dict(_unwrapped(params)), []
            for name, value in params.items():
                label = f'weight "{name}"', specs.get(name, "an array")
                values.append(Tensor(self.on_host(self.dense(value, *label))))
            names = (ctypes.c_char_p * len(values))(*(abi.c_text(str(name)) for name in params))
            abi.call(self.api.set_params, self.handle, names, to_c(values), len(values))
        else:
            raise InputError(
                "expected weights as the path or the bytes of a safetensors file, or as a dict, "
                f"but got {type(params).__name__}"
            )


def _unwrapped(params: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A weight that wraps tensors, as torchao's do, stands for those, as it did in the export."""
    for name, value in params.items():
        if hasattr(value, "__tensor_flatten__"):
            parts = {part: getattr(value, part) for part in value.__tensor_flatten__()[0]}
            yield from _unwrapped(parts, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
