"""Runs compilers, several at once, so that none outlives an error or a Ctrl-C."""

from __future__ import annotations

import _thread
import errno
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TypeVar

from docc.errors import CompilerError
from docc.runtime.cpus import available_cpus

T = TypeVar("T")
R = TypeVar("R")

_DISK_TROUBLES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)

# A fork at the moment that a process starts would keep its pipes open, and us waiting on them.
_starting = threading.RLock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


class Workers:
    """Up to `most` threads. Leaving the block stops what they have started with `run`.

    Ctrl-C can strike the thread that hands out the work while it holds a lock. `ThreadPoolExecutor`
    takes its locks in Python, and then hangs. So this uses only locks and queues that are built in.
    """

    def __init__(self, most: int) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self.dismissed = False
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._busy: list[threading.Lock] = []
        """One for each thread, which holds it while it works."""
        self._most = most

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        with _starting:
            self.dismissed = True
            for process in self.processes:
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
        self._jobs.put(None)
        for busy in self._busy:
            with busy:
                pass

    def start(self, work: Callable[[], R]) -> Callable[[], R]:
        """Gives a function that waits for the result, and may be called once."""
        outcomes: SimpleQueue[tuple[R] | BaseException] = SimpleQueue()

        def job() -> None:
            try:
                outcomes.put((work(),))
            except BaseException as error:
                outcomes.put(error)

        if len(self._busy) < self._most:
            self._busy.append(busy := threading.Lock())
            _thread.start_new_thread(self._serve, (busy,))
        self._jobs.put(job)
        return partial(_result, outcomes)

    def _serve(self, busy: threading.Lock) -> None:
        _workers.set(self)
        while job := self._jobs.get():
            with busy:
                if not self.dismissed:
                    job()
        self._jobs.put(None)  # For the next thread.


_workers: ContextVar[Workers] = ContextVar("workers")


def _result(outcomes: SimpleQueue[tuple[R] | BaseException]) -> R:
    outcome = None
    # A signal does not end a wait if another thread receives it, or if it comes just before.
    while outcome is None:
        with suppress(Empty):
            outcome = outcomes.get(timeout=0.1)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome[0]


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map` on a worker for each CPU."""
    with Workers(available_cpus()) as workers:
        results = [workers.start(partial(work, item)) for item in items]
        return [result() for result in results]


def run(
    command: Sequence[str], advice: str, scratch: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Wait for a compiler, which keeps its temporary files in `scratch`.

    `advice` is for when it cannot be started. If it fails for want of disk, that is an OSError.
    """
    if (workers := _workers.get(None)) is None:
        # Ctrl-C could strike this thread once the compiler runs but before its ID is known, and
        # then nothing could stop it. Python interrupts no worker.
        with Workers(1) as workers:
            return workers.start(partial(run, command, advice, scratch))()
    environment = {**os.environ, "LC_ALL": "C", **({"TMPDIR": str(scratch)} if scratch else {})}
    with _starting:
        if workers.dismissed:
            raise CancelledError
        try:
            # A group of its own lets one signal reach what it starts in turn: cc1, as and ld.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                process_group=0,
            )
        except OSError as error:
            raise CompilerError(f"cannot run {command[0]}: {error}. {advice}") from None
        workers.processes.append(process)
    with process:
        output, said = (text.decode(errors="replace") for text in process.communicate())
    for code in _DISK_TROUBLES if process.returncode else ():
        if os.strerror(code) in said:
            raise OSError(code, os.strerror(code), scratch and str(scratch))
    return subprocess.CompletedProcess(command, process.returncode, output, said)
