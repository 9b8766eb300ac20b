"""One call of a compiled graph. All that can be worked out beforehand is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from docc.errors import OutOfMemoryError
from docc.pytorch.run.changes import address
from docc.pytorch.run.placement import Placement, Resident
from docc.pytorch.run.weights import PackedWeights
from docc.pytorch.translate.host import Imported
from docc.runtime.cpus import thread_limit
from docc.sdfg import Container
from docc.sdfg.symbolic import Symbol, evaluate

_REMEMBERED_SIZES = 64

_empty_on_cpu = vars(torch._C._dynamo.guards)["_empty_strided_cpu"]
"""Takes less than half the time of `torch.empty_strided`, whose arguments are slow to parse."""


def _empty_on(device: torch.device, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    bytes: int


class Runner:
    """Takes the graph's arguments as one list. Any number of threads may call it at once."""

    def __init__(
        self, name: str, imported: Imported, library: Placement, device: torch.device, frozen: bool
    ) -> None:
        self._label = f"docc::{name}"
        self._host, self._library, self._device = imported.host, library, device
        self._symbols, self._thread_limit = imported.symbols, thread_limit()
        self._resident = library if isinstance(library, Resident) else None
        slots = [slot.index for slot in imported.host.inputs]
        self.weights = PackedWeights(library, imported.sdfg, slots, frozen)
        bound = set(self.weights.sources)
        self._unbound = [(n, slot) for n, slot in enumerate(slots) if n not in bound]
        # An output that is updated in place is the caller's own tensor.
        in_place = {output: slots[n] for output, n in library.signature.in_place}
        self._in_place = sorted((output - len(slots), slot) for output, slot in in_place.items())
        # A key-value cache is many outputs of one layout, which changes with each call.
        numbered = enumerate(imported.sdfg.outputs, len(slots))
        outputs = [replace(x, name="", reuses="") for n, x in numbered if n not in in_place]
        kinds = {output: n for n, output in enumerate(dict.fromkeys(outputs))}
        self._kinds, self._first_output = [kinds[output] for output in outputs], len(slots)
        self._empty = _empty_on_cpu if device.type == "cpu" else partial(_empty_on, device)
        self._layouts = lru_cache(_REMEMBERED_SIZES)(
            partial(_Layouts, imported.sdfg.symbols, list(kinds))
        )

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        if torch.autograd.profiler._is_profiler_enabled:
            with torch.profiler.record_function(self._label):
                return self._run(args)
        return self._run(args)

    def _run(self, args: Sequence[Any]) -> list[Any]:
        host, device = self._host, self._device
        threads = min(torch.get_num_threads(), self._thread_limit)
        sizes = [read(args) for read in self._symbols.values()]
        layouts = self._layouts(*sizes)
        slots = host.start(args)
        slots[host.sizes.index] = layouts.sizes

        try:
            outputs = [self._empty(*layouts.outputs[kind][:3]) for kind in self._kinds]
        except RuntimeError as error:
            if device.type != "cpu":  # Programs catch the error that PyTorch has for a full GPU.
                raise
            size = sum(layouts.outputs[kind].bytes for kind in self._kinds)
            raise OutOfMemoryError(f"cannot allocate {size} bytes on cpu for outputs") from error
        for position, slot in self._in_place:
            outputs.insert(position, slots[slot])

        is_captured = self._resident is not None and self._resident.is_captured()
        packed = (self.weights.packed_anew if is_captured else self.weights.current)(slots, threads)
        addresses = packed.addresses[:]
        # Outputs come first: asking for a writable address may move a lazily cloned tensor.
        for position, output in enumerate(outputs, self._first_output):
            addresses[position] = output.data_ptr()
        for position, slot in self._unbound:
            addresses[position] = address(slots[slot])
        externs = partial(self._fall_back, slots, layouts) if host.fallbacks else None
        self._library.run(addresses, sizes, threads, externs)
        return host.finish(slots, outputs)

    def _fall_back(
        self, slots: list[Any], layouts: _Layouts, index: int, addresses: list[int]
    ) -> None:
        call = self._host.fallbacks[index]
        containers = [container for _, container in (*call.handover.received, *call.returned)]
        tensors = list(map(self._borrow, addresses, map(layouts.of, containers)))
        count = len(call.handover.received)
        # The workspace is reused, while an operator may keep its operands or return views of them.
        operands = [self._own(tensor) for tensor in tensors[:count]]
        for tensor, result in zip(tensors[count:], call.run(slots, operands), strict=True):
            if (result.shape, result.dtype) != (tensor.shape, tensor.dtype):
                raise RuntimeError(
                    f"{call.name} returned {result.dtype}{list(result.shape)}, but its fake "
                    f"implementation promised {tensor.dtype}{list(tensor.shape)}"
                )
            tensor.copy_(result)

    def _borrow(self, start: int, layout: _Layout) -> torch.Tensor:
        storage = torch._C._construct_storage_from_data_pointer(start, self._device, layout.bytes)
        tensor = torch.empty(0, dtype=layout.dtype, device=self._device)
        return tensor.set_(storage, 0, layout.shape, layout.strides)

    def _own(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


class _Layouts:
    """The layouts of containers, for one choice of sizes."""

    def __init__(self, symbols: tuple[Symbol, ...], outputs: list[Container], *sizes: int) -> None:
        self.sizes: Mapping[Symbol, int] = dict(zip(symbols, sizes, strict=True))
        self._known: dict[object, _Layout] = {}
        self.outputs = [self.of(container) for container in outputs]

    def of(self, container: Container) -> _Layout:
        key = container.dtype, container.shape, container.strides
        if key not in self._known:
            shape, strides = (
                tuple(evaluate(size, self.sizes) for size in sizes)
                for sizes in (container.shape, container.layout)
            )
            last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
            size = 0 if 0 in shape else (last + 1) * container.dtype.bytes
            self._known[key] = _Layout(shape, strides, getattr(torch, container.dtype.name), size)
        return self._known[key]
