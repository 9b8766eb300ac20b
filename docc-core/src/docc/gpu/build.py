"""Prints a module's kernels, has the target compile them, and embeds the result in host code."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from docc.codegen.host import Module
from docc.codegen.loops import Function, with_callees
from docc.codegen.printer import C, Dialect, print_function
from docc.compiler.processes import in_parallel
from docc.compiler.toolchain import Unit
from docc.gpu.kernels.writer import FAULTS
from docc.gpu.scheduler import DeviceFunction
from docc.runtime.cpus import available_cpus
from docc.sdfg.dtypes import int32, int64
from docc.sdfg.symbolic import Sym, Symbol, terms
from docc.sdfg.terms import Term, walk

if TYPE_CHECKING:
    from docc.gpu.target import GpuTarget

DEVICE = Dialect(
    qualifiers={},
    pragmas={"rolled": "DOCC_ROLLED", "unrolled": "DOCC_UNROLLED"},
    spaces={"local": "DOCC_ALIGNED", "shared": "DOCC_SHARED DOCC_ALIGNED"},
    restrict="__restrict__",
)
_SMALLEST_IMAGE = 40_000
"""In characters of source. Less is compiled in about the time that a compiler takes to start."""


def build(module: Module, library: Path, linked: Sequence[Unit], target: GpuTarget) -> str:
    functions, vendor = with_callees(module.entries), target.vendor
    launched = [function for function in functions if isinstance(function, DeviceFunction)]
    kernels = list(dict.fromkeys(k for f in launched for k in (f, f.plain, f.check) if k))
    texts = [_print_kernel(kernel) for kernel in kernels]
    images = _spread(texts)
    header = f'#include "{vendor.prefix}.h"\n#include "docc_gpu.h"\n'
    sources = [
        "\n".join([header, *(text for text, at in zip(texts, images, strict=True) if at == image)])
        for image in range(len(set(images)))
    ]
    codes = in_parallel(target.compile, sources)

    host = [print_function(function, C) for function in functions if function not in launched]
    host_text = "\n".join(
        ['#include "docc_gpu_host.h"\n', _tables(target.gpu.name, kernels, images), *host]
    )
    embedded: dict[Path, bytes] = {}
    for n, (code, source) in enumerate(zip(codes, sources, strict=True)):
        embedded[library.with_name(f"docc_code_{n}")] = code
        embedded[library.with_name(f"docc_source_{n}")] = source.encode()
    for file, contents in embedded.items():
        file.write_bytes(contents)
    # No optimisation: this code only fills in lists, and would take long to compile.
    flags = tuple(f"-I{folder}" for folder in vendor.folders)
    units = [
        Unit(host_text + "".join(map(_embedding, embedded)), ("-O0", *flags)),
        Unit(_runtime(target), ("-O1", "-D_GNU_SOURCE", *flags)),
    ]
    # The library must outlive its handle, since the driver holds its kernels.
    target.toolchain.build([*units, *linked], library, ["-ldl", "-lpthread", "-Wl,-z,nodelete"])
    for file in embedded:
        file.unlink()
    return "\n".join([*sources, host_text])


def _print_kernel(kernel: DeviceFunction) -> str:
    qualifiers = {"kernel": f"DOCC_KERNEL({kernel.threads})"}
    index = int32 if _has_small_indices(kernel) else int64
    return print_function(kernel, replace(DEVICE, qualifiers=qualifiers, index=index))


def _has_small_indices(kernel: Function) -> bool:
    """Whether every partial sum of every index fits 32 bits, which a GPU computes much faster."""

    def magnitude(size: Sym) -> float:
        return sum(
            abs(c) * math.prod(max(1, *map(abs, atom.span)) for atom in product)
            for product, c in terms(size).items()
        )

    sizes = (term for term in walk(*_terms_in(kernel.body)) if isinstance(term, Sym))
    # With a bit to spare, for the last step of a loop.
    return all(magnitude(size) < 2**30 for size in sizes)


def _terms_in(part: object) -> Iterator[Term]:
    if isinstance(part, Term):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from _terms_in(item)
    elif is_dataclass(part):
        yield from _terms_in(tuple(getattr(part, field.name) for field in fields(part)))


def _spread(texts: Sequence[str]) -> list[int]:
    """The image of each kernel. Images are compiled at the same time."""
    count = min(available_cpus(), -(-sum(map(len, texts)) // _SMALLEST_IMAGE), len(texts))
    lengths, images = [0] * count, [0] * len(texts)
    for n in sorted(range(len(texts)), key=lambda n: -len(texts[n])):
        images[n] = lengths.index(min(lengths))
        lengths[images[n]] += len(texts[n])
    return images


def _tables(architecture: str, kernels: Sequence[DeviceFunction], images: Sequence[int]) -> str:
    """The `docc_code` of `docc_gpu_host.h`. To the host, a kernel's name is its place in there."""

    def entry(kernel: DeviceFunction, image: int) -> str:
        sizes = sum(isinstance(parameter, Symbol) for parameter in kernel.parameters)
        reports = int(FAULTS in kernel.parameters)
        plain, check = (other.name if other else -1 for other in (kernel.plain, kernel.check))
        pointers = len(kernel.parameters) - sizes - reports
        values = (image, kernel.threads, pointers, sizes, reports, plain, check)
        return f'  {{"{kernel.name}", {", ".join(map(str, values))}}},'

    numbers = range(len(set(images)))
    lines = [
        f"enum {{ {''.join(f'{kernel.name}, ' for kernel in kernels)}kernel_count }};",
        *(f"extern const char docc_code_{n}[], docc_source_{n}[];" for n in numbers),
        "static const docc_image images[] = {",
        *(f"  {{docc_code_{n}, docc_source_{n}}}," for n in numbers),
        "};",
        "static const docc_kernel kernels[] = {",
        *map(entry, kernels, images),
        "};",
        "const docc_gpu_code docc_code = "
        f'{{"{architecture}", images, kernels, {len(numbers)}, kernel_count}};\n',
    ]
    return "\n".join(lines)


def _embedding(file: Path) -> str:
    """Defines a symbol with the file's name and contents, and a zero after them."""
    path = "".join(f"\\\\{byte:03o}" for byte in os.fsencode(file))
    lines = [".pushsection .rodata", ".balign 64", f".globl {file.name}", f".hidden {file.name}"]
    lines += [f"{file.name}:", f'.incbin \\"{path}\\"', ".byte 0", ".popsection"]
    return '__asm__("{}");\n'.format("\\n".join(lines))


def _runtime(target: GpuTarget) -> str:
    vendor = target.vendor
    texts = {"KIND": [target.name], "VARIABLE": [vendor.variable], "ADVICE": [vendor.advice]}
    texts["FILES"] = list(vendor.libraries)
    defines = (
        f"#define DOCC_DRIVER_{name} {', '.join(json.dumps(text) for text in values)}\n"
        for name, values in texts.items()
    )
    files = f"{vendor.prefix}_driver.c", "docc_gpu_device.c", "docc_gpu_queue.c"
    return "".join([*defines, *(f'#include "{file}"\n' for file in files)])
