"""Runs compilers, several at once, so that none outlives an error or a Ctrl-C."""

from __future__ import annotations

import errno
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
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


class _Crew:
    """The processes that the threads of one `workers` have started."""

    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self.dismissed = False

    def dismiss(self) -> None:
        with _starting:
            self.dismissed = True
            for process in self.processes:
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)


_crew: ContextVar[_Crew] = ContextVar("crew")


@contextmanager
def workers() -> Iterator[ThreadPoolExecutor]:
    """A thread for each CPU. Leaving the block stops what they have started with `run`."""
    crew = _Crew()
    with ThreadPoolExecutor(available_cpus(), initializer=_crew.set, initargs=(crew,)) as pool:
        try:
            yield pool
        finally:
            crew.dismiss()
            pool.shutdown(cancel_futures=True)


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map` on `workers`."""
    with workers() as pool:
        jobs = [pool.submit(work, item) for item in items]
        return [result_of(job) for job in jobs]


def result_of(job: Future[R]) -> R:
    """Wait for a worker, and stay open to Ctrl-C.

    A signal does not end a wait if another thread receives it, or if it comes just before.
    """
    while not job.done():
        wait([job], timeout=0.1)
    return job.result()


def run(
    command: Sequence[str], advice: str, scratch: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Wait for a compiler, which keeps its temporary files in `scratch`.

    `advice` is for when it cannot be started. If it fails for want of disk, that is an OSError.
    """
    if threading.current_thread() is threading.main_thread():
        # Ctrl-C could strike this thread once the compiler runs but before its ID is known, and
        # then nothing could stop it. Python interrupts no other thread.
        with workers() as pool:
            return result_of(pool.submit(run, command, advice, scratch))
    crew = _crew.get(_Crew())
    environment = {**os.environ, "LC_ALL": "C", **({"TMPDIR": str(scratch)} if scratch else {})}
    with _starting:
        if crew.dismissed:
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
        crew.processes.append(process)
    with process:
        output, said = (text.decode(errors="replace") for text in process.communicate())
    for code in _DISK_TROUBLES if process.returncode else ():
        if os.strerror(code) in said:
            raise OSError(code, os.strerror(code), scratch and str(scratch))
    return subprocess.CompletedProcess(command, process.returncode, output, said)
