"""Calls the runtime of a library that was just compiled, on buffers of the caller's own.

This is the Python side of the last part of `native/exports.c`.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import warnings
import weakref
from array import array
from collections.abc import Callable, Generator, Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_int64, c_void_p
from typing import Any, NamedTuple

from docc.errors import DoccPerformanceWarning, OutOfMemoryError
from docc.runtime import abi
from docc.runtime.loader import load_library
from docc.runtime.memory import Block
from docc.runtime.signature import Signature

Externs = Callable[[int, list[int]], None]
"""Runs the extern with this index, given the addresses of what it reads and then writes."""


class Queue(NamedTuple):
    """For a caller that manages a device's streams and memory itself."""

    stream: int
    workspace: int
    is_captured: bool = False
    """Whether the stream only records its work, so that nobody may wait for it."""


class _Errand(ctypes.Structure):
    _fields_ = (("index", c_int64), ("buffers", POINTER(c_void_p)), ("is_done", c_int64))


_Serve = ctypes.CFUNCTYPE(None, POINTER(_Errand))
_Warn = ctypes.CFUNCTYPE(None, c_char_p)

_warnings: list[bytes] = []
"""Held until the call is over, since a warning may be an exception, which cannot pass through C."""
_note_warning = _Warn(_warnings.append)


class _OwnOfThread(threading.local):
    def __init__(self) -> None:
        self.error = ctypes.create_string_buffer(abi.ERROR_BYTES)


_own = _OwnOfThread()


class _Call(ctypes.Structure):
    _fields_ = (
        ("buffers", c_void_p),
        ("sizes", c_char_p),
        ("workspace", c_void_p),
        ("threads", c_int64),
        ("call_extern", c_void_p),
        ("serve", _Serve),
        ("seconds", c_void_p),
        ("stream", c_void_p),
        ("entry", c_int64),
        ("updates", c_void_p),
        ("is_unattended", c_int64),
        ("warn", _Warn),
    )


def _new_call(threads: int, queue: Queue | None = None) -> _Call:
    call = _Call(threads=threads, warn=_note_warning)
    if queue is not None:
        call.stream, call.workspace, call.is_unattended = queue
    return call


@functools.cache
def _plain_call(threads: int) -> bytes:
    return bytes(_new_call(threads))


class Launcher:
    """A library on one device. Calls release the GIL, and any number of them may run at once."""

    def __init__(self, library: bytes, signature: Signature, device_index: int = 0) -> None:
        self.signature = signature
        self._library = native = load_library(library, "the compiled model")
        native.docc_device_kind.restype = c_char_p
        native.docc_run_workspace.restype = native.docc_prepare_workspace.restype = c_int64
        api, self._handle = abi.Api.in_dll(native, "docc_exported"), c_void_p()
        self.kind: str = native.docc_device_kind().decode()
        abi.call(api.create, f"{self.kind}:{device_index}".encode(), self._handle)
        # At exit another thread may still be in a call, and the memory goes anyway.
        weakref.finalize(self, api.destroy, self._handle).atexit = False

    def allocate(self, size: int) -> Block:
        """On the device, with no defined contents."""
        if size >= 2**63:
            raise OutOfMemoryError(f"cannot allocate {size} bytes")
        made = abi.Tensor()
        abi.call(self._library.docc_allocate, self._handle, c_int64(size), byref(made))
        return Block(made)

    def copy(self, target: int, source: int, size: int, *, inwards: bool) -> None:
        """From the host to the device, or else the other way."""
        arguments = c_void_p(target), c_void_p(source), c_int64(size), inwards
        abi.call(self._library.docc_transfer, self._handle, *arguments)

    def copy_in(self, address: int, values: Any) -> None:
        """From a contiguous NumPy array."""
        self.copy(address, values.ctypes.data, values.nbytes, inwards=True)

    def copy_out(self, values: Any, address: int) -> None:
        self.copy(values.ctypes.data, address, values.nbytes, inwards=False)

    def check_shapes(self, inputs: ctypes.Array[abi.Tensor]) -> None:
        """For a library that was compiled with its model's description."""
        abi.call(self._library.docc_check_shapes, inputs)

    def prepare(self, buffers: Sequence[int], threads: int, queue: Queue | None = None) -> None:
        """Fill the packed buffers, and wait for that. One whose address is 0 is skipped."""
        call, addresses = _new_call(threads, queue), array("Q", buffers).tobytes()
        _check(self._library.docc_pack(self._handle, byref(call), addresses, _own.error))

    def run(
        self,
        buffers: Sequence[int],
        sizes: Sequence[int],
        threads: int,
        externs: Externs | None = None,
        queue: Queue | None = None,
        seconds: list[float] | None = None,
    ) -> None:
        """`sizes` are the values of the SDFG's symbols. `seconds` receives each kernel's time.

        With a `queue` it returns once the work is queued, and a fault then stops the device.
        """
        launch, addresses = self._library.docc_launch, array("Q", buffers).tobytes()
        values = array("q", sizes).tobytes() if sizes else None
        if externs is None and queue is None and seconds is None:
            status = launch(self._handle, _plain_call(threads), addresses, values, _own.error)
            if status or _warnings:
                _check(status)
            return

        call, timers = _new_call(threads, queue), (c_double * len(self.signature.kernels))()
        call.is_unattended = queue is not None
        if seconds is not None:
            call.seconds = ctypes.addressof(timers)
        raised: list[BaseException] = []
        if externs is not None:
            server = _serve(externs, dict(self.signature.extern_buffers), raised)
            next(server)
            call.serve = _Serve(server.send)
        status = launch(self._handle, byref(call), addresses, values, _own.error)
        if raised:
            raise raised.pop()
        _check(status)
        if seconds is not None:
            seconds[:] = timers

    def workspace_bytes(self, sizes: Sequence[int] | None, threads: int) -> int:
        """For `run` with these sizes, or with None for `prepare`."""
        call = _new_call(threads)
        if sizes is None:
            return int(self._library.docc_prepare_workspace(byref(call)))
        call.sizes = array("q", sizes).tobytes()
        return int(self._library.docc_run_workspace(byref(call)))

    def free_workspaces(self) -> None:
        """Those that are not in use."""
        self._library.docc_free_workspaces(self._handle)


def _check(status: int) -> None:
    if status:
        raise abi.error_of(status, _own.error.value)
    while _warnings:
        warnings.warn(_warnings.pop().decode(), DoccPerformanceWarning, stacklevel=2)


def _serve(
    externs: Externs, counts: Mapping[int, int], raised: list[BaseException]
) -> Generator[None, Any, None]:
    """Is sent each errand, and keeps what is raised, since that cannot pass through C.

    Python delivers a Ctrl-C at the first line that it runs. In a function that would be before any
    `try`, and the interrupt would be lost. A generator resumes inside its `try`.
    """
    try:
        while True:
            errand = (yield).contents
            externs(errand.index, [x or 0 for x in errand.buffers[: counts[errand.index]]])
            errand.is_done = True
    except GeneratorExit:
        return
    except BaseException as error:
        raised.append(error)
    yield
