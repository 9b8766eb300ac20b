"""Prints a module as C. The first kernels are compiled while the later ones are still written."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from docc.codegen.host import Module
from docc.codegen.loops import Function, with_callees
from docc.codegen.printer import C, print_function, print_prototype
from docc.compiler.toolchain import Toolchain, Unit
from docc.runtime.cpus import available_cpus
from docc_target_openmp.isa.cpu import Cpu

_INCLUDE = Path(__file__).with_name("include")
_HEADERS = '#include "docc_amx.h"\n#include "docc_isa.h"\n#include "docc_team.h"\n'
_SUPPORT = ("docc_team.c", "docc_shares.c", "docc_features.c")
_ROUND = 200_000
"""The characters of C that all cores take on at once."""
_REPEATS = 64
"""After so many launches without a new kernel, the rest of the model probably has few."""
_SMALLEST_UNIT = 16_000
"""In characters. Clang takes as long to start as to compile half as many."""


def build(
    module: Module,
    library: Path,
    linked: Sequence[Unit],
    toolchain: Toolchain,
    cpu: Cpu,
    threaded: bool,
) -> str:
    features = "".join(f'{{"{name}", {", ".join(map(str, at))}}}, ' for name, at in cpu.features)
    support = f"#define DOCC_THREADED {int(threaded)}\n#define DOCC_FEATURES {features}\n"
    support += "".join(f'#include "{file}"\n' for file in _SUPPORT)
    flags = ("-O2", "-ftree-vectorize", "-fno-unroll-loops", *cpu.flags)
    if is_gcc := "__clang__" not in toolchain.macros():
        flags += ("-fvect-cost-model=dynamic",)
    # By its run-time name: the process then has one libgomp, and PyTorch's if that is loaded.
    libraries = ["-l:libgomp.so.1", "-ldl", "-lpthread"] if threaded else []

    with toolchain.building(library, libraries) as start:
        for unit in (Unit(_HEADERS + support, ("-O1", f"-I{_INCLUDE}"), is_common=True), *linked):
            start(unit)
        length = max(_ROUND // available_cpus(), _SMALLEST_UNIT)
        texts: dict[str, str] = {}
        kernels = _Files(start, flags, texts, length)
        # GCC then takes a third less time, and weights are packed as fast. Clang gains nothing.
        packers = _Files(start, (*flags, "-O1"), texts, length) if is_gcc else kernels
        repeats = 0

        def add(kernel: Function, is_of_run: bool) -> None:
            nonlocal repeats
            repeats = repeats + 1 if kernel.name in texts else 0
            if repeats == _REPEATS:
                kernels.finish(max(available_cpus() - 1, 1))
            if is_of_run and packers is not kernels:
                packers.finish(1)
            kernels.add(with_callees(kernel.callees))
            (kernels if is_of_run else packers).add([kernel])

        module.write(add)
        kernels.add(x for x in with_callees(module.entries) if not _is_host(x))
        kernels.finish(available_cpus())
        packers.finish(1)

        # The host code is built for any CPU of the family, so that it can say what this one lacks.
        preparing = [entry for entry in module.entries if entry.name.startswith("docc_prepare")]
        running = [entry for entry in module.entries if entry not in preparing]
        for level, entries in (("-O1", running), ("-O0", preparing)):
            host = _Files(start, [level], texts)
            host.add(with_callees(entries))
            host.finish(1)
    return "\n".join([_HEADERS, support, *texts.values()])


class _Files:
    """Gathers functions, and starts on a file of them whenever that has reached a length."""

    def __init__(
        self,
        start: Callable[[Unit], None],
        flags: Sequence[str],
        texts: dict[str, str],
        length: float = math.inf,
    ) -> None:
        """`texts` has the functions in all the library's files. None is added twice."""
        self._start, self._flags, self._texts = start, (*flags, f"-I{_INCLUDE}"), texts
        self._length = length
        self._waiting: list[Function] = []
        self._gathered = 0

    def add(self, functions: Iterable[Function]) -> None:
        for function in functions:
            if function.name not in self._texts:
                self._texts[function.name] = print_function(function, C)
                self._waiting.append(function)
                self._gathered += len(self._texts[function.name])
                if self._gathered >= self._length:
                    self.finish(1)

    def finish(self, most: int) -> None:
        """Start on what is waiting, in at `most` so many files."""
        count = min(most, len(self._waiting), max(self._gathered // _SMALLEST_UNIT, 1))
        for part in (self._waiting[n::count] for n in range(count)):
            called = {x.name: x for function in part for x in function.callees}
            lines = [f"{print_prototype(x, C)};\n" for x in called.values()]
            lines += [self._texts[function.name] for function in part]
            self._start(Unit(_HEADERS + "".join(lines), self._flags))
        self._waiting, self._gathered = [], 0


def _is_host(function: Function) -> bool:
    return function.kind in ("entry", "host")
