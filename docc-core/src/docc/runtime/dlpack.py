"""Reads and writes DLPack's description of an array. NumPy can do neither for a GPU or bfloat16."""

from __future__ import annotations

import ctypes
import sys
from contextlib import nullcontext
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_void_p, py_object
from typing import Any

import numpy as np

HOST = 1
"""The device type kDLCPU."""
ON_HOST = (HOST, 3, 11)
"""With the two types of pinned memory."""

_DEFAULT_STREAMS = {2: 1, 10: 0}
"""What DLPack calls the default stream, for the two types of device that have streams."""
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_TYPE_CODES = {name: code for code, name in _TYPE_NAMES.items()}
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
"""Where the tensor lies in the structure that a capsule of each name points to."""

_name_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_index", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def dtype_name(self) -> str:
        kind = _TYPE_NAMES.get(self.code, f"type {self.code} of width ")
        return "bool" if kind == "bool" else f"{kind}{self.bits * self.lanes}"


def capsule_from(producer: Any) -> object:
    """Work on the default stream, where a model runs, waits for the work that fills the array."""
    kind, index = getattr(producer, "__dlpack_device__", lambda: (HOST, 0))()
    if kind not in _DEFAULT_STREAMS:
        return producer.__dlpack__()
    # PyTorch hands over only the tensors of its current device.
    torch = sys.modules.get("torch")
    with torch.cuda.device(index) if torch and torch.is_tensor(producer) else nullcontext():
        return producer.__dlpack__(stream=_DEFAULT_STREAMS[kind])


def inside(capsule: object) -> DLTensor:
    """Valid while the capsule lives. It stays unconsumed, so its producer frees the array."""
    name = _name_of(capsule)
    if name not in _OFFSETS:
        raise BufferError("the capsule holds no DLPack tensor, or has been used")
    return DLTensor.from_address(_pointer_of(capsule, name) + _OFFSETS[name])


def capsule_of(array: np.ndarray[Any, Any], device: tuple[int, int], **options: Any) -> object:
    """`array` may stand for memory on a device: its elements are not touched.

    NumPy makes the capsule, since a deleter must be C that can run at any time. Then the two facts
    that NumPy cannot state are put right.
    """
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    tensor = inside(capsule)
    tensor.device_type, tensor.device_index = device
    tensor.code = _TYPE_CODES[array.dtype.name.rstrip("0123456789")]
    return capsule
