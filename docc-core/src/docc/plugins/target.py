"""What docc needs from a kind of hardware."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from docc.codegen.host import Module, Scheduler
    from docc.compiler.toolchain import Unit
    from docc.passes.pipeline import Pass
    from docc.sdfg.symbolic import Symbol


class Target(ABC):
    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    device: ClassVar[str] = "cpu"
    """The kind of memory that its buffers are in, as PyTorch calls it."""
    priority: ClassVar[int] = 0
    """Of the available targets for a device, the highest is the default."""

    @abstractmethod
    def __init__(self, arch: str | None) -> None:
        """`arch` is what follows the colon in "name:arch". None stands for this machine.

        Raise a DoccError that says what to do if the target cannot compile here.
        """

    @abstractmethod
    def describe(self) -> str:
        """The hardware and the compiler, in one line."""

    @abstractmethod
    def fingerprint(self) -> str:
        """All that the built code depends on, apart from the source of docc and its plugins."""

    def pipeline(self, passes: list[Pass]) -> list[Pass]:
        """The passes to run, given the standard ones."""
        return passes

    @abstractmethod
    def scheduler(self, symbols: Sequence[Symbol]) -> Scheduler:
        """For one graph, which has these symbols."""

    @abstractmethod
    def build(self, module: Module, library: Path, linked: Sequence[Unit]) -> str:
        """Write the shared library, and give its source. The device need not be present.

        `linked` is host code that must go into it too, such as docc's runtime.
        The library's folder is empty, and may hold
        intermediate files.
        """
