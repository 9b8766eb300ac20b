"""The C that goes into each library beside its kernels: the runtime, and users' own kernels."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import docc.runtime
from docc.compiler.toolchain import Unit
from docc.errors import TargetError
from docc.model import Model
from docc.plugins.target import Target
from docc.sdfg import SDFG, Call, Native

HEADERS = Path(docc.runtime.__file__).with_name("include")
NATIVE = HEADERS.with_name("native")

_FLAGS = (f"-I{HEADERS}", f"-I{NATIVE}")


def runtime_units(tables: str | None, target: Target) -> list[Unit]:
    """`tables` describe the model. Without them the caller must pass all buffers itself."""
    on_host = ("-DDOCC_ON_HOST",) if target.device == "cpu" else ()
    runtime, flags = '#include "runtime.c"\n', ("-O1", *on_host, *_FLAGS)
    if tables is None:
        # What nothing refers to is not compiled, and that is most of it.
        launching = f"#define DOCC_LAUNCH_ONLY\n{runtime}const description docc_model = {{0}};\n"
        return [Unit(launching, flags, is_common=True)]
    return [Unit(runtime, flags, is_common=True), Unit(tables, ("-O0", *_FLAGS))]


def native_units(model: Model, target: Target) -> list[Unit]:
    nodes = (node for entry in model.entries for node in _natives(entry.sdfg))
    units = {node.name: Unit(node.source, node.flags) for node in nodes}
    if units and target.device != "cpu":
        raise TargetError(
            f"a C kernel ({min(units)}) works on the host's memory, but the target "
            f"{target.name!r} keeps tensors on {target.device!r}. Choose a target for the CPU."
        )
    return [*units.values(), Unit('#include "docc_native.c"', ())] if units else []


def _natives(sdfg: SDFG) -> Iterator[Native]:
    for node in sdfg.body:
        if isinstance(node, Native):
            yield node
        elif isinstance(node, Call):
            for inner, _ in node.bindings:
                yield from _natives(inner)
