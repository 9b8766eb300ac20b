"""A text that says all on which the tracing of a Dynamo graph depends, and no name in the model.

Graphs with equal texts decompose and import alike. A graph that holds anything whose meaning may
change between processes, such as a user's function or operator, has no text. Nor has any graph in a
process that has put code of its own into PyTorch.
"""

from __future__ import annotations

import enum
import functools
import logging
import struct
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from docc.pytorch.capture import torch_state

_LITERALS = (
    *(type(None), type(...), bool, int, complex, str, torch.Size),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_STABLE_MODULES = ("torch", "builtins", "math", "operator", "_operator")


class _Unstable(Exception):
    pass


@dataclass(frozen=True)
class Identity:
    text: str
    namespaces: dict[str, int]
    """See `torch_state.namespaces`."""


def identify(module: fx.GraphModule, shapes: ShapeEnv, weights: set[int]) -> Identity | None:
    """`weights` are the positions of the inputs that become the SDFG's parameters."""
    try:
        lines = [*Speller().graph(module), *_facts(shapes), str(sorted(weights))]
        lines += [*torch_state.settings(), *torch_state.kernels()]
        return Identity("\n".join(lines), torch_state.namespaces())
    except _Unstable:
        return None
    except torch_state.Foreign as foreign:
        logging.getLogger("docc").debug("the traced graph is not kept, because of %s", foreign)
        return None


def example(node: object) -> Any:
    """What Dynamo knew of a node's value."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _facts(shapes: ShapeEnv) -> list[str]:
    """What tracing may assume of the symbolic sizes."""
    ranges = [f"{symbol} in {bounds}" for symbol, bounds in shapes.var_to_range.items()]
    asserted = [check.expr for each in shapes.deferred_runtime_asserts.values() for check in each]
    return sorted([*ranges, *map(str, {*asserted, *(guard.expr for guard in shapes.guards)})])


class Speller:
    """Equal texts mean equal arguments to tracing."""

    def __init__(self) -> None:
        self._numbers: dict[fx.Node, int] = {}

    def graph(self, module: fx.GraphModule) -> Iterator[str]:
        for node in module.graph.nodes:
            self._numbers[node] = len(self._numbers)
            if node.op == "get_attr":
                inner = getattr(module, node.target, None)
                if not isinstance(inner, fx.GraphModule):
                    raise _Unstable
                yield from ("{", *self.graph(inner), "}")
            else:
                parts = node.args, node.kwargs, example(node)
                yield f"{node.op} {_target(node)} {self.value(parts)}"

    def value(self, value: Any) -> str:
        if type(value) is float:
            return struct.pack("d", value).hex(".")  # `repr` drops the sign of a NaN.
        if type(value) in _LITERALS:
            return repr(value)
        match value:
            case fx.Node():
                return f"%{self._numbers[value]}"
            case FakeTensor() if value.layout is torch.strided:
                place = (*value.shape, *value.stride(), value.storage_offset())
                flags = value.requires_grad, value.is_neg(), value.is_conj(), value._is_zerotensor()
                return f"<{value.dtype} {value.device} {self.value(place)} {flags}>"
            case torch.SymInt() | torch.SymFloat() | torch.SymBool():
                return f"<{_formula(value.node.expr)}>"
            case tuple() | list():
                return f"{type(value).__name__}({','.join(map(self.value, value))})"
            case dict():
                return f"dict({','.join(map(self.value, value.items()))})"
            case slice():
                return f"slice{self.value((value.start, value.stop, value.step))}"
            case enum.Enum() if _is_stable(type(value)):
                return repr(value)
        raise _Unstable


@functools.lru_cache(maxsize=4096, typed=True)
def _formula(expression: Any) -> str:
    """SymPy is slow to print, and a model repeats a few sizes thousands of times."""
    # Tracing makes new symbols for sizes that depend on data, which a recalled graph would lack.
    if free_unbacked_symbols(expression):
        raise _Unstable
    return str(expression)


def _target(node: fx.Node) -> str:
    target: Any = node.target
    if node.op in ("placeholder", "output"):
        return ""
    if node.op == "call_method":
        if not hasattr(torch.Tensor, target) or _is_stable(getattr(torch.Tensor, target)):
            return str(target)
    elif isinstance(target, OpOverload | OpOverloadPacket):
        if str(target).startswith(("aten.", "prims.")):
            return str(target)
    elif isinstance(target, HigherOrderOperator):
        if target.name() in ("cond", "while_loop"):
            return str(target.name())
    elif node.op == "call_function" and _is_stable(target):
        # Closures share a name, so only the one that the name leads to may stand for it.
        module, name = target.__module__, target.__name__
        if getattr(sys.modules.get(module), name, None) is target:
            return f"{module}.{name}"
    raise _Unstable


def _is_stable(function: Any) -> bool:
    """Whether it belongs to Python or PyTorch. A user's wrapper may have copied such a name."""
    if isinstance(function, types.FunctionType):
        module = function.__globals__.get("__name__")
    elif isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
        module = function.__objclass__.__module__
    elif isinstance(function, types.BuiltinFunctionType | type):
        module = function.__module__
    else:
        return False
    return str(module).partition(".")[0] in _STABLE_MODULES
