"""A GPU library, loaded. Its buffers are addresses in the device's memory."""

from __future__ import annotations

import ctypes
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int32, c_int64, c_void_p
from typing import Any

from numpy.typing import NDArray

from docc.errors import DoccPerformanceWarning, OutOfMemoryError, TargetError
from docc.runtime.memory import Buffer
from docc.runtime.program import Program
from docc.runtime.signature import Signature

_DEVICE_FAILURES = {4: TargetError, 5: OutOfMemoryError}
"""DOCC_DEVICE_FAILED and DOCC_DEVICE_FULL."""

_warnings: list[bytes] = []
"""Held until the call is over, since a warning may be an exception, which cannot pass through C."""
_note_warning = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_warnings.append)


class DeviceBuffer(Buffer):
    """Device memory, which lasts as long as `owner` does."""

    def __init__(self, address: int, size: int, owner: object = None) -> None:
        self.address, self.size, self.owner = address, size, owner


class DeviceProgram(Program):
    """Works on the default stream of one device, and waits for each call."""

    waits = True
    """If not, `run` returns once its work is queued, and a fault in it stops the device."""

    def __init__(self, library: bytes, signature: Signature, device: int = 0) -> None:
        super().__init__(library, signature)
        self.device = device
        self._library.docc_device_error.restype = ctypes.c_char_p
        self._library.docc_gpu_on_warning(_note_warning)
        with _selected(self._library, device):
            pass

    def stream(self) -> int:
        """The driver's handle of the stream for a call that starts now."""
        return 0

    def allocate(self, size: int) -> Buffer:
        library, address, length = self._library, c_void_p(), c_int64(max(size, 1))
        with _selected(library, self.device):
            _check(library, library.docc_device_allocate(length, byref(address)))
        buffer = DeviceBuffer(address.value or 0, size)
        # At exit the driver may be gone already, and frees everything itself.
        weakref.finalize(buffer, _free, library, self.device, address, length).atexit = False
        return buffer

    def copy_in(self, address: int, array: NDArray[Any]) -> None:
        self.copy(address, array.ctypes.data, array.nbytes, inwards=True)

    def copy_out(self, array: NDArray[Any], address: int) -> None:
        self.copy(array.ctypes.data, address, array.nbytes, inwards=False)

    def copy(self, target: int, source: int, size: int, *, inwards: bool) -> None:
        """To the device or from it, after the work on the default stream."""
        library = self._library
        function = library.docc_device_copy_in if inwards else library.docc_device_copy_out
        if size:
            with _selected(library, self.device):
                _check(library, function(c_void_p(target), c_void_p(source), c_int64(size)))

    def _invoke(self, entry: Callable[..., int], call: ctypes.Structure) -> int:
        call.stream = self.stream()
        waits = self.waits or entry is self._library.docc_prepare
        status: int = self._library.docc_gpu_call(entry, byref(call), self.device, waits)
        _check(self._library, status)
        while _warnings:
            warnings.warn(_warnings.pop().decode(), DoccPerformanceWarning, stacklevel=2)
        return status


@contextmanager
def _selected(library: ctypes.CDLL, device: int) -> Iterator[None]:
    previous = c_int32()
    _check(library, library.docc_device_enter(device, byref(previous)))
    try:
        yield
    finally:
        library.docc_device_leave(previous)


def _free(library: ctypes.CDLL, device: int, address: c_void_p, length: c_int64) -> None:
    with _selected(library, device):
        library.docc_device_free(address, length)


def _check(library: ctypes.CDLL, status: int) -> None:
    if status in _DEVICE_FAILURES:
        raise _DEVICE_FAILURES[status](library.docc_device_error().decode(errors="replace"))
