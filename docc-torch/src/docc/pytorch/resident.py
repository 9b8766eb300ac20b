"""A GPU library that works on PyTorch's own tensors: on its stream, and with its memory."""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from docc.compiler import Compiled
from docc.gpu.copying import byte_count
from docc.gpu.hardware import VECTOR_BYTES
from docc.gpu.program import DeviceBuffer, DeviceProgram
from docc.runtime.memory import Buffer, Workspaces
from docc.runtime.program import Externs
from docc.sdfg import SDFG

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
        self.place, self._sdfg = place, sdfg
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
