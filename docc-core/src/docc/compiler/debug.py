"""What `DOCC_DEBUG` asks for: a comma-separated choice of "dump" and "verify"."""

from __future__ import annotations

import itertools
import logging
import os
import re
from pathlib import Path

from docc.sdfg import SDFG, verify


def debug_modes() -> list[str]:
    return [mode.strip() for mode in os.environ.get("DOCC_DEBUG", "").split(",")]


class Debugger:
    """For one compilation. Dumps go to a folder of its own under `docc-dump/`."""

    def __init__(self, name: str) -> None:
        self.dumps = "dump" in debug_modes()
        self._folder = Path("docc-dump", re.sub(r"[^\w-]", "_", name))
        self._count = itertools.count()
        if self.dumps:
            logging.getLogger("docc").warning("writing each stage to %s", self._folder.absolute())

    def after_pass(self, name: str, sdfg: SDFG) -> None:
        if self.dumps:
            self.dump(f"{next(self._count):02}-{name}.txt", repr(sdfg))
        if "verify" in debug_modes():
            verify(sdfg)

    def dump(self, file: str, text: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / file).write_text(text, "utf-8")
