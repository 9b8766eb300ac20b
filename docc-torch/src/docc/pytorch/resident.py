"""A GPU library that works on PyTorch's own tensors: on its stream, and with its memory."""

from __future__ import annotations

import ctypes
import functools
import operator
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from docc.compiler import Compiled, compile_sdfg
from docc.errors import DoccWarning
from docc.gpu.copying import byte_count
from docc.gpu.hardware import VECTOR_BYTES
from docc.gpu.program import DeviceBuffer, DeviceProgram
from docc.gpu.sampling import sampler
from docc.runtime.memory import Buffer, Workspaces
from docc.runtime.program import Externs
from docc.sdfg import SDFG

_SECONDS_BETWEEN_SAMPLES = 0.02

# Packed weights serve every graph and stream. The allocator must know of all those streams, or it
# would hand out their memory again while one of them is still reading.
_lock = threading.Lock()
_streams: dict[tuple[torch.device, int], torch.cuda.Stream] = {}
_lasting: weakref.WeakSet[DeviceBuffer] = weakref.WeakSet()


class ResidentProgram(DeviceProgram):
    """`run` queues its work and returns. Only `prepare` waits, so that any stream may follow it."""

    waits = False

    def __init__(self, compiled: Compiled, sdfg: SDFG, place: torch.device) -> None:
        super().__init__(compiled.library, compiled.signature, place.index or 0)
        self.place, self._target, self._sdfg = place, compiled.target, sdfg
        self._inputs, self.workspaces = sdfg.inputs, _FromAllocator(place)

    def stream(self) -> int:
        stream = torch.cuda.current_stream(self.place)
        handle: int = stream.cuda_stream
        if (self.place, handle) not in _streams:
            with _lock:
                _streams[self.place, handle] = stream
                for buffer in _lasting:
                    _tell_allocator(buffer)
        return handle

    def allocate(self, size: int) -> Buffer:
        buffer = _allocate(size, self.place)
        with _lock:
            _tell_allocator(buffer)
            _lasting.add(buffer)
        return buffer

    def prepare(self, buffers: Sequence[int], threads: int) -> None:
        sources = {source for packed in self.signature.packed for source in packed.sources}
        aligned, copies = self._aligned(buffers, [], sources.__contains__)
        super().prepare(aligned, threads)
        del copies

    def run(
        self,
        buffers: Sequence[int],
        sizes: Sequence[int],
        threads: int,
        externs: Externs | None = None,
        seconds: list[float] | None = None,
    ) -> None:
        aligned, copies = self._aligned(buffers, sizes, self._is_read)
        super().run(aligned, sizes, threads, externs, seconds)
        del copies

    def fingerprints(self, regions: ctypes.Array[ctypes.c_int64]) -> bytes:
        if not regions:
            return b""
        if "watch" not in vars(regions):
            vars(regions)["watch"] = _Watch(self._sampler, list(regions))
        watch: _Watch = vars(regions)["watch"]
        return watch.latest()

    @functools.cached_property
    def _sampler(self) -> ResidentProgram:
        sdfg = sampler()
        return ResidentProgram(compile_sdfg(sdfg, self._target), sdfg, self.place)

    def _is_read(self, position: int) -> bool:
        return position not in self.signature.unused

    def _aligned(
        self, buffers: Sequence[int], sizes: Sequence[int], is_read: Callable[[int], bool]
    ) -> tuple[Sequence[int], list[torch.Tensor]]:
        """A view may start anywhere. One that does not suit wide loads is copied on the device."""
        if not functools.reduce(operator.or_, buffers, 0) % VECTOR_BYTES:
            return buffers, []
        values = dict(zip(self._sdfg.symbols, sizes, strict=False))
        aligned, copies = list(buffers), []
        for position, container in enumerate(self._inputs):
            if buffers[position] % VECTOR_BYTES and is_read(position):
                size = byte_count(container, values)
                view = torch._C._construct_storage_from_data_pointer(
                    buffers[position], self.place, size
                )
                copies.append(
                    torch.empty(0, dtype=torch.uint8, device=self.place).set_(view).clone()
                )
                aligned[position] = copies[-1].data_ptr()
        return aligned, copies


class _FromAllocator(Workspaces):
    """The allocator is the one to keep a workspace, since it knows which stream may reuse it."""

    def __init__(self, place: torch.device) -> None:
        super().__init__()
        self._place = place

    def take(self, size: int, allocate: Callable[[int], Buffer]) -> Buffer:
        return _allocate(size, self._place)

    def give_back(self, workspace: Buffer) -> None:
        pass


def _allocate(size: int, place: torch.device) -> DeviceBuffer:
    memory = torch.empty(size, dtype=torch.uint8, device=place)
    return DeviceBuffer(memory.data_ptr(), size, memory)


def _tell_allocator(buffer: DeviceBuffer) -> None:
    memory: Any = buffer.owner
    for (place, _), stream in _streams.items():
        if place == memory.device:
            memory.record_stream(stream)


class _Watch:
    """The fingerprints of a graph's weights, which the host learns late, since it does not wait."""

    def __init__(self, program: ResidentProgram, regions: list[int]) -> None:
        self._program = program
        self._regions = torch.tensor(regions, dtype=torch.int64, device=program.place)
        with torch.inference_mode(False):  # Or it could not be written outside that mode.
            self._hashes = self._sample().cpu().pin_memory()
        self._first, self._sampled = self._hashes.numpy().tobytes(), time.monotonic()

    def latest(self) -> bytes:
        hashes: bytes = self._hashes.numpy().tobytes()
        if hashes != self._first:
            warnings.warn(
                "weights on the GPU have changed without PyTorch counting it, such as through "
                "`.data`, and the last calls have used the old ones. Call "
                "docc.pytorch.refresh_weights() after such a change.",
                DoccWarning,
                stacklevel=2,
            )
        elif (now := time.monotonic()) - self._sampled >= _SECONDS_BETWEEN_SAMPLES:
            self._sampled = now
            if not torch.cuda.is_current_stream_capturing():
                self._hashes.copy_(self._sample(), non_blocking=True)
        return hashes

    def _sample(self) -> torch.Tensor:
        hashes = self._regions.new_empty(len(self._regions) // 2)
        self._program.run([self._regions.data_ptr(), hashes.data_ptr()], [len(hashes)], 1)
        return hashes
