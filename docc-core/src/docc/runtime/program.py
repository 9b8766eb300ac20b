"""A compiled library, loaded. This is the Python side of `include/docc_kernel.h`."""

from __future__ import annotations

import array
import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_double, c_int, c_int64, c_void_p
from typing import Any

from numpy.typing import NDArray

from docc.errors import DivisionByZeroError, DoccError, OutOfRangeError, TargetError
from docc.runtime.loader import load_library
from docc.runtime.memory import Buffer, Workspaces
from docc.runtime.signature import Signature

Externs = Callable[[int, list[int]], None]
"""Runs the extern with this index, given the addresses of what it reads and then writes."""

_ExternCallback = ctypes.CFUNCTYPE(c_int, c_void_p, c_int64, POINTER(c_void_p))

_FAULTS: dict[int, tuple[type[Exception], str]] = {
    1: (OutOfRangeError, "index out of range in compiled code"),
    2: (DivisionByZeroError, "ZeroDivisionError: integer division by zero in compiled code"),
}
_EXTERN_FAILED = 3


class _Call(ctypes.Structure):
    _fields_ = (
        ("buffers", c_void_p),
        ("sizes", c_void_p),
        ("workspace", c_void_p),
        ("threads", c_int64),
        ("call_extern", _ExternCallback),
        ("context", c_void_p),
        ("seconds", c_void_p),
        ("stream", c_void_p),
    )


class Program:
    """Calls release the GIL, and any number of them may run at once."""

    def __init__(self, library: bytes, signature: Signature) -> None:
        self.signature = signature
        self._library = load_library(library, "the compiled model")
        for name in ("docc_run_workspace", "docc_prepare_workspace"):
            getattr(self._library, name).restype = c_int64
        self._library.docc_unsupported.restype = ctypes.c_char_p
        if missing := self._library.docc_unsupported():
            raise TargetError(f"the model needs {missing.decode()}, which this machine lacks")
        self.workspaces = Workspaces()

    def allocate(self, size: int) -> Buffer:
        """Memory of the kind that this program's buffers must be in."""
        return Buffer(size)

    def copy_in(self, address: int, array: NDArray[Any]) -> None:
        """From a contiguous array to such memory."""
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def copy_out(self, array: NDArray[Any], address: int) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def prepare(self, buffers: Sequence[int], threads: int) -> None:
        """Fill the packed buffers. One whose address is 0 is skipped."""
        call = _Call(ctypes.addressof(addresses := _addresses(buffers)), threads=threads)
        workspace = self.allocate(self._library.docc_prepare_workspace(ctypes.byref(call)))
        call.workspace = workspace.address
        _check(self._invoke(self._library.docc_prepare, call))
        del addresses

    def run(
        self,
        buffers: Sequence[int],
        sizes: Sequence[int],
        threads: int,
        externs: Externs | None = None,
        seconds: list[float] | None = None,
    ) -> None:
        """`sizes` are the values of the SDFG's symbols. `seconds` receives each kernel's time."""
        addresses, values = _addresses(buffers), (c_int64 * len(sizes))(*sizes)
        call = _Call(ctypes.addressof(addresses), ctypes.addressof(values), threads=threads)
        raised: list[BaseException] = []
        if externs is not None:
            call.call_extern = self._callback(externs, raised)
        if seconds is not None:
            timers = (c_double * len(self.signature.kernels))()
            call.seconds = ctypes.addressof(timers)
        size = self._library.docc_run_workspace(ctypes.byref(call))
        workspace = self.workspaces.take(size, self.allocate)
        call.workspace = workspace.address
        status = self._invoke(self._library.docc_run, call)
        self.workspaces.give_back(workspace)
        if raised:
            raise raised.pop()
        _check(status)
        if seconds is not None:
            seconds[:] = timers

    def workspace_bytes(self, sizes: Sequence[int], threads: int) -> int:
        values = (c_int64 * len(sizes))(*sizes)
        call = _Call(sizes=ctypes.addressof(values), threads=threads)
        return int(self._library.docc_run_workspace(ctypes.byref(call)))

    def _invoke(self, entry: Callable[..., int], call: ctypes.Structure) -> int:
        return entry(ctypes.byref(call))

    def _callback(self, externs: Externs, raised: list[BaseException]) -> object:
        counts = dict(self.signature.extern_buffers)

        def call_extern(_: int, index: int, buffers: Sequence[int | None]) -> int:
            try:
                externs(index, [address or 0 for address in buffers[: counts[index]]])
            except BaseException as error:  # An exception cannot pass through C.
                raised.append(error)
                return _EXTERN_FAILED
            return 0

        return _ExternCallback(call_extern)


def _addresses(buffers: Sequence[int]) -> ctypes.Array[c_void_p]:
    # ctypes converts integers far more slowly than an array does.
    return (c_void_p * len(buffers)).from_buffer(array.array("Q", buffers))


def _check(status: int) -> None:
    if status:
        kind, message = _FAULTS.get(status, (DoccError, f"compiled code failed with {status}"))
        raise kind(message)
