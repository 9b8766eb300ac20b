"""Finds and runs the C compiler, which every target needs for its host code at least."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from docc.codegen import INCLUDE
from docc.compiler import processes
from docc.compiler.cache import cached, lookup
from docc.compiler.keys import digest
from docc.errors import CompilerError
from docc.runtime.cpus import available_cpus

_PREFERENCE = ("clang", *(f"clang-{version}" for version in range(24, 13, -1)), "gcc", "cc")
_HOW_TO_GET_ONE = (
    "Install Clang or GCC (such as `apt install clang`), or set DOCC_CC to a compiler."
)

_FLAGS = ("-std=gnu11", "-fPIC", "-fvisibility=hidden", "-w", f"-I{INCLUDE}")
_MEANING = ("-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
"""What `docc_math.h` assumes. None of these changes a result, as -ffast-math would."""


@dataclass(frozen=True)
class Unit:
    """One file of C, with the flags that it needs."""

    text: str
    flags: tuple[str, ...]
    is_common: bool = False
    """Whether it reads only docc's own files, and so many libraries have it that it is cached."""


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]

    @staticmethod
    def find() -> Toolchain:
        """The compiler that `DOCC_CC` names, else Clang, else GCC."""
        if chosen := os.environ.get("DOCC_CC", "").strip():
            program, *flags = [chosen] if shutil.which(chosen) else shlex.split(chosen)
            if found := shutil.which(program):
                return Toolchain((found, *flags))
            raise CompilerError(
                f"DOCC_CC names {program!r}, which is no program. {_HOW_TO_GET_ONE}"
            )
        for found in filter(None, map(shutil.which, _PREFERENCE)):
            return Toolchain((found,))
        raise CompilerError(f"docc needs a C compiler, and found none on PATH. {_HOW_TO_GET_ONE}")

    def describe(self) -> str:
        return f"{self.command[0]} {self.macros()['__VERSION__']}"

    def macros(self, *flags: str) -> dict[str, str]:
        """The predefined macros, which tell the compiler's version and the CPU's features."""
        return _macros(self, flags)

    def build(self, units: Sequence[Unit], library: Path, link_flags: Sequence[str] = ()) -> None:
        """Compile the units at the same time, and link them into a shared library."""
        with self.building(library, link_flags) as start:
            for unit in units:
                start(unit)

    @contextmanager
    def building(
        self, library: Path, link_flags: Sequence[str] = ()
    ) -> Iterator[Callable[[Unit], None]]:
        """As `build`, for units that come one by one. Gives a function that starts on one."""
        folder = library.parent
        objects: list[Path] = []
        jobs: list[tuple[Callable[[], None], Path, str | None]] = []

        def start(unit: Unit) -> None:
            objects.append(made := folder / f"unit{len(objects)}.o")
            key = f"object-{digest(repr((self, self.macros(), unit)))}" if unit.is_common else None
            if key and (files := lookup(key)):
                made.write_bytes(files["unit.o"])
            else:
                jobs.append((workers.start(partial(self._compile, unit, made)), made, key))

        def keep(made: Path, draft: Path) -> None:
            shutil.copyfile(made, draft / "unit.o")

        # The workers leave the cache to this thread. While it runs Python, each of their system
        # calls costs them a wait for the interpreter's lock.
        with processes.Workers(available_cpus()) as workers:
            yield start
            for wait, made, key in jobs:
                wait()
                if key:
                    cached(key, partial(keep, made))
        self._run("-shared", *objects, "-o", library, *link_flags, "-lm", scratch=folder)
        for file in objects:
            file.unlink()

    def _compile(self, unit: Unit, made: Path) -> None:
        (source := made.with_suffix(".c")).write_text(unit.text, "utf-8", "surrogateescape")
        flags = (*_FLAGS, *_MEANING, *unit.flags)
        self._run(*flags, "-x", "c", "-c", source, "-o", made, scratch=made.parent)
        source.unlink()

    def _run(self, *arguments: str | Path, scratch: Path | None = None) -> str:
        command = [*self.command, *map(str, arguments)]
        done = processes.run(command, _HOW_TO_GET_ONE, scratch)
        if done.returncode:
            said = "\n".join(done.stderr.splitlines()[:20])
            raise CompilerError(
                f"the C compiler failed with status {done.returncode}:\n{shlex.join(command)}\n"
                f"{said}\nCheck that this compiler works, or set DOCC_CC to another. If it objects "
                "to the generated code, that is a fault in docc: please report it."
            )
        return done.stdout


@cache
def _macros(toolchain: Toolchain, flags: tuple[str, ...]) -> dict[str, str]:
    lines = toolchain._run(*flags, "-x", "c", "-dM", "-E", os.devnull).splitlines()
    defined = (line.removeprefix("#define ").partition(" ") for line in sorted(lines))
    return {name: value for name, _, value in defined}
