"""The base of the GPU targets. Plugins import it at once, so the kernels load only on demand."""

from __future__ import annotations

import copy
import ctypes
import os
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from docc import codegen
from docc.compiler.toolchain import Toolchain, Unit
from docc.errors import TargetError
from docc.gpu.hardware import Gpu, Rounding
from docc.plugins import Target

if TYPE_CHECKING:
    from docc.codegen.host import Module, Scheduler
    from docc.passes.implement import Plan, Site
    from docc.passes.pipeline import Pass
    from docc.sdfg.symbolic import Symbol

INCLUDE = Path(__file__).with_name("include")


@dataclass(frozen=True)
class Vendor:
    """A target's files and names.

    With `prefix` "docc_acme", the folder `include` holds `docc_acme.h` for device code and
    `docc_acme_driver.c` for the host.
    """

    include: Path
    prefix: str
    variable: str
    """In the environment. If it is set, it names the driver's library."""
    libraries: tuple[str, ...]
    """The names that the driver's library may have."""
    advice: str
    """What to do about a missing driver."""

    @property
    def folders(self) -> list[Path]:
        """Where the headers are that its code includes."""
        return [self.include, INCLUDE, codegen.INCLUDE]

    def open_driver(self) -> ctypes.CDLL:
        """The library that `docc_gpu_device.c` will choose too."""
        chosen = os.environ.get(self.variable)
        for mode in (os.RTLD_NOLOAD, 0):
            for name in [chosen] if chosen else self.libraries:
                try:
                    return ctypes.CDLL(name, mode)
                except OSError as error:
                    reason = error
        raise TargetError(f"found no GPU driver: {reason}. {self.advice}")


class GpuTarget(Target):
    vendor: ClassVar[Vendor]

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.rounding, self.toolchain = gpu, Rounding(), Toolchain.find()

    @abstractmethod
    def describe_compiler(self) -> str:
        """The device compiler, with its version."""

    @abstractmethod
    def compile(self, source: str) -> bytes:
        """Device code that the driver can load. Several threads may call this at once."""

    def check_driver(self) -> None:
        """Raise a `TargetError` if this machine's driver cannot load what `compile` gives."""

    def with_rounding(self, rounding: Rounding) -> Self:
        changed = copy.copy(self)
        changed.rounding = rounding
        return changed

    def plans(self, site: Site) -> Iterable[Plan]:
        """For the plugin's `docc_plans`."""
        from docc.gpu.planning.plans import plans_for

        return plans_for(site, self.gpu, self.rounding)

    def describe(self) -> str:
        return f"{self.gpu.name}, {self.describe_compiler()}"

    def fingerprint(self) -> str:
        host = self.toolchain.command, self.toolchain.macros()
        return repr((self.gpu, self.rounding, self.describe_compiler(), host))

    def pipeline(self, passes: list[Pass]) -> list[Pass]:
        from docc.gpu.planning.passes import elect_last_writes, split_long_reductions
        from docc.passes.layout import choose_layouts

        return [*passes, split_long_reductions, elect_last_writes, choose_layouts]

    def scheduler(self, symbols: Sequence[Symbol]) -> Scheduler:
        from docc.gpu.scheduler import GpuScheduler

        return GpuScheduler(self.gpu, symbols, self.rounding.repeatable)

    def build(self, module: Module, library: Path, linked: Sequence[Unit]) -> str:
        from docc.gpu.build import build

        return build(module, library, linked, self)
