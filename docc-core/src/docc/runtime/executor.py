"""Runs an exported model from Python."""

from __future__ import annotations

import importlib
import os
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from docc.errors import FormatError, InputError, OptionError
from docc.runtime import abi
from docc.runtime.entries import Caller, Described, position_of, present, quoted
from docc.runtime.instance import Instance, Params
from docc.runtime.manifest import WEIGHTS, Bundle, entries_of, spec_text
from docc.runtime.sessions import Entry, Session
from docc.runtime.tensors import Array, Tensor, numpy_dtype
from docc.runtime.timing import BenchmarkResult, Schedule

_OUTPUT_TYPES = ("numpy", "dlpack", "torch")
_first_use = threading.Lock()
os.register_at_fork(
    before=_first_use.acquire, after_in_parent=_first_use.release, after_in_child=_first_use.release
)


class GraphExecutor(Described):
    """An exported model on one device. Loading a model runs its native code.

    Any number of threads may call it, and `load_params`, at once. The other methods that run it
    share one set of inputs and outputs, and are for one thread at a time. All of them use a session
    of the executor's own, so calls of a model with state take turns.
    """

    _loaded: Instance | None

    def __init__(self, module_path: str | os.PathLike[str], device: str = "cpu") -> None:
        """`module_path` is an exported folder, or one library in it."""
        path = Path(module_path)
        is_library = path.is_file() or (path.suffix == ".so" and not path.exists())
        folder, only = (path.parent, path.name) if is_library else (path, None)
        bundle = Bundle.read(folder)
        if only is not None and only not in bundle.libraries:
            raise FormatError(
                f"expected the folder {folder} or one of its libraries "
                f"({quoted([*bundle.libraries])}), but got {path}"
            )
        self._start(bundle, str(device), {}, only)
        self._loaded = self._instance_on(self._device, only, folder / WEIGHTS, {})

    def _start(
        self, bundle: Bundle, device: str, params: Mapping[str, Array], only: str | None = None
    ) -> None:
        self._bundle, self._device, self._only = bundle, device, only
        self._waiting, self._waiting_state = params, dict[int, Array]()
        self._loaded = None
        self._output_type = "numpy"
        self._callers = [Caller(*each) for each in enumerate(entries_of(bundle.manifest))]
        self._caller = self._callers[0]
        self._inputs: Sequence[Tensor | Array | None] = [None] * self.input_count
        self._outputs: Sequence[Tensor | Array] | None = None

    def _load(self) -> Instance:
        """The model on its device. One that was built or unpickled gets there when first used."""
        if self._loaded is None:
            with _first_use:
                if self._loaded is None:
                    waiting = self._waiting, self._waiting_state
                    self._loaded = self._instance_on(self._device, self._only, *waiting)
                    self._waiting, self._waiting_state = {}, {}
        return self._loaded

    def _instance_on(
        self, device: str, only: str | None, params: Params, state: Mapping[int, Array]
    ) -> Instance:
        tables = abi.find_tables(self._bundle, device, only)
        instance = Instance.create(tables, self._bundle.manifest, device)
        instance.load_params(params)
        instance.set_state(state)
        return instance

    @property
    def output_type(self) -> str:
        return self._output_type

    def set_output_type(self, output_type: str) -> None:
        """With "dlpack" or "torch", outputs stay on the model's device. "numpy" is the default."""
        if output_type not in _OUTPUT_TYPES:
            raise OptionError(f"expected one of {_OUTPUT_TYPES}, but got {output_type!r}")
        if output_type == "torch":
            try:
                importlib.import_module("torch")
            except ImportError:
                raise OptionError('the output type "torch" needs PyTorch installed') from None
        self._output_type = output_type

    # Sessions

    @property
    def entry_names(self) -> list[str]:
        return [caller.name for caller in self._callers]

    def session(self) -> Session:
        """Fresh state, on this model's weights and device, with its present output type."""
        return Session(self._load().another(copies_state=False), self._callers, self._output_type)

    def entry(self, name: str) -> Entry:
        """One of the model's methods, in the executor's own session."""
        return Session(self._load(), self._callers, self._output_type).entry(name)

    def reset(self) -> None:
        """Give the executor's own session the state that a new one has."""
        self._load().reset()

    def seed(self, seed: int) -> None:
        """For the random numbers of the executor's own session."""
        self._load().seed(seed)

    # Running

    def __call__(self, /, *inputs: Any, **named: Any) -> list[Any]:
        """`infer`, and then `get_outputs`."""
        instance = self._loaded or self._load()
        self._inputs, outputs = self._caller.call(instance, inputs, named)
        self._outputs = outputs
        return present(instance, outputs, self._output_type)

    def infer(self, /, *inputs: Any, **named: Any) -> None:
        """Run on all of the inputs: NumPy arrays, or anything with DLPack."""
        self._inputs, self._outputs = self._caller.call(self._load(), inputs, named)

    def set_input(self, name: str | int | None = None, value: Any = None, /, **named: Any) -> None:
        """Keep inputs for `run`, by name or by position. Those on the host are copied."""
        if isinstance(named.get("name"), str):  # No input's value is text.
            name, value = named.pop("name"), named.pop("value", None)
        if not isinstance(name, str | None):
            self._caller.allow_positions()
        instance, inputs = self._load(), list(self._inputs)
        for key, given in [*([] if name is None else [(name, value)]), *named.items()]:
            position = position_of("input", self.input_names, key)
            tensor = self._caller.input(instance, position, given)
            instance.check_input(position, tensor)
            inputs[position] = tensor.memory.copy() if tensor.device == "cpu" else tensor
        self._inputs = inputs

    def run(self, /, **inputs: Any) -> None:
        """Run on these inputs, and for the others on those that were given last."""
        self.set_input(**inputs)
        given = dict(zip(self.input_names, self._inputs, strict=True))
        if missing := [name for name, value in given.items() if value is None]:
            raise InputError(f"expected a value for {quoted(missing)}, but none was set")
        _, self._outputs = self._caller.call(self._load(), (), given)

    def get_outputs(self) -> list[Any]:
        """The last run's outputs. Later runs leave them as they are."""
        return present(self._load(), self._last_outputs(), self._output_type)

    def get_output(self, index_or_name: int | str, out: Any = None) -> Any:
        """One of the last run's outputs. With `out`, an array on the host, it is copied there."""
        position = position_of("output", self.output_names, index_or_name)
        output = _as_tensor(self._last_outputs()[position])
        if out is None:
            return present(self._load(), [output], self._output_type)[0]
        expected = spec_text({"dtype": output.dtype, "shape": output.shape})
        target = self._load().view(out, "out", expected)
        if (target.dtype, target.shape, target.device) != (output.dtype, output.shape, "cpu"):
            raise InputError(f"out: expected {expected} on cpu, but got {target}")
        if not hasattr(out, "__dlpack__") or not target.memory.flags.writeable:
            raise InputError(
                f"out: expected a writable array, but this {type(out).__name__} is not"
            )
        target.memory[...] = self._load().on_host(output)
        return out

    def _last_outputs(self) -> Sequence[Tensor | Array]:
        if self._outputs is None:
            raise InputError("there are no outputs yet: call infer() or run() first")
        return self._outputs

    def benchmark(
        self,
        repeat: int = 5,
        number: int = 5,
        min_repeat_ms: float | None = None,
        limit_zero_time_iterations: int = 100,
        end_to_end: bool = False,
        cooldown_interval_ms: float = 0,
        repeats_to_cooldown: int = 1,
        return_ms: bool = True,
    ) -> BenchmarkResult:
        """Time the model on the inputs given last, or else on zeros of the examples' shapes.

        Each of `repeat` results is the mean of `number` calls, and `number` grows until a repeat
        lasts `min_repeat_ms`. A repeat that reads zero is tried again, at most
        `limit_zero_time_iterations` times. It sleeps `cooldown_interval_ms` after every
        `repeats_to_cooldown` repeats. The time is the device's own, unless `end_to_end` asks for
        that of whole calls from host memory to host memory. The state stays as it is.
        """
        schedule = Schedule(
            repeat,
            number,
            min_repeat_ms or 0,
            limit_zero_time_iterations,
            cooldown_interval_ms,
            repeats_to_cooldown,
        )
        instance = self._load()
        inputs = [
            _as_tensor(
                np.full(spec["example_shape"], 0, numpy_dtype(spec["dtype"])) if x is None else x
            )
            for x, spec in zip(self._inputs, self._caller.inputs, strict=True)
        ]
        if end_to_end:
            timer = partial(
                _whole_calls, self._caller, instance, [Tensor(instance.on_host(x)) for x in inputs]
            )
        else:
            timer = partial(instance.time, instance.uploaded(inputs))
        scale, unit = (1000, "ms") if return_ms else (1, "s")
        return BenchmarkResult(tuple(scale * seconds for seconds in schedule.measure(timer)), unit)

    # Weights and devices

    @property
    def params(self) -> dict[str, Array]:
        """The current weights by name, read-only."""
        with _first_use:
            return dict(self._waiting) if self._loaded is None else self._loaded.params()

    def load_params(self, params: Params) -> None:
        """Replace all weights by a dict, or by the path or the bytes of a safetensors file.

        After an error the old weights remain. Calls in progress finish with the old ones.
        """
        self._load().load_params(params)

    @property
    def threads(self) -> int:
        """How many threads one call may use."""
        return self._load().threads()

    @threads.setter
    def threads(self, count: int) -> None:
        if not isinstance(count, int) or not 0 < count < 2**31:
            raise OptionError(f"threads must be a positive integer, not {count!r}")
        self._load().threads(count)

    @property
    def device(self) -> str:
        return self._device if self._loaded is None else self._loaded.device

    def to(self, device: str) -> Self:
        """Move the model, its current weights and its own session. Other sessions stay.

        The last inputs and outputs go to the host.
        """
        device, old = str(device), self._loaded
        if self.device in (device, f"{device}:0"):
            return self
        only = self._only if device.partition(":")[0] == self.device.partition(":")[0] else None
        new = self._instance_on(device, only, self.params, self._state())
        if old is not None:
            self._inputs = [old.on_host(x) if isinstance(x, Tensor) else x for x in self._inputs]
            self._outputs = self._outputs and present(old, self._outputs, "numpy")
        self._loaded, self._only, self._waiting, self._waiting_state = new, only, {}, {}
        return self

    def _state(self) -> Mapping[int, Array]:
        with _first_use:
            return self._waiting_state if self._loaded is None else self._loaded.state()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the code, the weights and the state, so it needs no folder."""
        made_anew = {"_loaded", "_callers", "_caller", "_inputs", "_outputs"}
        current = {"_device": self.device, "_waiting": self.params, "_waiting_state": self._state()}
        return {key: x for key, x in vars(self).items() if key not in made_anew} | current

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(state["_bundle"], state["_device"], state["_waiting"])
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.device}: {self._caller}>"


def _whole_calls(caller: Caller, session: Instance, inputs: Sequence[Tensor], calls: int) -> float:
    instance = session.another(copies_state=True)
    named = {spec["name"]: x.memory for spec, x in zip(caller.inputs, inputs, strict=True)}
    started = time.perf_counter()
    for _ in range(calls):
        present(instance, caller.call(instance, (), named)[1], "numpy")
    return time.perf_counter() - started


def _as_tensor(value: Tensor | Array) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(value)
