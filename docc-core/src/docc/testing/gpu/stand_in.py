"""Builds the stand-in driver for one architecture.

A target's library is used as it was built. When it loads its device code, the stand-in compiles
the source that lies beside that code for the CPU. The target gives the vendor's side in two files:

    <prefix>_stand_in.c     the driver's functions by their real names, and the matrix instructions
    <prefix>_stand_in.h     the device compiler's keywords and builtins

A third, `<prefix>_runtime_stand_in.c`, may give the runtime library that PyTorch calls.
"""

from __future__ import annotations

import ctypes
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from docc.compiler.cache import cache_folder, cached
from docc.compiler.keys import digest
from docc.compiler.toolchain import Unit
from docc.gpu import GpuTarget

_INCLUDE = Path(__file__).with_name("include")
_LIBRARY = "stand_in.so"
# The thread sanitizer's instrumentation, without its runtime, calls the stand-in at each access.
_KERNEL_FLAGS = ("-x", "c++", "-std=gnu++17", "-O1", "-w", "-fPIC", "-fsanitize=thread")
_MEANING = ("-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-exceptions")


class Panel(ctypes.Structure):
    """What the stand-in has counted, and its switches. `docc_emulator.h` describes each."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("calls", "launches", "graph_launches", "graphs", "node_changes", "captures"),
            *("other_launches", "waits", "matrix_products", "bank_conflicts", "bytes_in"),
            *("bytes_out", "allocations", "failing_call", "counts_conflicts", "has_wrong_matrices"),
        )
    )


class StandIn:
    """Two GPUs of the target's architecture.

    Given the folders of the vendor's headers, it stands in for their runtime library too. A process
    that starts with its `environment` can then move PyTorch's tensors to those GPUs.
    """

    def __init__(self, target: GpuTarget, runtime_headers: Sequence[Path] = ()) -> None:
        self.target, self._headers = target, runtime_headers
        files = sorted(x for folder in (_INCLUDE, *target.vendor.folders) for x in folder.iterdir())
        sources = (file.read_text("utf-8") for file in files)
        settings = repr((target.toolchain, runtime_headers))
        key = digest("stand-in", target.name, target.gpu.name, settings, *sources)
        cached(key, self._build)
        # By its path: libraries open the driver by name, and it keeps its kernels beside itself.
        self.library = cache_folder() / key / _LIBRARY
        self._loaded = ctypes.CDLL(str(self.library))
        self.panel = Panel.in_dll(self._loaded, "docc_panel")

    @property
    def environment(self) -> dict[str, str]:
        """Makes a process take the stand-in for the driver."""
        preloaded = ["LD_PRELOAD"] if self._headers else []
        return dict.fromkeys([self.target.vendor.variable, *preloaded], str(self.library))

    @contextmanager
    def installed(self) -> Iterator[StandIn]:
        """For this process and its children. A library keeps the driver that it has opened."""
        self.reset()
        try:
            with mock.patch.dict(os.environ, self.environment):
                yield self
        finally:
            self.reset()

    def reset(self) -> None:
        """Clear the panel, and mend the devices if a kernel has failed."""
        self._loaded.docc_reset_stand_in()

    def _build(self, folder: Path) -> None:
        target, vendor = self.target, self.target.vendor
        settings = [f"-I{include}" for include in (_INCLUDE, *vendor.folders)]
        settings += [f"-DDOCC_WARP={target.gpu.warp}", f'-DDOCC_ARCHITECTURE="{target.gpu.name}"']
        parts = [f"docc_{name}" for name in ("memory", "threads", "modules", "queues", "streams")]
        parts.append(f"{vendor.prefix}_stand_in")
        linking = ["-ldl", "-lpthread"]
        if self._headers:
            parts.append(f"{vendor.prefix}_runtime_stand_in")
            # PyTorch asks for the driver by its name, and then gets the one that is loaded.
            linking.append(f"-Wl,-soname,{vendor.libraries[0]}")
        text = "".join(f'#include "{part}.c"\n' for part in parts)
        # Checked jumps refuse to go from one stack to another.
        flags = ("-O2", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", "-fcf-protection=none", *settings)
        headers = (f"-I{include}" for include in self._headers)
        target.toolchain.build([Unit(text, (*flags, *headers))], folder / _LIBRARY, linking)

        compiler = shlex.join(target.toolchain.command)
        flags = (*_KERNEL_FLAGS, *_MEANING, *settings, "-include", f"{vendor.prefix}_stand_in.h")
        script = [
            "set -e",
            f'{compiler} {shlex.join(flags)} -c "$1.cpp" -o "$1.o"',
            f'{compiler} -shared "$1.o" "$(dirname "$0")/{_LIBRARY}" -lm -o "$1.so"',
            'rm "$1.o"',
            'mv "$1.cpp" "$2.cpp"',
            'mv "$1.so" "$2.so"',
        ]
        (folder / "compile.sh").write_text("\n".join(script) + "\n", "utf-8")
