"""Cases in groups that share a compilation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from docc.plugins import Target

Failures = dict[str, Exception]
"""What went wrong, by the name of the case."""


class Suite(ABC):
    def __init__(self, name: str, names: Iterable[str]) -> None:
        self.name, self.names = name, tuple(names)
        self._known: dict[tuple[type[Target], str], Failures] = {}

    def failures(self, target: Target) -> Failures:
        """The suite runs once for each target, however many of its cases ask."""
        key = type(target), target.fingerprint()
        if key not in self._known:
            self._known[key] = self._run(target, self.names)
        return self._known[key]

    @abstractmethod
    def _run(self, target: Target, names: Sequence[str]) -> Failures: ...


class Checks(Suite):
    """Each case is a function that raises if the target is wrong."""

    def __init__(self, name: str, checks: Mapping[str, Callable[[Target], None]]) -> None:
        super().__init__(name, checks)
        self._checks = checks

    def _run(self, target: Target, names: Sequence[str]) -> Failures:
        failures = {}
        for name in names:
            try:
                self._checks[name](target)
            except Exception as error:
                failures[name] = error
        return failures


@dataclass(frozen=True)
class Case:
    suite: Suite
    name: str

    def check(self, target: Target) -> None:
        """Raise an AssertionError for a wrong result, or whatever the target raised."""
        if error := self.suite.failures(target).get(self.name):
            raise error

    def __str__(self) -> str:
        return f"{self.suite.name}/{self.name}"
