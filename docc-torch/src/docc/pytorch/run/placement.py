"""How a library gets at PyTorch's tensors when it runs on a GPU.

Each class here has the methods of `Launcher` that a runner uses. On the CPU it uses that itself.
"""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch

from docc.gpu.hardware import VECTOR_BYTES
from docc.runtime.launcher import Externs, Launcher, Queue
from docc.runtime.signature import Packed, Signature
from docc.sdfg import SDFG, Call, Container, Extern, Role
from docc.sdfg.symbolic import Symbol, evaluate


class Memory(Protocol):
    address: int


class Placement(Protocol):
    signature: Signature

    def allocate(self, size: int) -> Memory: ...

    def prepare(self, buffers: Sequence[int], threads: int) -> None: ...

    def run(
        self, buffers: Sequence[int], sizes: Sequence[int], threads: int, externs: Externs | None
    ) -> None: ...

    def free_workspaces(self) -> None: ...


def _byte_count(container: Container, values: Mapping[Symbol, int]) -> int:
    is_empty = any(evaluate(extent, values) == 0 for extent in container.shape)
    return 0 if is_empty else int(evaluate(container.bytes, values))


@dataclass(eq=False)
class _FromAllocator:
    tensor: torch.Tensor
    address: int


# Packed weights serve every graph and stream. The allocator must know of all those streams, or it
# would hand out their memory again while one of them is still reading.
_lock = threading.Lock()
_streams: dict[tuple[torch.device, int], torch.cuda.Stream] = {}
_lasting: weakref.WeakSet[_FromAllocator] = weakref.WeakSet()


def _tell_allocator(memory: _FromAllocator) -> None:
    for (device, _), stream in _streams.items():
        if device == memory.tensor.device:
            memory.tensor.record_stream(stream)


class Resident:
    """The tensors are on the GPU. Work goes to PyTorch's stream, with memory from its allocator.

    `run` queues its work and returns. Only `prepare` waits, so that any stream may follow it.
    In a capture it cannot, and what it packs there serves that graph alone.
    """

    def __init__(self, launcher: Launcher, sdfg: SDFG, device: torch.device) -> None:
        self.signature, self._launcher, self._device = launcher.signature, launcher, device
        self._symbols, self._inputs = sdfg.symbols, sdfg.inputs

    def is_captured(self) -> bool:
        """Whether a call now would only be recorded, in a graph of the program's own."""
        with torch.cuda.device(self._device):
            return torch.cuda.is_current_stream_capturing()

    def allocate(self, size: int) -> Memory:
        tensor = self._empty(size)
        memory = _FromAllocator(tensor, tensor.data_ptr())
        if not self.is_captured():
            with _lock:
                _tell_allocator(memory)
                _lasting.add(memory)
        return memory

    def prepare(self, buffers: Sequence[int], threads: int) -> None:
        sources = {source for packed in self.signature.packed for source in packed.sources}
        aligned, copies = self._aligned(buffers, [], sources.__contains__)
        workspace = self._empty(self._launcher.workspace_bytes(None, threads))
        queue = Queue(self._stream(), workspace.data_ptr(), self.is_captured())
        self._launcher.prepare(aligned, threads, queue)
        del copies

    def run(
        self, buffers: Sequence[int], sizes: Sequence[int], threads: int, externs: Externs | None
    ) -> None:
        aligned, copies = self._aligned(buffers, sizes, lambda n: n not in self.signature.unused)
        updated = [(output, n) for output, n in self.signature.in_place if n in copies]
        for output, position in updated:
            aligned[output] = aligned[position]
        # The allocator is the one to keep a workspace, since it knows which stream may reuse it.
        workspace = self._empty(self._launcher.workspace_bytes(sizes, threads))
        queue = Queue(self._stream(), workspace.data_ptr())
        self._launcher.run(aligned, sizes, threads, externs, queue)
        for _, position in updated:
            self._bytes_at(buffers[position], len(copies[position])).copy_(copies[position])

    def free_workspaces(self) -> None:
        """It keeps none."""

    def _empty(self, size: int) -> torch.Tensor:
        return torch.empty(max(size, 1), dtype=torch.uint8, device=self._device)

    def _bytes_at(self, address: int, size: int) -> torch.Tensor:
        storage = torch._C._construct_storage_from_data_pointer(address, self._device, size)
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)

    def _stream(self) -> int:
        stream = torch.cuda.current_stream(self._device)
        handle: int = stream.cuda_stream
        if (self._device, handle) not in _streams and not self.is_captured():
            with _lock:
                _streams[self._device, handle] = stream
                for memory in _lasting:
                    _tell_allocator(memory)
        return handle

    def _aligned(
        self, buffers: Sequence[int], sizes: Sequence[int], is_read: Callable[[int], bool]
    ) -> tuple[list[int], dict[int, torch.Tensor]]:
        """A view may start anywhere. One that does not suit wide loads is copied on the device."""
        aligned, copies = list(buffers), {}
        if functools.reduce(operator.or_, buffers, 0) % VECTOR_BYTES:
            values = dict(zip(self._symbols, sizes, strict=False))
            for position, container in enumerate(self._inputs):
                if buffers[position] % VECTOR_BYTES and is_read(position):
                    size = _byte_count(container, values)
                    copies[position] = self._bytes_at(buffers[position], size).clone()
                    aligned[position] = copies[position].data_ptr()
        return aligned, copies


