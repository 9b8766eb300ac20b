"""A line on the terminal that tells what a long compilation is doing."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_PATIENCE = 2.0
"""Seconds. A compilation that is over sooner shows nothing."""
_TICK = 0.2


class _Line:
    """Drawn by a thread of its own, so that its clock runs on while the C compiler works."""

    def __init__(self, title: str) -> None:
        self.title, self.stage = title, ""
        self._started, self._over = time.monotonic(), threading.Event()
        self._thread = threading.Thread(target=self._draw, name="docc progress", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._over.set()
        self._thread.join()

    def _draw(self) -> None:
        # Debug messages tell more, and would run into the line.
        if self._over.wait(_PATIENCE) or logging.getLogger("docc").isEnabledFor(logging.DEBUG):
            return
        from tqdm import tqdm

        class Bar(tqdm):  # type: ignore[misc]
            monitor_interval = 0

        # tqdm's own lock would fix multiprocessing's start method, which the program may yet set.
        Bar.set_lock(threading.RLock())
        with Bar(bar_format="{desc}", leave=False, disable=None) as bar:
            while not (bar.disable or self._over.is_set()):
                seconds = time.monotonic() - self._started
                bar.set_description_str(f"docc: {self.title}, {seconds:.0f} s: {self.stage}")
                self._over.wait(_TICK)


_line: ContextVar[_Line | None] = ContextVar("line", default=None)


@contextmanager
def progress(title: str, first_stage: str) -> Iterator[None]:
    """Inside another such block, this goes on with that block's line, and then ends it."""
    line = _line.get() or _Line(title)
    line.stage = first_stage
    token = _line.set(line)
    try:
        yield
    finally:
        _line.reset(token)
        line.close()


def stage(text: str) -> None:
    if (line := _line.get()) is not None:
        line.stage = text
