"""The repeats of `GraphExecutor.benchmark`."""

from __future__ import annotations

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from docc.errors import InputError, OptionError, OutOfRangeError

_KEYS = ("median", "mean", "min", "max", "std", "results")

_OVERSHOOT = 1.2
"""Without it, noise would leave every other try just short of the least duration."""


@dataclass(frozen=True)
class BenchmarkResult(Mapping[str, Any]):
    """Each figure is an attribute and a key: `result.median` or `result["median"]`."""

    results: tuple[float, ...]
    """For each repeat, the mean time of one call."""
    unit: str

    @property
    def min(self) -> float:
        return min(self.results)

    @property
    def max(self) -> float:
        return max(self.results)

    @property
    def median(self) -> float:
        return statistics.median(self.results)

    @property
    def mean(self) -> float:
        return statistics.mean(self.results)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.results)

    def __getitem__(self, name: str) -> Any:
        if name not in _KEYS:
            raise KeyError(name)
        return getattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(_KEYS)

    def __len__(self) -> int:
        return len(_KEYS)

    def __str__(self) -> str:
        return ", ".join(f"{name} {self[name]:.4g} {self.unit}" for name in _KEYS[:-1])


@dataclass(frozen=True)
class Schedule:
    repeat: int
    number: int
    min_repeat_ms: float
    limit_zero_time_iterations: int
    cooldown_interval_ms: float
    repeats_to_cooldown: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 1 if name in ("repeat", "number", "repeats_to_cooldown") else 0
            kinds, word = ((int, float), "number") if name.endswith("_ms") else (int, "integer")
            if not isinstance(value, kinds) or not least <= value < 2**62:
                raise OptionError(f"{name} must be a finite {word} from {least} up, not {value!r}")

    def measure(self, seconds_for: Callable[[int], float]) -> list[float]:
        """`seconds_for(n)` makes n calls. One call comes first to warm up, and does not count."""
        seconds_for(1)
        seconds_for = _in_stretches(seconds_for)
        number, least, results = self.number, self.min_repeat_ms / 1000, []
        for done in range(self.repeat):
            if done and done % self.repeats_to_cooldown == 0 and self.cooldown_interval_ms:
                time.sleep(self.cooldown_interval_ms / 1000)
            retries = self.limit_zero_time_iterations
            while True:
                seconds = seconds_for(number)
                if 0 < seconds < least:
                    number = math.ceil(number * least / seconds * _OVERSHOOT)
                elif seconds > 0 or not retries:
                    break
                else:
                    retries -= 1
            results.append(seconds / number)
        return results


def _in_stretches(seconds_for: Callable[[int], float]) -> Callable[[int], float]:
    """State may have room for only so many calls, and each use of `seconds_for` starts it anew."""
    longest = sys.maxsize

    def summed(calls: int) -> float:
        nonlocal longest
        seconds = 0.0
        while count := min(calls, longest):
            try:
                seconds, calls = seconds + seconds_for(count), calls - count
            except (InputError, OutOfRangeError):
                if not (longest := count // 2):
                    raise
        return seconds

    return summed
