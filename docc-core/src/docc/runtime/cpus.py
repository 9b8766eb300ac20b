"""How many threads are worth starting."""

from __future__ import annotations

import os
import re
import sys


def available_cpus() -> int:
    """What the affinity mask and the container's quota allow, and at most `OMP_NUM_THREADS`."""
    return min(_usable(), _asked() or sys.maxsize)


def thread_limit() -> int:
    """The most threads for a call whose count comes from a library that is blind to quotas.

    `OMP_NUM_THREADS` lifts the limit. The affinity mask sets none, since OpenMP narrows that of
    the main thread to one core when it is told to bind its threads.
    """
    if _asked() or (usable := _usable()) >= len(os.sched_getaffinity(0)):
        return sys.maxsize
    return usable


def _asked() -> int:
    """Zero if nothing is. The variable may go on with counts for nested regions."""
    first = re.match(r"\s*([0-9]{1,9})\s*(,|$)", os.environ.get("OMP_NUM_THREADS", ""))
    return int(first[1]) if first else 0


def _usable() -> int:
    from loky import cpu_count

    return int(cpu_count())
