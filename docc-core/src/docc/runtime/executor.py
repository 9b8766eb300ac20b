"""Runs an exported model from Python."""

from __future__ import annotations

import importlib
import operator
import os
import threading
import time
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from docc.errors import FormatError, InputError, OptionError
from docc.runtime import abi
from docc.runtime.instance import Instance, Params, spec_text
from docc.runtime.manifest import WEIGHTS, Bundle
from docc.runtime.tensors import Array, Tensor, numpy_dtype
from docc.runtime.timing import BenchmarkResult, Schedule

_OUTPUT_TYPES = ("numpy", "dlpack", "torch")
_first_use = threading.Lock()
os.register_at_fork(
    before=_first_use.acquire, after_in_parent=_first_use.release, after_in_child=_first_use.release
)


class GraphExecutor:
    """An exported model on one device. Loading a model runs its native code.

    Any number of threads may call it, and `load_params`, at once. The other methods that run it
    share one set of inputs and outputs, and are for one thread at a time.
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
                f"({_quoted([*bundle.libraries])}), but got {path}"
            )
        self._start(bundle, str(device), {}, only)
        self._loaded = self._instance_on(self._device, only, folder / WEIGHTS)

    def _start(
        self, bundle: Bundle, device: str, params: Mapping[str, Array], only: str | None = None
    ) -> None:
        self._bundle, self._device, self._only = bundle, device, only
        self._waiting = params
        self._loaded = None
        self._output_type = "numpy"
        self._inputs: list[Tensor | None] = [None] * self.input_count
        self._outputs: list[Tensor] | None = None

    def _load(self) -> Instance:
        """The model on its device. One that was built or unpickled gets there when first used."""
        if self._loaded is None:
            with _first_use:
                if self._loaded is None:
                    self._loaded = self._instance_on(self._device, self._only, self._waiting)
                    self._waiting = {}
        return self._loaded

    def _instance_on(self, device: str, only: str | None, params: Params) -> Instance:
        instance = Instance(abi.find_api(self._bundle, device, only), self._bundle.manifest, device)
        instance.load_params(params)
        return instance

    # What the model takes and gives. A dynamic dimension is a string: its name or its formula.

    def _column(self, table: str, key: str) -> list[Any]:
        return [spec[key] for spec in self._bundle.manifest[table]]

    @cached_property
    def input_count(self) -> int:
        return len(self.input_names)

    @property
    def input_names(self) -> list[str]:
        return self._column("inputs", "name")

    @property
    def input_shapes(self) -> list[tuple[int | str, ...]]:
        return list(map(tuple, self._column("inputs", "shape")))

    @property
    def input_dtypes(self) -> list[str]:
        return self._column("inputs", "dtype")

    @property
    def output_count(self) -> int:
        return len(self.output_names)

    @property
    def output_names(self) -> list[str]:
        return self._column("outputs", "name")

    @property
    def output_shapes(self) -> list[tuple[int | str, ...]]:
        return list(map(tuple, self._column("outputs", "shape")))

    @property
    def output_dtypes(self) -> list[str]:
        return self._column("outputs", "dtype")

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

    # Running

    def __call__(self, /, *inputs: Any, **named: Any) -> list[Any]:
        """`infer`, and then `get_outputs`."""
        return [self._present(output) for output in self._infer(inputs, named)]

    def infer(self, /, *inputs: Any, **named: Any) -> None:
        """Run on all of the inputs: NumPy arrays, or anything with DLPack."""
        self._infer(inputs, named)

    def _infer(self, values: Sequence[Any], named: Mapping[str, Any]) -> list[Tensor]:
        if len(values) + len(named) != self.input_count:
            raise InputError(
                f"expected {self.input_count} input{'s' * (self.input_count != 1)} "
                f"({_quoted(self.input_names)}), but got {len(values) + len(named)}"
            )
        given = dict(enumerate(values))
        for name, value in named.items():
            if (position := _position("input", self.input_names, name)) in given:
                raise InputError(f'input "{name}" is given both by position and by name')
            given[position] = value
        instance = self._load()
        inputs = [instance.input(position, given[position]) for position in range(len(given))]
        outputs = instance.forward(inputs)
        self._inputs, self._outputs = list(inputs), outputs
        return outputs

    def set_input(self, name: str | int | None = None, value: Any = None, /, **named: Any) -> None:
        """Keep inputs for `run`, by name or by position. Those on the host are copied."""
        if isinstance(named.get("name"), str):  # No input's value is text.
            name, value = named.pop("name"), named.pop("value", None)
        instance, inputs = self._load(), list(self._inputs)
        for key, given in [*([] if name is None else [(name, value)]), *named.items()]:
            position = _position("input", self.input_names, key)
            tensor = instance.input(position, given)
            instance.check_input(position, tensor)
            inputs[position] = Tensor(tensor.memory.copy()) if tensor.device == "cpu" else tensor
        self._inputs = inputs

    def run(self, /, **inputs: Any) -> None:
        """Run on these inputs, and for the others on those that were given last."""
        self.set_input(**inputs)
        given = [tensor for tensor in self._inputs if tensor is not None]
        if len(given) < self.input_count:
            missing = [n for n, x in zip(self.input_names, self._inputs, strict=True) if x is None]
            raise InputError(f"expected a value for {_quoted(missing)}, but none was set")
        self._outputs = self._load().forward(given)

    def get_outputs(self) -> list[Any]:
        """The last run's outputs. Later runs leave them as they are."""
        return [self._present(output) for output in self._last_outputs()]

    def get_output(self, index_or_name: int | str, out: Any = None) -> Any:
        """One of the last run's outputs. With `out`, an array on the host, it is copied there."""
        position = _position("output", self.output_names, index_or_name)
        output = self._last_outputs()[position]
        if out is None:
            return self._present(output)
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

    def _last_outputs(self) -> list[Tensor]:
        if self._outputs is None:
            raise InputError("there are no outputs yet: call infer() or run() first")
        return self._outputs

    def _present(self, output: Tensor) -> Any:
        if self._output_type == "numpy":
            return self._load().on_host(output)
        if self._output_type == "torch":
            return importlib.import_module("torch").from_dlpack(output)
        return output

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
        that of whole calls from host memory to host memory.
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
            tensor or Tensor(np.full(spec["example_shape"], 0, numpy_dtype(spec["dtype"])))
            for tensor, spec in zip(self._inputs, self._bundle.manifest["inputs"], strict=True)
        ]
        if end_to_end:
            timer = partial(_whole_calls, instance, [Tensor(instance.on_host(x)) for x in inputs])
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
        """Move the model and its current weights. The last inputs and outputs go to the host."""
        device, old = str(device), self._loaded
        if self.device in (device, f"{device}:0"):
            return self
        only = self._only if device.partition(":")[0] == self.device.partition(":")[0] else None
        new = self._instance_on(device, only, self.params)
        if old is not None:
            self._inputs = [x and Tensor(old.on_host(x)) for x in self._inputs]
            self._outputs = self._outputs and [Tensor(old.on_host(x)) for x in self._outputs]
        self._loaded, self._only, self._waiting = new, only, {}
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the code and the current weights, so it works where the folder is not."""
        unsent = {"_loaded": None, "_inputs": [None] * self.input_count, "_outputs": None}
        return {**vars(self), **unsent, "_device": self.device, "_waiting": self.params}

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec['name']}: {spec_text(spec)}" for spec in self._bundle.manifest[table])
            for table in ("inputs", "outputs")
        )
        return f"<{type(self).__name__} on {self.device}: ({inputs}) -> ({outputs})>"


def _whole_calls(instance: Instance, inputs: Sequence[Tensor], calls: int) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        for output in instance.forward(inputs):
            instance.on_host(output)
    return time.perf_counter() - started


def _quoted(names: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def _position(what: str, names: list[str], key: Any) -> int:
    try:
        return names.index(key) if isinstance(key, str) else range(len(names))[operator.index(key)]
    except (ValueError, IndexError, TypeError):
        raise InputError(
            f"the model has no {what} {key!r}; it has {len(names)}: {_quoted(names)}"
        ) from None
