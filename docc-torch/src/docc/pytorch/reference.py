"""Runs an imported graph on the NumPy interpreter, to tell the front end's faults from a target's.

`torch.compile(model, backend=interpreting_backend)` needs no compiler and no target.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from docc.pytorch.capture.tracing import trace
from docc.pytorch.translate.host import Imported
from docc.sdfg import Container, interpret, verify
from docc.sdfg.primitives import Array
from docc.sdfg.symbolic import evaluate


def interpreting_backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    return trace(module, inputs, lambda imported, _: lambda args: run_interpreted(imported, args))


def run_interpreted(imported: Imported, args: Sequence[Any]) -> list[Any]:
    verify(imported.sdfg)
    host = imported.host
    slots = host.start(args)
    sizes = slots[host.sizes.index] = {s: read(args) for s, read in imported.symbols.items()}

    def tensor(container: Container, array: Array) -> torch.Tensor:
        dtype = getattr(torch, container.dtype.name)
        strides = [evaluate(stride, sizes) for stride in container.layout]
        result = torch.empty_strided(array.shape, strides, dtype=dtype)
        return result.copy_(
            torch.from_numpy(np.array(array.view(f"u{array.itemsize}"))).view(dtype)
        )

    def externs(index: int, arrays: list[Array]) -> list[Array]:
        call = host.fallbacks[index]
        received = [tensor(c, x) for (_, c), x in zip(call.handover.received, arrays, strict=True)]
        results = zip(call.returned, call.run(slots, received), strict=True)
        return [_array(container, x.resolve_neg()) for (_, container), x in results]

    inputs = zip(imported.sdfg.inputs, host.inputs, strict=True)
    arrays = [_array(container, _memory(slots[slot.index])) for container, slot in inputs]
    outputs = interpret(imported.sdfg, arrays, sizes, externs)
    return host.finish(slots, list(map(tensor, imported.sdfg.outputs, outputs)))


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """What native code would read at the tensor's address."""
    return tensor._neg_view() if tensor.is_neg() else tensor


def _array(container: Container, tensor: torch.Tensor) -> Array:
    # NumPy and PyTorch exchange no bfloat16, so every type travels as its bits.
    bits = tensor.detach().view(getattr(torch, f"uint{8 * tensor.itemsize}"))
    return bits.numpy().view(container.dtype.numpy).copy()
