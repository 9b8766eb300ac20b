"""What a caller must know about a compiled library, apart from the SDFG's own arguments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Packed:
    """A buffer that `prepare` computes from parameters, and `run` reads."""

    bytes: int
    sources: tuple[int, ...]
    """The parameters that it depends on, as positions among the SDFG's inputs."""
    recipe: str
    """Equal recipes give equal bytes from equal sources, so graphs can share the buffer."""


@dataclass(frozen=True)
class Signature:
    """Of a model's first entry. Alone in its library, that takes one list of buffers for `prepare`
    and for `run`: the inputs, the outputs, then the packed ones."""

    packed: tuple[Packed, ...]
    unused: tuple[int, ...]
    """The inputs that `run` does not read. Their addresses may be null there."""
    in_place: tuple[tuple[int, int], ...]
    """Each output that must be given the memory of an input, and that input, by their positions."""
    kernels: tuple[str, ...]
    """The names of the steps of `run`, in the order in which they are timed."""
    extern_buffers: tuple[tuple[int, int], ...]
    """For each extern's index, how many buffers it reads and writes in all."""

    @staticmethod
    def from_json(data: dict[str, Any]) -> Signature:
        """The inverse of `dataclasses.asdict`."""
        return Signature(
            tuple(Packed(p["bytes"], tuple(p["sources"]), p["recipe"]) for p in data["packed"]),
            tuple(data["unused"]),
            tuple(map(tuple, data["in_place"])),
            tuple(data["kernels"]),
            tuple(map(tuple, data["extern_buffers"])),
        )
