"""Users' C kernels as `torch.library` operators, which docc links into what it compiles."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from docc.errors import TargetError
from docc.pytorch.lowerings.table import PLACEMENT, direct, torch_dtype

if TYPE_CHECKING:
    from docc.kernels import Kernel
    from docc.kernels.signature import Parameter

_defined: dict[str, object] = {}
"""PyTorch forgets an operator whose definition nobody holds."""


def as_operator(kernel: Kernel) -> Callable[..., Any]:
    """An operator in `torch.ops.docc`, for tensors on the CPU. It works in eager mode too.

    Its name follows from the kernel's code, so an edited kernel is never taken for the old one.
    """
    identity = hashlib.sha256(f"{kernel.symbol} {kernel}".encode()).hexdigest()[:8]
    name = f"{kernel.symbol.removeprefix('docc_').rpartition('_')[0]}_{identity}"
    if name not in _defined:
        _defined[name] = _define(name, kernel)
        direct({getattr(torch.ops.docc, name).default: kernel})
    operator: Callable[..., Any] = getattr(torch.ops.docc, name).default
    return operator


def _define(name: str, kernel: Kernel) -> object:
    signature = kernel.signature

    def allocate(values: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any], list[Any]]:
        """The inputs, all the numbers, and outputs with nothing in them."""
        given = {p.name: value for p, value in zip(signature.arguments, values, strict=True)}
        inputs = {p.name: given.pop(p.name) for p in signature.inputs}
        for x in inputs.values():
            if x.device.type not in ("cpu", "meta"):
                raise TargetError(f"the C kernel {kernel.__name__} runs on the CPU, not {x.device}")
        described = {n: (str(x.dtype).removeprefix("torch."), x.shape) for n, x in inputs.items()}
        numbers, shapes = signature.fit(described, given)
        like = next(iter(inputs.values()))
        pairs = zip(signature.outputs, shapes, strict=True)
        return inputs, numbers, [like.new_empty(s, dtype=torch_dtype(p.dtype)) for p, s in pairs]

    def results(outputs: list[torch.Tensor]) -> Any:
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def run(*values: Any) -> Any:
        inputs, numbers, outputs = allocate(values)
        arrays = {name: x.contiguous() for name, x in inputs.items()}
        arrays |= {p.name: y for p, y in zip(signature.outputs, outputs, strict=True)}
        kernel.run({name: array.data_ptr() for name, array in arrays.items()}, numbers)
        return results(outputs)

    returns = ", ".join("Tensor" for _ in signature.outputs)
    schema = f"({', '.join(map(_formal, signature.arguments))}) -> ({returns})"
    definition = torch.library.custom_op(f"docc::{name}", run, mutates_args=(), schema=schema)
    definition.register_fake(lambda *values: results(allocate(values)[2]))
    return definition


def _formal(argument: Parameter) -> str:
    kinds = {"float": "float", "bool": "bool"}
    kind = "Tensor" if argument.role == "input" else kinds.get(argument.dtype.kind, "SymInt")
    return f"{kind} {argument.keyword}{'_' * (argument.keyword in PLACEMENT)}"
