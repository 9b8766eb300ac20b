"""Streams a language model's tokens. The library samples them, as it does for C and C++."""

from __future__ import annotations

import ctypes
import numbers
import secrets
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from docc.errors import FormatError, InputError
from docc.runtime import abi
from docc.runtime.executor import GraphExecutor
from docc.runtime.instance import Instance
from docc.runtime.manifest import Bundle
from docc.runtime.sessions import Session

_LARGEST = 2**63 - 1


class Generator(GraphExecutor):
    """A folder that `export_generator` has written. Any number of threads may generate at once."""

    def _start(self, bundle: Bundle, *arguments: Any, **named: Any) -> None:
        match bundle.manifest.get("generator"):
            case {"max_length": int(max_length), "stop_tokens": [*stop_tokens]}:
                self.max_length: int = max_length
                """How many tokens a session holds."""
                self.stop_tokens: tuple[int, ...] = tuple(stop_tokens)
            case _:
                raise FormatError(
                    f"{bundle.label} is no generator. Export the model with "
                    "docc.pytorch.export_generator, or run it with GraphExecutor."
                )
        super()._start(bundle, *arguments, **named)

    def generate(
        self,
        ids: Any,
        max_new_tokens: int | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        stop_tokens: Sequence[int] | None = None,
        session: Session | None = None,
    ) -> Iterator[int]:
        """Run the prompt `ids`, of shape [n] or [1, n], and give an iterator of what follows it.

        It ends after a stop token, which it gives too, or after `max_new_tokens`. It raises when
        the cache is full. The temperature 0 takes the likeliest token. Above 0, a token is drawn
        from the `top_k` likeliest, and among those from the fewest that hold a share of `top_p`.

        Each call starts afresh, unless it goes on in `session`. That then holds the prompt and
        every token that the iterator has given.
        """
        instance = self._instance_for(session)
        prompt = _tokens(instance, "ids", ids)
        stops = self.stop_tokens if stop_tokens is None else stop_tokens
        stops = _tokens(instance, "stop_tokens", stops)
        if top_p is not None and not 0 < _real("top_p", top_p) <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        sampling = abi.Sampling(
            -1 if max_new_tokens is None else _whole("max_new_tokens", max_new_tokens),
            _real("temperature", temperature),
            0 if top_k is None else _whole("top_k", top_k),
            0 if top_p is None else float(top_p),
            secrets.randbits(64) if seed is None else _whole("seed", seed, 2**64 - 1),
            stops,
            len(stops),
        )
        return _Generation(instance, session is not None, prompt, sampling).tokens()

    def _instance_for(self, session: Session | None) -> Instance:
        if session is None:
            return self._load().another(copies_state=False)
        if not isinstance(session, Session):
            raise InputError(f"session must be a Session, not {type(session).__name__}")
        if session._instance.api.model_id[0] != self._load().api.model_id[0]:
            raise InputError("the session belongs to another model")
        return session._instance


class _Generation:
    def __init__(
        self, instance: Instance, keeps_up: bool, prompt: Any, sampling: abi.Sampling
    ) -> None:
        assert instance.sessions is not None
        self._api, self._instance, self._handle = instance.sessions, instance, ctypes.c_void_p()
        given = instance.handle, keeps_up, prompt, len(prompt), sampling
        # Before the call, since an interrupt arrives only after it.
        weakref.finalize(self, self._api.end_generation, self._handle).atexit = False
        abi.call(self._api.start_generation, *given, self._handle)

    def tokens(self) -> Iterator[int]:
        """Python lets one thread at a time into a generator, and frees `self` when it ends."""
        token = ctypes.c_int64()
        while True:
            abi.call(self._api.next_token, self._handle, token)
            if token.value < 0:
                return
            yield token.value


def _tokens(instance: Instance, name: str, value: Any) -> Any:
    """As an array of C."""
    expected = "integers of shape [n] or [1, n]"
    if isinstance(value, str | bytes):
        raise InputError(f"{name}: expected {expected}, but got text. Tokenize it first.")
    value = list(value) if isinstance(value, Sequence) else value
    tokens = instance.on_host(instance.dense(value, name, expected))
    is_row = tokens.ndim == 1 or (tokens.ndim == 2 and len(tokens) == 1)
    if not is_row or (tokens.size and tokens.dtype.kind not in "iu"):
        raise InputError(f"{name}: expected {expected}, but got {tokens.dtype}{list(tokens.shape)}")
    return (ctypes.c_int64 * tokens.size).from_buffer(tokens.astype(np.int64).ravel().data)


def _whole(name: str, value: Any, most: int = _LARGEST) -> int:
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) <= most:
        raise InputError(f"{name} must be an integer from 0 to {most}, not {value!r}")
    return int(value)


def _real(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise InputError(f"{name} must be a number, not {value!r}")
    return float(value)
