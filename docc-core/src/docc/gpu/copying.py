"""Runs a GPU library for a caller whose arrays are on the host."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from docc.gpu.program import DeviceProgram
from docc.runtime.loader import load_library
from docc.runtime.memory import Buffer
from docc.runtime.program import Externs
from docc.runtime.signature import Packed, Signature
from docc.sdfg import SDFG, Call, Container, Extern, Role
from docc.sdfg.symbolic import Symbol, evaluate


class CopyingProgram(DeviceProgram):
    """Takes host addresses for inputs and outputs. Only packed buffers are on the first GPU.

    A parameter that `run` reads gets a packed buffer too, which holds its bytes as they are. So
    whoever keeps packed buffers current also decides when weights are copied again.
    """

    def __init__(self, library: bytes, signature: Signature, sdfg: SDFG) -> None:
        kind = load_library(library, "the compiled model").docc_device_dlpack_type()
        mirrors = {
            position: Packed(container.bytes, (position,), f"{container.bytes} bytes on {kind}")
            for position, container in enumerate(sdfg.inputs)
            if container.role is Role.PARAMETER
            and isinstance(container.bytes, int)
            and position not in signature.unused
        }
        super().__init__(library, replace(signature, packed=(*signature.packed, *mirrors.values())))
        self._sdfg, self._arguments, self._externs = sdfg, sdfg.arguments, dict(_externs_of(sdfg))
        self._first_output, self._mirrored = len(sdfg.inputs), list(mirrors)
        self._first_mirror = len(self._arguments) + len(signature.packed)
        self._idle_stages: list[dict[int, Buffer]] = []

    def prepare(self, buffers: Sequence[int], threads: int) -> None:
        placed, held = list(buffers[: self._first_mirror]), {}
        packed = zip(self.signature.packed, placed[len(self._arguments) :], strict=False)
        needed = {source for item, address in packed if address for source in item.sources}
        for position, mirror in zip(self._mirrored, buffers[self._first_mirror :], strict=True):
            if mirror:
                placed[position] = mirror
                self.copy(mirror, buffers[position], self._bytes(position, {}), inwards=True)
                needed.discard(position)
        for position in needed:
            held[position] = self.allocate(size := self._bytes(position, {}))
            placed[position] = held[position].address
            self.copy(placed[position], buffers[position], size, inwards=True)
        super().prepare(placed, threads)

    def run(
        self,
        buffers: Sequence[int],
        sizes: Sequence[int],
        threads: int,
        externs: Externs | None = None,
        seconds: list[float] | None = None,
    ) -> None:
        values = dict(zip(self._sdfg.symbols, sizes, strict=True))
        placed = list(buffers[: self._first_mirror])
        mirrors = dict(zip(self._mirrored, buffers[self._first_mirror :], strict=True))
        try:
            stages = self._idle_stages.pop()
        except IndexError:
            stages = {}
        for position in range(len(self._arguments)):
            if position in mirrors or position in self.signature.unused:
                placed[position] = mirrors.get(position, 0)
                continue
            size = self._bytes(position, values)
            if position not in stages or stages[position].size < size:
                stages[position] = self.allocate(size)
            placed[position] = stages[position].address
            if position < self._first_output:
                self.copy(placed[position], buffers[position], size, inwards=True)

        def on_host(index: int, addresses: list[int]) -> None:
            assert externs is not None
            self._call_on_host(externs, index, addresses, values)

        super().run(placed, sizes, threads, on_host if externs else None, seconds)
        for position in range(self._first_output, len(self._arguments)):
            size = self._bytes(position, values)
            self.copy(buffers[position], placed[position], size, inwards=False)
        self._idle_stages.append(stages)

    def _call_on_host(
        self, externs: Externs, index: int, addresses: list[int], values: Mapping[Symbol, int]
    ) -> None:
        reads, writes = self._externs[index]
        stages = [Buffer(byte_count(container, values)) for container in (*reads, *writes)]
        pairs = list(zip(stages, addresses, strict=True))
        for stage, address in pairs[: len(reads)]:
            self.copy(stage.address, address, stage.size, inwards=False)
        externs(index, [stage.address for stage in stages])
        for stage, address in pairs[len(reads) :]:
            self.copy(address, stage.address, stage.size, inwards=True)

    def _bytes(self, position: int, values: Mapping[Symbol, int]) -> int:
        return byte_count(self._arguments[position], values)


def byte_count(container: Container, values: Mapping[Symbol, int]) -> int:
    is_empty = any(evaluate(extent, values) == 0 for extent in container.shape)
    return 0 if is_empty else int(evaluate(container.bytes, values))


def _externs_of(sdfg: SDFG) -> Iterator[tuple[int, list[list[Container]]]]:
    """What each extern reads, and what it writes."""
    for node in sdfg.body:
        if isinstance(node, Extern):
            sides = node.reads, node.writes
            yield node.index, [[sdfg.containers[name] for name in names] for names in sides]
        elif isinstance(node, Call):
            for inner, _ in node.bindings:
                yield from _externs_of(inner)
