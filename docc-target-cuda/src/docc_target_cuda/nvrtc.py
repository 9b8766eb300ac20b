"""Compiles CUDA C++ with NVRTC, which comes as a wheel and needs neither a toolkit nor a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from docc.errors import CompilerError

# Contraction stays off, so that each operator rounds as in PyTorch. Kernels ask for their FMAs.
_OPTIONS = ("--std=c++17", "--fmad=false", "--disable-warnings")


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise CompilerError(
            f"the target cuda needs NVRTC: {error}. "
            "Install cuda-bindings and cuda-toolkit[nvrtc], both for the same CUDA."
        ) from None
    return nvrtc


def _call(name: str, *arguments: object) -> Any:
    status, *results = getattr(_nvrtc(), f"nvrtc{name}")(*arguments)
    if status:
        raise CompilerError(f"NVRTC failed in nvrtc{name}: {status.name}")
    return results[0] if len(results) == 1 else results


def version() -> str:
    return "NVRTC {}.{}".format(*_call("Version"))


def major_version() -> int:
    return int(_call("Version")[0])


def architectures() -> list[str]:
    return [f"sm_{number}" for number in _call("GetSupportedArchs")]


def compile_cubin(
    source: str, arch: str, folders: Sequence[Path], extra: Sequence[str] = ()
) -> tuple[bytes, str]:
    """The machine code, and what the compiler had to say."""
    options = [f"--gpu-architecture={arch}", *_OPTIONS, *extra]
    options += [f"--include-path={folder}" for folder in folders]
    program = _call("CreateProgram", source.encode(), b"docc.cu", 0, [], [])
    try:
        encoded = [option.encode() for option in options]
        (status,) = _nvrtc().nvrtcCompileProgram(program, len(encoded), encoded)
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            said = "\n".join(log.splitlines()[:20])
            raise CompilerError(
                f"{version()} failed with {status.name} for {arch}:\n{said}\n"
                "If it objects to the generated code, that is a fault in docc: please report it."
            )
        return _output(program, "CUBIN"), log
    finally:
        _call("DestroyProgram", program)


def _output(program: object, name: str) -> bytes:
    contents = bytearray(_call(f"Get{name}Size", program))
    _call(f"Get{name}", program, contents)
    return bytes(contents)
