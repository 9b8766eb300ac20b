"""From a C file to a self-contained unit, which offers the function as a `Native` node needs it."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from docc.compiler import processes
from docc.compiler.cache import cached
from docc.compiler.keys import digest
from docc.compiler.toolchain import Toolchain
from docc.errors import CompilerError, OptionError
from docc.kernels.kernel import Kernel
from docc.kernels.reading import LINE_MARKER, Function, read_function
from docc.kernels.signature import Declaration, Shapes, Signature, parameter_of

_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-fwrapv", "-ffp-contract=off")
"""With these the function computes the same alone as inside a model."""


def load_kernel(
    file: str | os.PathLike[str],
    function: str,
    *,
    shapes: Shapes | None = None,
    flags: Sequence[str] = (),
) -> Kernel:
    """An operator that calls a function of this C file, as the file and its headers are now.

    Pointers to const are inputs, and other pointers outputs. `shapes` gives the extents of those
    not declared as arrays, such as `{"x": ["rows", 3]}`. `flags` go to the compiler.
    """
    path, toolchain = Path(file).absolute(), Toolchain.find()
    if not path.is_file():
        raise OptionError(f"cannot load a kernel from {path}, which is not a file")
    flags = (*_FLAGS, *(shlex.split(flags) if isinstance(flags, str) else flags))
    text = _preprocessed(toolchain, path, flags)
    content = repr((LINE_MARKER.sub("", text), function, flags)).encode()
    stem = re.sub(r"\W", "_", function, flags=re.ASCII)
    symbol = f"docc_{stem}_{hashlib.sha256(content).hexdigest()[:16]}"

    def fill(folder: Path) -> None:
        _compile(toolchain, path, "-fsyntax-only", *flags, "-x", "c", path)
        found = read_function(text, function, str(path))
        source, library = folder / "unit.c", folder / "kernel.so"
        source.write_text("\n".join(_unit(text, function, found, symbol)) + "\n", "utf-8")
        linking = ("-shared", "-Wl,--no-undefined", "-o", library, "-lm")
        _compile(toolchain, path, *flags, source, *linking)
        (folder / "function.json").write_text(json.dumps(asdict(found)), "utf-8")

    files, _ = cached(digest(text, symbol, repr((toolchain.command, toolchain.macros()))), fill)
    found = json.loads(files["function.json"])
    parameters = [parameter_of(Declaration(**declared)) for declared in found["parameters"]]
    signature = Signature(parameters, shapes or {}, found["place"])
    return Kernel(function, signature, symbol, files["unit.c"].decode(), flags, files["kernel.so"])


def _preprocessed(toolchain: Toolchain, path: Path, flags: Sequence[str]) -> str:
    """All that the function depends on, with markers that keep the files and lines."""
    with tempfile.TemporaryDirectory(prefix="docc-") as folder:
        output = Path(folder, "kernel.i")
        _compile(toolchain, path, "-E", *flags, "-x", "c", path, "-o", output)
        text = output.read_bytes().decode(errors="surrogateescape")
    # Bytes that are not UTF-8 can only be left in literals, where an escape means the same.
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\{ord(byte[0]) & 0xFF:o}", text)


def _compile(toolchain: Toolchain, path: Path, *arguments: str | Path) -> None:
    command = [*toolchain.command, "-w", *map(str, arguments)]
    done = processes.run(command, "Set DOCC_CC to a C compiler.")
    if done.returncode:
        said = "\n".join(done.stderr.splitlines()[:40])
        raise CompilerError(f"cannot compile the kernel in {path}:\n{said}")


def _unit(text: str, name: str, function: Function, symbol: str) -> Iterator[str]:
    # One library may get several kernels from one file, or two files that each have a `helper`.
    # A name that an attribute also has stays, since renaming that would switch it off.
    attributes = set(re.findall(r"\w+", " ".join(re.findall(r"__attribute__[^;{]*?\)\s*\)", text))))
    yield from (f"#define {own} {symbol}_{own}" for own in function.public if own not in attributes)
    yield text
    yield '# 1 "<docc>"'
    # libclang takes a type that only the real compiler knows for int.
    doubt = json.dumps(f"docc cannot read the parameters at {function.place}")
    yield f"_Static_assert(__builtin_types_compatible_p(__typeof__({name}), {function.type}),"
    yield f"               {doubt});"

    parameters = [parameter_of(declared) for declared in function.parameters]
    slots = sorted(parameters, key=lambda parameter: parameter.role == "output")
    arguments = []
    yield f'__attribute__((visibility("default"))) int {symbol}(void **docc_buffers) {{'
    for parameter in parameters:
        value = f"docc_buffers[{slots.index(parameter)}]"
        if parameter.role == "number":
            value = f"*({'double' if parameter.dtype.is_float else 'long long'} *){value}"
            if not parameter.dtype.is_float:
                # A size that its parameter cannot hold is DOCC_OUT_OF_RANGE.
                negative = f" || {value} < 0" * (parameter.dtype.kind == "uint")
                yield f"  if (({parameter.element}){value} != {value}{negative}) return 1;"
            value = f"({parameter.element}){value}"
        arguments.append(value)
    yield f"  {name}({', '.join(arguments)});"
    yield "  return 0;"
    yield "}"
