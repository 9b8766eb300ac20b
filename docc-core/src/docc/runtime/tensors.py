"""Arrays on their way into and out of an exported library."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from docc.errors import InputError
from docc.runtime import abi, dlpack
from docc.runtime.memory import Block

Array: TypeAlias = np.ndarray[Any, Any]


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


@lru_cache
def _code(dtype: np.dtype[Any]) -> int | None:
    """NumPy takes microseconds to name a dtype."""
    return abi.DTYPES.index(dtype.name) if dtype.name in abi.DTYPES else None


@dataclass(frozen=True, repr=False, eq=False)
class Tensor:
    """An array on any device. Hand it to a library's `from_dlpack`, which makes no copy."""

    memory: Array
    """Has the address, and keeps it valid. Only elements on the host can be read."""
    device: str = "cpu"
    dlpack_type: int = dlpack.HOST

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.memory.shape)

    @property
    def dtype(self) -> str:
        return str(self.memory.dtype.name)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.device != "cpu":
            raise InputError(f'cannot pickle {self}. Use set_output_type("numpy").')
        return Tensor, (self.memory,)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.dlpack_type, int(self.device.partition(":")[2] or 0)

    def __dlpack__(
        self,
        *,
        stream: object = None,  # A call has waited for its outputs, so any stream may read them.
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if dl_device not in (None, device) or (copy and self.device != "cpu"):
            raise BufferError(f"{self} cannot be copied on its way through DLPack")
        # NumPy knows this option from 2.1 on. Consumers ask again without it after a TypeError.
        options = {} if max_version is None else {"max_version": max_version}
        return dlpack.capsule_of(self.memory.copy() if copy else self.memory, device, **options)


class _Memory:
    """Lets NumPy view an address, and keeps its owner for as long as any view lives."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner, self.__array_interface__ = owner, interface


def _view(
    owner: object,
    address: int | None,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
) -> Array:
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"<u{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": tuple(stride * dtype.itemsize for stride in strides) if strides else None,
    }
    return np.asarray(_Memory(owner, interface)).view(dtype)


def from_c(tensor: abi.Tensor, dlpack_type: int) -> Tensor:
    """Take over a tensor that a library has made."""
    device = (tensor.device or b"cpu").decode()
    shape = tensor.shape[: tensor.rank]
    memory = _view(Block(tensor), tensor.data, numpy_dtype(abi.DTYPES[tensor.dtype]), shape)
    return Tensor(memory, device, dlpack.HOST if device == "cpu" else dlpack_type)


def to_c(tensors: Sequence[Tensor]) -> Any:
    """An array of `docc_tensor`, valid while `tensors` live."""
    described = (abi.Tensor * len(tensors))()
    for entry, tensor in zip(described, tensors, strict=True):
        memory = tensor.memory
        entry.data, entry.dtype, entry.rank = memory.ctypes.data, _code(memory.dtype), memory.ndim
        entry.shape[: memory.ndim] = memory.shape
        entry.device = tensor.device.encode()
    return described


def view_of(value: Any, what: str, expected: str, kind: str, dlpack_type: int) -> Tensor:
    """The memory of an array or a DLPack producer, as it is laid out.

    `kind` and `dlpack_type` are those of the device in use. The rest is for errors.
    """
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic | int | float | list):
        try:
            return Tensor(np.asarray(value))
        except ValueError as error:
            raise InputError(f"{what}: expected {expected}, but got a list: {error}") from None
    if hasattr(value, "is_neg") and value.is_neg():
        # PyTorch puts off a negation by setting a bit, which DLPack drops without a word.
        raise InputError(f"{what} is a negated view of its memory. Pass its .resolve_neg().")
    try:
        # A tensor that tracks gradients refuses DLPack, and nothing here needs them.
        value = value.detach() if getattr(value, "requires_grad", False) else value
        capsule = dlpack.capsule_from(value) if hasattr(value, "__dlpack__") else value
        found = dlpack.inside(capsule)
    except (BufferError, RuntimeError, ValueError) as error:
        reason = f" ({error})" if hasattr(value, "__dlpack__") else ""
        raise InputError(
            f"{what}: expected {expected} as a NumPy array or through DLPack, "
            f"but got {type(value).__name__}{reason}"
        ) from None
    shape = found.shape[: found.rank] if found.rank else []
    if found.dtype_name not in abi.DTYPES:
        raise InputError(f"{what}: expected {expected}, but got {found.dtype_name}{shape}")
    strides = found.strides[: found.rank] if found.strides else None
    address = (found.data or 0) + found.byte_offset
    memory = _view((capsule, value), address, numpy_dtype(found.dtype_name), shape, strides)
    if found.device_type in dlpack.ON_HOST:
        return Tensor(memory)
    if found.device_type != dlpack_type:
        # Only the producer knows a name for it.
        device = getattr(value, "device", f"DLPack device type {found.device_type}")
        raise InputError(
            f'{what} is on {device}, but the model is on {kind}. Move it to "{kind}", or move '
            "the model with .to(device)."
        )
    return Tensor(memory, f"{kind}:{found.device_index}", dlpack_type)


def dense(tensor: Tensor, what: str, expected: str) -> Tensor:
    """`tensor` as a library takes it: row-major, aligned and in this machine's byte order."""
    memory = tensor.memory
    dtype = memory.dtype if memory.dtype.isnative else memory.dtype.newbyteorder()
    if _code(dtype) is None or memory.ndim > abi.MAX_RANK:
        raise InputError(f"{what}: expected {expected}, but got {dtype}{list(memory.shape)}")
    if memory.flags.c_contiguous and memory.flags.aligned and memory.dtype.isnative:
        return tensor
    if tensor.device != "cpu":
        raise InputError(f"{what} on {tensor.device} is not row-major. Make it contiguous first.")
    return Tensor(memory.astype(dtype, order="C"))
