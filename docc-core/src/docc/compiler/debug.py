"""What `DOCC_DEBUG` asks for. docs/inspecting.md describes each mode."""

from __future__ import annotations

import itertools
import json
import logging
import os
import re
from pathlib import Path

from docc.compiler.formats import as_dot, as_json
from docc.errors import OptionError
from docc.sdfg import SDFG, verify

_MODES = ("check", "dump", "verify")


def debug_modes() -> set[str]:
    modes = set(os.environ.get("DOCC_DEBUG", "").lower().replace(",", " ").split())
    if unknown := modes.difference(_MODES):
        raise OptionError(
            f"DOCC_DEBUG has {min(unknown)!r}, but takes a comma-separated choice of "
            f"{', '.join(_MODES)}"
        )
    return modes


class Debugger:
    """For one compilation. Dumps go to a folder of its own under `docc-dump/`."""

    def __init__(self, name: str, may_dump: bool = True) -> None:
        self.dumps = may_dump and "dump" in debug_modes()
        self._folder = Path("docc-dump", re.sub(r"[^\w-]", "_", name))
        self._count = itertools.count()

    def after_pass(self, name: str, sdfg: SDFG) -> None:
        if self.dumps:
            stem = f"{next(self._count):02}-" + re.sub(r"\W", "_", name)
            self.dump(f"{stem}.txt", f"{sdfg!r}\n")
            self.dump(f"{stem}.json", json.dumps(as_json(sdfg), indent=1))
            self.dump(f"{stem}.dot", as_dot(sdfg))
        if "verify" in debug_modes():
            verify(sdfg)

    def finish(self, source: str) -> None:
        self.dump("source.c", source)
        logging.getLogger("docc").warning("docc wrote each stage to %s", self._folder.absolute())

    def dump(self, file: str, text: str) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / file).write_text(text, "utf-8")
        except OSError as error:
            raise OptionError(
                f"DOCC_DEBUG=dump cannot write to {self._folder.absolute()}: {error.strerror}"
            ) from None
