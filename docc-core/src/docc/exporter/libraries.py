"""Builds a model's libraries: for each target its kernels, the runtime and the model's tables."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import docc.runtime
from docc.compiler import Compiled, Options, compile_sdfg
from docc.compiler.toolchain import Unit
from docc.errors import OptionError
from docc.exporter.interface import Interface
from docc.exporter.tables import write_tables
from docc.plugins import Target
from docc.runtime.manifest import FORMAT_VERSION, Bundle
from docc.runtime.signature import Signature

HEADERS = Path(docc.runtime.__file__).with_name("include")
NATIVE = HEADERS.with_name("native")

_PARTS = ("tensors.c", "memory.c", "threads.c", "safetensors.c", "weights.c", "module.c")
_FLAGS = ("-O0", f"-I{HEADERS}", f"-I{NATIVE}")
"""The runtime does next to nothing in a call, so optimising it would only slow each build."""


@dataclass(frozen=True)
class Runtime:
    """The C that makes a library usable through docc.h."""

    interface: Interface
    model_id: str
    on_host: bool

    def fingerprint(self) -> str:
        files = [*NATIVE.glob("*.[ch]"), HEADERS / "docc.h", *Path(__file__).parent.glob("*.py")]
        return "\0".join([self.model_id, *(file.read_text("utf-8") for file in sorted(files))])

    def units(self, signature: Signature) -> Sequence[Unit]:
        tables = write_tables(self.interface, self.model_id, signature)
        parts = (*_PARTS, "host_device.c") if self.on_host else _PARTS
        includes = "".join(f'#include "{part}"\n' for part in parts)
        return [Unit(f'#include "runtime.h"\n{tables}{includes}', _FLAGS)]


def compile_bundle(
    interface: Interface, targets: Sequence[Target], options: Options | None = None
) -> tuple[Bundle, list[Compiled]]:
    """Loaders prefer the earlier of two targets for one device."""
    if not targets:
        raise OptionError("an export needs at least one target")
    description = interface.describe()
    entries, contents, builds = [], {}, []
    uses: Counter[str] = Counter()
    for target in targets:
        runtime = Runtime(interface, description["model_id"], target.device == "cpu")
        builds.append(compile_sdfg(interface.sdfg, target, options, [runtime]))
        stem = re.sub(r"[^A-Za-z0-9_-]", "_", target.name)
        uses[stem] += 1
        file = f"{stem}.so" if uses[stem] == 1 else f"{stem}.{uses[stem]}.so"
        contents[file] = builds[-1].library
        device = "cpu" if runtime.on_host else target.name
        entries.append(
            {"file": file, "device": device, "target": target.name, "built_for": target.describe()}
        )
    manifest = {"format_version": FORMAT_VERSION, "libraries": entries, **description}
    return Bundle(interface.sdfg.name, manifest, contents), builds
