"""Finds a compiler, prints the loop IR, and builds the library."""

from collections.abc import Sequence
from pathlib import Path

from docc.codegen.host import Module, Scheduler
from docc.codegen.loops import with_callees
from docc.codegen.printer import Dialect, print_function
from docc.compiler.toolchain import Toolchain, Unit
from docc.errors import TargetError
from docc.plugins import Target
from docc.sdfg.symbolic import Symbol
from docc_target_example.scheduler import SerialScheduler

C99 = Dialect(
    qualifiers={"entry": "DOCC_EXPORT", "kernel": "static"},
    pragmas={},
    spaces={"local": "auto"},
)
FLAGS = ("-std=c99", "-O2", f"-I{Path(__file__).parent}")


class Example(Target):
    name = "example"
    priority = -1  # Installing it changes nobody's default.

    def __init__(self, arch: str | None) -> None:
        if arch is not None:
            raise TargetError(f"the target 'example' has no architectures, so no {arch!r}")
        self.toolchain = Toolchain.find()

    def describe(self) -> str:
        return f"any CPU, {self.toolchain.describe()}"

    def fingerprint(self) -> str:
        return repr((self.toolchain.command, self.toolchain.macros()))

    def scheduler(self, symbols: Sequence[Symbol]) -> Scheduler:
        return SerialScheduler()

    def build(self, module: Module, library: Path, linked: Sequence[Unit]) -> str:
        functions = (print_function(function, C99) for function in with_callees(module.entries))
        source = "\n".join(['#include "example_runtime.h"\n', *functions])
        self.toolchain.build([Unit(source, FLAGS), *linked], library)
        return source