class Copying:
    """The tensors are on the host. Only packed buffers stay on the GPU.

    A parameter that `run` reads gets a packed buffer too, which holds its bytes as they are. So
    whoever keeps packed buffers current also decides when weights are copied again.
    """

    def __init__(self, launcher: Launcher, sdfg: SDFG) -> None:
        signature = launcher.signature
        mirrors = {
            position: Packed(size, (position,), f"{size} bytes on {launcher.kind}")
            for position, container in enumerate(sdfg.inputs)
            if container.role is Role.PARAMETER
            and isinstance(size := container.bytes, int)
            and position not in signature.unused
        }
        self.signature = replace(signature, packed=(*signature.packed, *mirrors.values()))
        self._launcher, self._symbols, self._arguments = launcher, sdfg.symbols, sdfg.arguments
        self._externs, self._in_place = dict(_externs_of(sdfg)), dict(signature.in_place)
        self._first_output, self._mirrored = len(sdfg.inputs), list(mirrors)
        self._first_mirror = len(self._arguments) + len(signature.packed)
        self._idle_stages: list[dict[int, tuple[Memory, int]]] = []

    def allocate(self, size: int) -> Memory:
        return self._launcher.allocate(size)

    def prepare(self, buffers: Sequence[int], threads: int) -> None:
        placed, held, copy = list(buffers[: self._first_mirror]), {}, self._launcher.copy
        packed = zip(self.signature.packed, placed[len(self._arguments) :], strict=False)
        needed = {source for item, address in packed if address for source in item.sources}
        for position, mirror in zip(self._mirrored, buffers[self._first_mirror :], strict=True):
            if mirror:
                placed[position] = mirror
                copy(mirror, buffers[position], self._bytes(position, {}), inwards=True)
                needed.discard(position)
        for position in needed:
            held[position] = self.allocate(size := self._bytes(position, {}))
            placed[position] = held[position].address
            copy(placed[position], buffers[position], size, inwards=True)
        self._launcher.prepare(placed, threads)

    def run(
        self, buffers: Sequence[int], sizes: Sequence[int], threads: int, externs: Externs | None
    ) -> None:
        values, copy = dict(zip(self._symbols, sizes, strict=True)), self._launcher.copy
        placed = list(buffers[: self._first_mirror])
        mirrors = dict(zip(self._mirrored, buffers[self._first_mirror :], strict=True))
        try:
            stages = self._idle_stages.pop()
        except IndexError:
            stages = {}
        for position in range(len(self._arguments)):
            if position in self._in_place:
                placed[position] = placed[self._in_place[position]]
            elif position in mirrors or position in self.signature.unused:
                placed[position] = mirrors.get(position, 0)
            else:
                size = self._bytes(position, values)
                if position not in stages or stages[position][1] < size:
                    stages[position] = self.allocate(size), size
                placed[position] = stages[position][0].address
                if position < self._first_output:
                    copy(placed[position], buffers[position], size, inwards=True)

        on_host = externs and functools.partial(self._call_on_host, externs, values)
        self._launcher.run(placed, sizes, threads, on_host)
        for position in range(self._first_output, len(self._arguments)):
            copy(buffers[position], placed[position], self._bytes(position, values), inwards=False)
        self._idle_stages.append(stages)

    def free_workspaces(self) -> None:
        self._idle_stages.clear()
        self._launcher.free_workspaces()

    def _call_on_host(
        self, externs: Externs, values: Mapping[Symbol, int], index: int, addresses: list[int]
    ) -> None:
        reads, writes = self._externs[index]
        stages = [np.empty(_byte_count(c, values), np.uint8) for c in (*reads, *writes)]
        pairs = list(zip(stages, addresses, strict=True))
        for stage, address in pairs[: len(reads)]:
            self._launcher.copy_out(stage, address)
        externs(index, [stage.ctypes.data for stage in stages])
        for stage, address in pairs[len(reads) :]:
            self._launcher.copy_in(address, stage)

    def _bytes(self, position: int, values: Mapping[Symbol, int]) -> int:
        return _byte_count(self._arguments[position], values)


def _externs_of(sdfg: SDFG) -> Iterator[tuple[int, list[list[Container]]]]:
    """What each extern reads, and what it writes."""
    for node in sdfg.body:
        if isinstance(node, Extern):
            sides = node.reads, node.writes
            yield node.index, [[sdfg.containers[name] for name in names] for names in sides]
        elif isinstance(node, Call):
            for inner, _ in node.bindings:
                yield from _externs_of(inner)
