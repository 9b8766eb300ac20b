"""The threads that run compilers."""

import subprocess
import sys
import threading

import pytest

from docc.compiler import processes

# Python handles a signal when a function starts and when a built-in one returns.
EVERY_MOMENT = """
import faulthandler, itertools, sys
from docc.compiler import processes

def work(item):
    working.add(item)
    try:
        return processes.run(["echo", item], "").stdout
    finally:
        working.remove(item)

def interrupt(frame, event, argument):
    if event in ("call", "c_return") and next(events) == moment:
        raise KeyboardInterrupt

processes.available_cpus = lambda: 2
for moment in itertools.count():
    faulthandler.dump_traceback_later(60, exit=True)
    events, working = itertools.count(), set()
    try:
        sys.setprofile(interrupt)
        results = processes.in_parallel(work, "abc"), work("d")
        sys.setprofile(None)
    except KeyboardInterrupt:
        assert working <= {"d"}, moment
    else:
        if next(events) <= moment:
            break
assert results == (["a\\n", "b\\n", "c\\n"], "d\\n") and moment > 30
"""


def test_ctrl_c_at_any_moment_leaves_no_thread_working_or_stuck():
    subprocess.run([sys.executable, "-c", EVERY_MOMENT], check=True)


def test_work_is_shared_among_the_cpus_and_keeps_its_order(monkeypatch):
    monkeypatch.setattr(processes, "available_cpus", lambda: 3)
    together = threading.Barrier(3, timeout=60)

    def work(item):
        together.wait()
        return item, threading.get_ident()

    items, threads = zip(*processes.in_parallel(work, range(6)), strict=True)
    assert items == tuple(range(6)) and len(set(threads)) == 3


def test_an_error_reaches_the_caller_and_ends_the_waiting_work(monkeypatch):
    monkeypatch.setattr(processes, "available_cpus", lambda: 1)
    begun = []

    def work(item):
        begun.append(item)
        return processes.run(["sleep", "120"], "") if item else 1 / item

    with pytest.raises(ZeroDivisionError):
        processes.in_parallel(work, range(4))
    assert begun in ([0], [0, 1])
