"""All that tracing reads of PyTorch, apart from the graph: its settings, functions and kernels.

Python lets a program replace any function of PyTorch, and tracing runs thousands of them. So no
list says which ones matter: every loaded module is described, with each function that it holds.
Somebody else's function could compute anything, so a process that has put one in is not described.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch._library import simple_registry
from torch._ops import OperatorBase, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor, fake_impls
from torch.overrides import _get_current_function_mode_stack
from torch.utils._config_module import ConfigModule
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_TRUSTED = {"torch", "torchgen", "functorch", "docc", *sys.stdlib_module_names}
_TRUSTED |= {"sympy", "mpmath", "numpy", "typing_extensions", "opt_einsum", "optree", "triton"}
_TRUSTED |= {"tqdm", "filelock", "networkx", "yaml", "packaging", "cuda"}
"""With the packages from which PyTorch's modules import names."""

_NOT_TRACED = re.compile(
    r"torch\.(_dynamo|_inductor|_export|export|_numpy|distributed|distributions|onnx|optim|ao|jit"
    r"|quantization|package|profiler|hub|serialization|multiprocessing|testing|ops|classes"
    r"|nn\.(modules|init|parallel|intrinsic|qat|quantiz\w+)|utils\.data)\b"
)
"""Dynamo's graph already shows what it and the layers have done. The others take no part."""

_FLAG = re.compile(r"_get_\w*(_enabled|_allow_\w+|deterministic\w*|_sdp_priority_order|_precision)")
_TRACED_KEY = re.compile(
    r"aten/.*/(Composite.*|Auto.*|Functionalize|Python|ADInplace.*|Backend.*|)"
)
_FROM_DYNAMO = "__compiled_fn", "__resume_at", "__nested_resume"
"""It keeps what it has compiled among the globals of the original function."""
_LITERALS = type(None), bool, int, float, str


class Foreign(Exception):
    """Tracing may run code that is not PyTorch's."""


def settings() -> Iterator[str]:
    yield f"{torch.__version__} {torch.version.git_version} {torch.get_default_dtype()}"
    yield torch.backends.cpu.get_cpu_capability()  # It decides the order of packed int4 weights.
    yield f"{torch.is_grad_enabled()} {torch.is_inference_mode_enabled()}"
    for device in ("cpu", "cuda"):
        yield f"{torch.is_autocast_enabled(device)} {torch.get_autocast_dtype(device)}"
    yield f"{torch._C._dispatch_tls_local_include_set()}"
    yield f"{torch._C._dispatch_tls_local_exclude_set()}"
    for name in sorted(filter(_FLAG.fullmatch, vars(torch._C))):
        with suppress(TypeError, RuntimeError):  # It takes arguments, or its backend is absent.
            yield f"{name} {getattr(torch._C, name)()}"
    einsum = torch.backends.opt_einsum
    yield f"{einsum.is_available()} {einsum.enabled} {einsum.strategy}"
    yield str(sorted(x for x in os.environ.items() if x[0].startswith(("TORCH_", "PYTORCH_"))))
    for name, module in sorted(_modules().items()):
        if isinstance(module, ConfigModule) and not name.startswith("torch._inductor"):
            for key, value in sorted(module._get_dict(skip_default=True).items()):
                if value != module._config[key].default:  # It may have been set back.
                    yield f"{name}.{key} {_spelt(value)}"
    for mode in (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()):
        if type(mode) is not DeviceContext:
            raise Foreign(f"the mode {type(mode).__name__}")
        yield str(mode.device)


