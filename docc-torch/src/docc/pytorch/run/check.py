"""`DOCC_DEBUG=check`: compare the first call of a compiled graph with eager mode."""

from __future__ import annotations

import copy
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from docc.errors import DoccWarning

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""As shares of a tensor's largest value. Other types must be equal."""


def checked(name: str, eager: fx.GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    is_first = True

    def call(*args: Any) -> Any:
        nonlocal is_first
        if not is_first:
            return compiled(*args)
        is_first = False
        copies = _copies(args)
        devices = {x.device for x in args if isinstance(x, torch.Tensor) and x.is_cuda}
        with torch.random.fork_rng(devices), torch.set_grad_enabled(torch.is_grad_enabled()):
            expected = eager(*copies)
        actual = compiled(*args)
        results = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
        pairs = {f"output {n}": pair for n, pair in enumerate(results)}
        inputs = zip(eager.graph.find_nodes(op="placeholder"), args, copies, strict=True)
        pairs |= {f"the input {node.name}": (x, y) for node, x, y in inputs if y is not x}
        _report(name, pairs)
        return actual

    return call


def _copies(args: Sequence[Any]) -> list[Any]:
    """For eager mode to change, if the graph changes its inputs. Those that overlap still do."""
    tensors = {id(x): x.detach() for x in args if isinstance(x, torch.Tensor)}
    copies = copy.deepcopy(tensors)
    return [copies.get(id(x), x) for x in args]


def _report(name: str, pairs: dict[str, tuple[Any, Any]]) -> None:
    faults, worst = [], 0.0
    for what, pair in pairs.items():
        if not any(isinstance(x, torch.Tensor | int | float) for x in pair):
            continue
        actual, expected = (torch.as_tensor(x).detach().to_dense() for x in pair)
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            types = [f"{x.dtype}{list(x.shape)}" for x in (actual, expected)]
            faults.append(f"{what} is {types[0]} instead of {types[1]}")
            continue
        error, place = _error(actual, expected)
        worst = max(worst, error)
        if error > _TOLERANCES.get(expected.dtype.to_real(), 0):
            faults.append(
                f"{what} has {actual[place].item()} at {list(place)} "
                f"instead of {expected[place].item()}"
            )
    if faults:
        message = f"docc's {name} differs from eager mode: {'; '.join(faults)}"
        warnings.warn(message, DoccWarning, stacklevel=3)
    else:
        message = "docc's %s agrees with eager mode: the error is %.1g of the largest value"
        logging.getLogger("docc").warning(message, name, worst)


def _error(actual: torch.Tensor, expected: torch.Tensor) -> tuple[float, tuple[int, ...]]:
    """The largest difference as a share of the largest finite value, and where it is."""
    differs = (actual != expected) & ((actual == actual) | (expected == expected))
    if not differs.any():
        return 0.0, ()
    if expected.is_floating_point() or expected.is_complex():
        wide = torch.complex128 if expected.is_complex() else torch.float64
        actual, expected = actual.to(wide), expected.to(wide)
        scale = expected.abs().nan_to_num(0, 0).max()
        errors = (
            ((actual - expected).abs() / scale).nan_to_num(math.inf, math.inf).where(differs, 0)
        )
    else:
        errors = differs.double()
    return float(errors.max()), tuple(map(int, torch.unravel_index(errors.argmax(), errors.shape)))
