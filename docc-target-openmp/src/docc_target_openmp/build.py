"""Prints a module as C, in as many files as there are cores to compile them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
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
    functions = with_callees(module.entries)
    device = [function for function in functions if not _is_host(function)]
    preamble = _HEADERS + "".join(f"{print_prototype(function, C)};\n" for function in device)
    kernels = _printed(device)

    features = "".join(f'{{"{name}", {", ".join(map(str, at))}}}, ' for name, at in cpu.features)
    support = f"#define DOCC_THREADED {int(threaded)}\n#define DOCC_FEATURES {features}\n"
    support += "".join(f'#include "{file}"\n' for file in _SUPPORT)
    preparing = [entry for entry in module.entries if entry.name.startswith("docc_prepare")]
    running = [entry for entry in module.entries if entry not in preparing]
    once, often = (
        "\n".join(_printed(filter(_is_host, with_callees(x)))) for x in (preparing, running)
    )

    # The host code is built for any CPU of the family, so that it can say what this one lacks.
    units = [
        Unit(_HEADERS + support, ("-O1", f"-I{_INCLUDE}"), is_common=True),
        Unit(preamble + once, ("-O0", f"-I{_INCLUDE}")),
        Unit(preamble + often, ("-O1", f"-I{_INCLUDE}")),
    ]
    flags = ("-O2", "-ftree-vectorize", "-fno-unroll-loops", *cpu.flags, f"-I{_INCLUDE}")
    if "__clang__" not in toolchain.macros():
        flags += ("-fvect-cost-model=dynamic",)
    units += [Unit(preamble + text, flags) for text in _spread(kernels)]
    # By its run-time name: the process then has one libgomp, and PyTorch's if that is loaded.
    libraries = ["-l:libgomp.so.1", "-ldl", "-lpthread"] if threaded else []
    longest_first = sorted(units, key=lambda unit: -len(unit.text))
    toolchain.build([*longest_first, *linked], library, libraries)
    return "\n".join([preamble, *kernels, support, once, often])


def _is_host(function: Function) -> bool:
    return function.kind in ("entry", "host")


def _printed(functions: Iterable[Function]) -> list[str]:
    return [print_function(function, C) for function in functions]


def _spread(texts: Sequence[str]) -> list[str]:
    count = min(available_cpus(), -(-sum(map(len, texts)) // _SMALLEST_UNIT))
    units = [""] * count
    for text in sorted(texts, key=len, reverse=True):
        units[min(range(count), key=lambda n: len(units[n]))] += text
    return units
