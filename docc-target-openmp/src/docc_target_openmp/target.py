"""The two CPU targets. They have the same kernels, and differ in who runs them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from docc.compiler.toolchain import Toolchain, Unit
from docc.plugins import Target
from docc_target_openmp.isa.cpu import probe

if TYPE_CHECKING:
    from docc.codegen.host import Module, Scheduler
    from docc.passes.pipeline import Pass
    from docc.sdfg.symbolic import Symbol


class Sequential(Target):
    """Runs on the calling thread, and needs no OpenMP runtime."""

    name = "sequential"
    aliases: ClassVar[tuple[str, ...]] = ("none",)
    threaded = False

    def __init__(self, arch: str | None) -> None:
        self.toolchain = Toolchain.find()
        self.cpu = probe(self.toolchain, arch)

    def describe(self) -> str:
        return f"{self.cpu.name}, {self.toolchain.describe()}"

    def fingerprint(self) -> str:
        return repr((self.toolchain.command, self.cpu, self.toolchain.macros(*self.cpu.flags)))

    def pipeline(self, passes: list[Pass]) -> list[Pass]:
        from docc.passes.layout import choose_layouts
        from docc_target_openmp.planning.group_statistics import split_group_statistics
        from docc_target_openmp.planning.strided_statistics import store_strided_statistics
        from docc_target_openmp.threading.long_reductions import split_long_reductions

        return [
            *passes,
            split_group_statistics,
            store_strided_statistics,
            choose_layouts,
            split_long_reductions,
            choose_layouts,
        ]

    def scheduler(self, symbols: Sequence[Symbol]) -> Scheduler:
        from docc_target_openmp.scheduler import CpuScheduler

        return CpuScheduler(self.cpu, symbols)

    def build(self, module: Module, library: Path, linked: Sequence[Unit]) -> str:
        from docc_target_openmp.build import build

        return build(module, library, linked, self.toolchain, self.cpu, self.threaded)


class OpenMP(Sequential):
    """Runs on libgomp's threads, which are PyTorch's own."""

    name = "openmp"
    aliases = ()
    priority = 1
    threaded = True
