"""The state of one user of a model, and the methods that work on it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from docc.errors import InputError
from docc.runtime.entries import Caller, Described, position_of, present
from docc.runtime.instance import Instance


class Entry(Described):
    """One method of a model, in one session. It is called as a `GraphExecutor` is."""

    def __init__(self, instance: Instance, caller: Caller, output_type: str) -> None:
        self._instance, self._caller, self._output_type = instance, caller, output_type

    def __call__(self, /, *inputs: Any, **named: Any) -> list[Any]:
        _, outputs = self._caller.call(self._instance, inputs, named)
        return present(self._instance, outputs, self._output_type)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self._instance.device}: {self._caller}>"

    def __reduce__(self) -> NoReturn:
        raise InputError(
            f"cannot pickle {self}. Pickle the GraphExecutor, which takes its own session along."
        )


class Session(Entry):
    """Calling it calls the model's first entry. It is for one thread at a time.

    A call that raises leaves the state as it was.
    """

    def __init__(self, instance: Instance, callers: Sequence[Caller], output_type: str) -> None:
        super().__init__(instance, callers[0], output_type)
        self._callers = callers

    def entry(self, name: str) -> Entry:
        position = position_of("entry", [caller.name for caller in self._callers], name)
        return Entry(self._instance, self._callers[position], self._output_type)

    def reset(self) -> None:
        """Go back to the state that a new session has."""
        self._instance.reset()

    def seed(self, seed: int) -> None:
        """Equal seeds give equal random numbers from here on. A new session has the seed 0."""
        self._instance.seed(seed)

    def copy(self) -> Session:
        """A session that goes on from this one's state."""
        return Session(self._instance.another(copies_state=True), self._callers, self._output_type)

    __copy__ = copy

    def __deepcopy__(self, _: object) -> Session:
        return self.copy()
