"""Times several contenders in turns, so that a change in the machine's speed meets them all."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

PAUSE = 0.25
"""Seconds. Thread pools spin for up to 0.2 s after a call, and would slow the next contender."""


def interleaved(
    calls: Mapping[str, Callable[[], object]], rounds: int, turn: float = 0.3
) -> dict[str, float]:
    """The median seconds per call. Each turn lasts about `turn` seconds, after one call to warm."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(PAUSE)
            call()
            end = time.perf_counter() + turn
            while (started := time.perf_counter()) < end:
                call()
                samples[name].append(time.perf_counter() - started)
    return {name: statistics.median(times) for name, times in samples.items()}
