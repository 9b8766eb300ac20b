"""The facts in a report. Times and amounts of work are for one call of the whole model."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import PurePath

from docc.sdfg import Origin


@dataclass(frozen=True)
class Array:
    name: str
    dtype: str
    shape: tuple[int, ...]
    layout: str

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Floor:
    """The seconds that a kernel's work would take at the machine's best measured rates."""

    arithmetic: float
    memory: float

    @property
    def seconds(self) -> float:
        return max(self.arithmetic, self.memory)

    @property
    def bound(self) -> str:
        return "arithmetic" if self.arithmetic > self.memory else "memory"


@dataclass(frozen=True)
class Kernel:
    """One step of a graph: generated code, or an operator that runs in the host framework."""

    name: str
    """Of its function, which equal steps share. A fallback has the operator's name."""
    algorithm: str
    origins: tuple[Origin, ...]
    reads: tuple[Array, ...]
    """Without the weights."""
    writes: tuple[Array, ...]
    seconds: float
    flops: int
    bytes: int
    floor: Floor | None
    """None where the work is not known: for code that is not docc's, and in a branch or a loop."""
    listing: str
    source: str
    fallback: str | None
    """Why docc did not compile it."""

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(origin.module for origin in self.origins if origin.module))

    @property
    def module(self) -> str:
        """The one whose time this counts as: that of its first operator."""
        return self.origins[0].module if self.origins else ""

    @property
    def lines(self) -> list[str]:
        places = (f"{PurePath(o.file).name}:{o.line}" for o in self.origins if o.file)
        return list(dict.fromkeys(places))


@dataclass(frozen=True)
class Layer:
    """A product with weights."""

    origins: tuple[Origin, ...]
    precision: str
    error: float
    """Of the graph's results if only this layer is rounded, as a share of their norm."""

    @property
    def name(self) -> str:
        return next((o.module or f"({o.operator})" for o in self.origins), "")


@dataclass(frozen=True)
class Rounding:
    """What `quantize` does to a graph."""

    layers: tuple[Layer, ...]
    error: float
    """With all of them rounded."""

    def share(self, layer: Layer) -> float:
        """Independent errors add up in squares."""
        return layer.error**2 / (sum(other.error**2 for other in self.layers) or 1)


@dataclass(frozen=True)
class GraphRecord:
    name: str
    calls: int
    kernels: tuple[Kernel, ...]
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    weight_bytes: int
    packed_bytes: int
    workspace_bytes: int
    notes: tuple[str, ...] = ()
    """From the front end, such as why it stopped the graph before the end of the model."""
    rounding: Rounding | None = None

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)
