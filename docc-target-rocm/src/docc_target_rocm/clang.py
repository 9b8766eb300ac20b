"""Compiles HIP to a code object with Clang and LLD alone: no header or library of ROCm is used."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from docc.compiler import processes
from docc.errors import CompilerError

_NAMES = ("amdclang", *(f"clang-{version}" for version in range(24, 16, -1)), "clang")
_HOW_TO_GET_ONE = (
    "Install Clang and LLD 17 or later (such as `apt install clang-19 lld-19`), "
    "or set DOCC_HIP_CC to such a Clang."
)
_DEVICE_ONLY = (
    "-x",
    "hip",
    "--cuda-device-only",
    "--no-gpu-bundle-output",
    "-nogpulib",
    "-nogpuinc",
)
_MEANING = ("-std=c++17", "-O3", "-w", "-fwrapv", "-ffp-contract=off", "-fno-math-errno")
_CODE_OBJECT = "-mcode-object-version=5"
"""Newer Clangs default to a format that only the newest runtimes load."""


def find() -> str:
    chosen = os.environ.get("DOCC_HIP_CC", "").strip()
    for found in filter(None, map(shutil.which, [chosen] if chosen else _NAMES)):
        return found
    raise CompilerError(f"the target rocm found no {chosen or 'Clang'}. {_HOW_TO_GET_ONE}")


@cache
def version(clang: str) -> str:
    return _run([clang, "--version"]).stdout.splitlines()[0]


def compile_code_object(
    clang: str, source: str, arch: str, folders: Sequence[Path], extra: Sequence[str] = ()
) -> tuple[bytes, str]:
    """The machine code, and what the compiler had to say."""
    with tempfile.TemporaryDirectory(prefix="docc-") as folder:
        file, output = Path(folder, "kernels.hip"), Path(folder, "kernels.hsaco")
        file.write_text(source, "utf-8")
        flags = [f"--offload-arch={arch}", _CODE_OBJECT, *_MEANING, *extra]
        flags += [f"-I{include}" for include in folders]
        done = _run([clang, *_DEVICE_ONLY, *flags, str(file), "-o", str(output)], Path(folder))
        return output.read_bytes(), done.stderr


def _run(command: list[str], scratch: Path | None = None) -> subprocess.CompletedProcess[str]:
    done = processes.run(command, _HOW_TO_GET_ONE, scratch)
    if done.returncode:
        said = "\n".join(done.stderr.splitlines()[:20])
        raise CompilerError(f"Clang failed:\n{shlex.join(command)}\n{said}\n{_HOW_TO_GET_ONE}")
    return done
