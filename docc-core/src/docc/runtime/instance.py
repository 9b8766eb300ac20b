"""An exported model on one device, with its weights. The library does the work and the checks."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from docc.errors import InputError
from docc.runtime import abi
from docc.runtime.manifest import Manifest
from docc.runtime.tensors import Array, Tensor, dense, from_c, to_c, view_of

Params: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | Mapping[str, Any]


def spec_text(spec: Mapping[str, Any]) -> str:
    """Such as "float32[batch, 3]", for an entry of a manifest."""
    return f"{spec['dtype']}[{', '.join(map(str, spec['shape']))}]"


class Instance:
    def __init__(self, api: abi.Api, manifest: Manifest, device: str) -> None:
        self.api, self._manifest = api, manifest
        self._handle = ctypes.c_void_p()
        abi.call(api.create, abi.c_text(device), self._handle)
        # At exit another thread may still be in a call, and the memory goes anyway.
        weakref.finalize(self, api.destroy, self._handle).atexit = False
        self.device: str = api.device(self._handle).decode()
        self._kind, self._dlpack_type = self.device.partition(":")[0], api.dlpack_type()
        self._labels = [(f'input "{x["name"]}"', spec_text(x)) for x in manifest["inputs"]]

    def threads(self, count: int = 0) -> int:
        return int(self.api.threads(self._handle, count))

    def view(self, value: object, what: str, expected: str) -> Tensor:
        return view_of(value, what, expected, self._kind, self._dlpack_type)

    def input(self, position: int, value: object) -> Tensor:
        label = self._labels[position]
        return dense(self.view(value, *label), *label)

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

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        inputs = self.uploaded(inputs)
        outputs = (abi.Tensor * len(self._manifest["outputs"]))()
        abi.call(self.api.forward, self._handle, to_c(inputs), len(inputs), outputs, len(outputs))
        return [from_c(output, self._dlpack_type) for output in outputs]

    def time(self, inputs: Sequence[Tensor], calls: int) -> float:
        """In seconds, by the device's clock. The inputs are on the device."""
        seconds = ctypes.c_double()
        abi.call(self.api.time, self._handle, to_c(inputs), len(inputs), calls, seconds)
        return seconds.value

    def params(self) -> dict[str, Array]:
        specs = self._manifest["params"]
        values = (abi.Tensor * len(specs))()
        abi.call(self.api.get_params, self._handle, values)
        arrays = [from_c(value, self._dlpack_type).memory for value in values]
        for array in arrays:
            array.flags.writeable = False
        return {spec["name"]: array for spec, array in zip(specs, arrays, strict=True)}

    def load_params(self, params: Params) -> None:
        if isinstance(params, str | os.PathLike):
            abi.call(self.api.load_file, self._handle, abi.c_text(params))
        elif isinstance(params, bytes | bytearray | memoryview):
            content = np.frombuffer(params, np.uint8)
            abi.call(self.api.load_memory, self._handle, content.ctypes.data, content.size)
        elif isinstance(params, Mapping):
            specs = {spec["name"]: spec_text(spec) for spec in self._manifest["params"]}
            values = []
            for name, value in params.items():
                label = f'weight "{name}"', specs.get(name, "an array")
                values.append(Tensor(self.on_host(dense(self.view(value, *label), *label))))
            names = (ctypes.c_char_p * len(values))(*(abi.c_text(str(name)) for name in params))
            abi.call(self.api.set_params, self._handle, names, to_c(values), len(values))
        else:
            raise InputError(
                "expected weights as the path or the bytes of a safetensors file, or as a dict, "
                f"but got {type(params).__name__}"
            )
