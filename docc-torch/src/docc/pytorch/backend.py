"""The function that `torch.compile(backend="docc")` calls for each graph."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from docc import compiler, plugins
from docc.compiler.debug import debug_modes
from docc.compiler.progress import progress
from docc.errors import DoccPerformanceWarning, DoccWarning, TargetError, UnsupportedError
from docc.pytorch.check import checked
from docc.pytorch.importer import Imported
from docc.pytorch.options import read_options
from docc.pytorch.runner import Runner
from docc.pytorch.tracing import Boxed, trace


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    started = time.perf_counter()
    if mode is not None:
        message = f"docc ignores mode={mode!r}. To tune, pass options={{'tune': True}} instead."
        warnings.warn(message, DoccWarning, stacklevel=2)
    settings = read_options(options or {})
    compiler_options = settings.for_compiler()
    chosen = None if settings.target is None else plugins.find_target(settings.target)
    name, modes = graph_name(module), debug_modes()

    def build(imported: Imported, devices: set[torch.device]) -> Boxed:
        target, device = target_and_device(chosen, devices)
        fallbacks = imported.describe_fallbacks()
        if fallbacks and settings.fallback == "error":
            raise UnsupportedError(
                f'docc cannot compile {fallbacks}. With fallback="warn" they would run in PyTorch.'
            )
        compiled = compiler.compile_sdfg(imported.sdfg, target, compiler_options)
        if fallbacks:  # Only now is the line that shows progress gone from the terminal.
            message = f"docc leaves these to PyTorch: {fallbacks}"
            warnings.warn(message, DoccPerformanceWarning, stacklevel=2)
        runner = Runner(name, imported, compiled.load(), device)
        if settings.on_compile is not None:
            settings.on_compile(
                {
                    "name": name,
                    "target": target.name,
                    "device_resident": target.device == device.type,
                    "sdfg": compiled.sdfg,
                    "source": compiled.source,
                    "kernels": list(compiled.signature.kernels),
                    "fallbacks": list(imported.fallbacks),
                    "cache_hit": compiled.cache_hit,
                    "seconds": time.perf_counter() - started,
                }
            )
        return runner

    with progress(f"compiling {name}", "tracing"):
        function = trace(module, inputs, build, {} if "dump" in modes else None)
    return checked(name, module, function) if "check" in modes else function


def graph_name(module: fx.GraphModule) -> str:
    return f"graph {module.meta.get('dynamo_compile_id', 0)}"


def target_and_device(
    chosen: plugins.Target | None, devices: set[torch.device]
) -> tuple[plugins.Target, torch.device]:
    device = _only_device(devices)
    target = chosen or plugins.default_target(device.type)
    _check_device(target, device)
    return target, device


def _only_device(devices: set[torch.device]) -> torch.device:
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise TargetError(f"one graph has tensors on {names}. Move them all to one device.")
    return next(iter(devices), torch.device("cpu"))


def _check_device(target: plugins.Target, device: torch.device) -> None:
    if target.device != device.type:
        raise TargetError(
            f"target {target.name!r} runs on {target.device!r}, but the tensors are on "
            f"{str(device)!r}. Move the model and its inputs with .to({target.device!r}), or "
            "choose a target for their device."
        )
