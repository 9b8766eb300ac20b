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
_HEADERS = '#include "docc_isa.h"\n#include "docc_team.h"\n'
_SUPPORT = ("docc_team.c", "docc_shares.c", "docc_features.c")
_ROUND = 64_000
"""The characters of C that all cores take on at once."""
_SMALLEST_UNIT = 8000
"""In characters. A smaller file is compiled in less time than a compiler takes to start."""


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
    if "__clang__" not in toolchain.macros():
        flags += ("-fvect-cost-model=dynamic",)
    # By its run-time name: the process then has one libgomp, and PyTorch's if that is loaded.
    libraries = ["-l:libgomp.so.1", "-ldl", "-lpthread"] if threaded else []

    with toolchain.building(library, libraries) as start:
        for unit in (Unit(_HEADERS + support, ("-O1", f"-I{_INCLUDE}"), is_common=True), *linked):
            start(unit)
        kernels = _Files(start, flags, max(_ROUND // available_cpus(), _SMALLEST_UNIT))
        module.write(lambda kernel: kernels.add(with_callees([kernel])))
        kernels.add(x for x in with_callees(module.entries) if not _is_host(x))
        kernels.flush()

        # The host code is built for any CPU of the family, so that it can say what this one lacks.
        preparing = [entry for entry in module.entries if entry.name.startswith("docc_prepare")]
        running = [entry for entry in module.entries if entry not in preparing]
        often, once = _Files(start, ("-O1",)), _Files(start, ("-O0",))
        for host, entries in ((often, running), (once, preparing)):
            host.add(filter(_is_host, with_callees(entries)))
            host.flush()
    texts = *kernels.texts.values(), support, *once.texts.values(), *often.texts.values()
    return "\n".join([_HEADERS, *texts])


class _Files:
    """Gathers functions, and starts on a file of them whenever that has reached a length."""

    def __init__(
        self, start: Callable[[Unit], None], flags: Sequence[str], length: float = math.inf
    ) -> None:
        self._start, self._flags, self._length = start, (*flags, f"-I{_INCLUDE}"), length
        self._waiting: list[Function] = []
        self._room = length
        self.texts: dict[str, str] = {}

    def add(self, functions: Iterable[Function]) -> None:
        for function in functions:
            if function.name not in self.texts:
                self.texts[function.name] = print_function(function, C)
                self._waiting.append(function)
                self._room -= len(self.texts[function.name])
                if self._room <= 0:
                    self.flush()

    def flush(self) -> None:
        if self._waiting:
            called = {x.name: x for function in self._waiting for x in function.callees}
            lines = [f"{print_prototype(x, C)};\n" for x in called.values()]
            lines += [self.texts[function.name] for function in self._waiting]
            self._start(Unit(_HEADERS + "".join(lines), self._flags))
            self._waiting, self._room = [], self._length


def _is_host(function: Function) -> bool:
    return function.kind in ("entry", "host")
