"""One call of a compiled graph. All that can be worked out beforehand is."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from docc.errors import OutOfMemoryError
from docc.pytorch.changes import address
from docc.pytorch.importer import Imported
from docc.pytorch.weights import PackedWeights
from docc.runtime.cpus import thread_limit
from docc.runtime.program import Program
from docc.sdfg import Container
from docc.sdfg.symbolic import Symbol, evaluate

_REMEMBERED_SIZES = 64


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    bytes: int


class Runner:
    """Takes the graph's arguments as one list. Any number of threads may call it at once."""

    def __init__(
        self, name: str, imported: Imported, program: Program, device: torch.device, frozen: bool
    ) -> None:
        self._label = f"docc::{name}"
        self._host, self._program, self._device = imported.host, program, device
        self._symbols, self._thread_limit = imported.symbols, thread_limit()
        slots = [slot.index for slot in imported.host.inputs]
        self.weights = PackedWeights(program, imported.sdfg, slots, frozen)
        # Eager mode lets a CPU tensor without dimensions take part in work on a GPU.
        pairs = zip(slots, imported.sdfg.inputs, strict=True) if device.type != "cpu" else ()
        self._scalars = [slot for slot, container in pairs if not container.shape]
        bound = set(self.weights.sources)
        self._unbound = [(n, slot) for n, slot in enumerate(slots) if n not in bound]
        # A key-value cache is many outputs of one layout, which changes with each call.
        outputs = [replace(output, name="") for output in imported.sdfg.outputs]
        kinds = {output: n for n, output in enumerate(dict.fromkeys(outputs))}
        self._kinds, self._first_output = [kinds[output] for output in outputs], len(slots)
        self._layouts = functools.lru_cache(_REMEMBERED_SIZES)(
            functools.partial(_Layouts, imported.sdfg.symbols, list(kinds))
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
        for slot in self._scalars:
            if (x := slots[slot]).is_cpu:
                slots[slot] = torch.full((), x.item(), dtype=x.dtype, device=device)

        packed = self.weights.current(slots, threads)
        addresses = packed.addresses[:]
        for position, slot in self._unbound:
            addresses[position] = address(slots[slot])
        wanted = [layouts.outputs[kind] for kind in self._kinds]
        try:
            outputs = [
                torch.empty_strided(shape, strides, dtype=dtype, device=device)
                for shape, strides, dtype, _ in wanted
            ]
        except RuntimeError as error:
            if device.type != "cpu":  # Programs catch the error that PyTorch has for a full GPU.
                raise
            size = sum(layout.bytes for layout in wanted)
            raise OutOfMemoryError(f"cannot allocate {size} bytes on cpu for outputs") from error
        for position, output in enumerate(outputs, self._first_output):
            addresses[position] = output.data_ptr()
        externs = functools.partial(self._fall_back, slots, layouts) if host.fallbacks else None
        self._program.run(addresses, sizes, threads, externs)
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