def kernels() -> Iterator[str]:
    """What has been registered for PyTorch's own operators."""
    for name in filter(_TRACED_KEY.fullmatch, torch.library._impls):
        raise Foreign(f"the kernel {name}")
    for name, entry in simple_registry.singleton._data.items():
        if name.startswith("aten::") and (
            entry.fake_impl.kernel or entry.torch_dispatch_rules._data
        ):
            raise Foreign(f"a rule for {name}")
    known: dict[int, str] = {}
    ours = getattr(sys.modules.get("docc.pytorch.lowerings"), "decompositions", None)
    if ours and ours.cache_info().currsize:  # Made from PyTorch's tables, perhaps long ago.
        _checksum(_of_own_operators(ours()), known)
    for table in (
        *torch._decomp.global_decomposition_table.values(),
        fake_impls.op_implementations_dict,
    ):
        if own := _of_own_operators(table):
            yield str(_checksum(own, known))
    operators = [*vars(torch.ops.aten).values(), *vars(torch.ops.prims).values()]
    if any(callable(x) and type(x) is not OpOverloadPacket for x in operators):
        raise Foreign("a function in torch.ops")
    registered = {
        f"{op._name} {key.__name__ if isinstance(key, type) else key.value}": kernel
        for packet in operators
        if type(packet) is OpOverloadPacket
        for op in list(vars(packet).values())
        if isinstance(op, OpOverload)
        for table in (op.py_kernels, op.python_key_table)
        for key, kernel in table.items()
    }
    yield str(_checksum(registered, known))


def _of_own_operators(table: Mapping[Any, Any]) -> dict[str, Any]:
    named = ((op._name, f) for op, f in list(table.items()) if isinstance(op, OpOverload))
    return {name: f for name, f in named if name.startswith(("aten::", "prims::"))}


def namespaces() -> dict[str, int]:
    """A checksum of the functions in each loaded module, and in the classes of tensors.

    Processes load different modules, so two are alike if they agree on those that both have.
    """
    found: dict[str, Any] = {
        name: module for name, module in _modules().items() if not _NOT_TRACED.match(name)
    }
    found |= {kind.__name__: kind for kind in (torch.Tensor, torch.nn.Parameter, FakeTensor)}
    known: dict[int, str] = {}
    return {name: _checksum(vars(owner), known) for name, owner in found.items()}


def _modules() -> dict[str, types.ModuleType]:
    loaded = list(sys.modules.items())
    return {name: x for name, x in loaded if x and (name == "torch" or name.startswith("torch."))}


def _checksum(namespace: Mapping[str, Any], known: dict[int, str]) -> int:
    """`known` has the spellings so far, since many modules import the same things."""
    lines = []
    for name, value in list(namespace.items()):
        if (callable(value) or type(value) is property) and not name.startswith(_FROM_DYNAMO):
            if (text := known.get(id(value))) is None:
                text = known[id(value)] = _spelt(value)
            if not isinstance(value, type):  # Modules bind some classes late, to avoid cycles.
                lines.append(name + text)
    return zlib.crc32("\n".join(sorted(lines)).encode())


def _spelt(value: Any) -> str:
    """The same in each process in which `value` does the same."""
    kind = type(value)
    if kind is types.FunctionType:
        code = value.__code__
        name = _trusted(value.__globals__.get("__name__"), code.co_name)
        defaults = value.__defaults__ and [x for x in value.__defaults__ if type(x) in _LITERALS]
        wrapped = getattr(value, "__wrapped__", None)
        return f"{name}:{code.co_firstlineno} {defaults} {wrapped and _spelt(wrapped)}"
    if kind in _LITERALS:
        return repr(value)
    if kind is types.BuiltinFunctionType or issubclass(kind, type):
        return _trusted(value.__module__, value.__name__)
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return str(value.__name__)
    if issubclass(kind, OperatorBase | OpOverloadPacket):
        return str(value)
    if kind in (functools.partial, functools.partialmethod):
        return _spelt([value.func, *value.args, *value.keywords.items()])
    if kind is types.MethodType:
        return _spelt(value.__func__)
    if kind is property:
        return _spelt(value.fget)
    if kind in (list, tuple):
        return str([*map(_spelt, value)])
    if kind in (set, frozenset, dict):
        return str(sorted(map(_spelt, value.items() if kind is dict else value)))
    if kind.__module__ == "unittest.mock":
        raise Foreign("a mock")
    wrapped = value.__func__ if kind is staticmethod else None
    if kind is functools._lru_cache_wrapper:
        wrapped = value.__wrapped__
    return f"{_trusted(kind.__module__, kind.__name__)} {wrapped and _spelt(wrapped)}"


def _trusted(module: str | None, name: str) -> str:
    if module is not None and module.partition(".")[0] not in _TRUSTED:
        raise Foreign(f"{module}.{name}")
    return f"{module}.{name}"
