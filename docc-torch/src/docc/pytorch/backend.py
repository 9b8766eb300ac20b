"""The function that `torch.compile(backend="docc")` calls for each graph."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from docc import compiler, plugins
from docc.compiler.debug import debug_modes
from docc.compiler.progress import progress
from docc.errors import DoccPerformanceWarning, DoccWarning, UnsupportedError
from docc.pytorch.check import checked
from docc.pytorch.devices import following_flags, load, target_and_device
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
    if settings.target is not None:
        plugins.find_target(settings.target)  # A wrong name should not wait for tracing.
    name, modes = graph_name(module), debug_modes()

    def build(imported: Imported, devices: set[torch.device]) -> Boxed:
        target, device = target_and_device(settings.target, devices)
        return following_flags(partial(build_for, imported, device), target, device)

    def build_for(imported: Imported, device: torch.device, target: plugins.Target) -> Boxed:
        fallbacks = imported.describe_fallbacks()
        if fallbacks and settings.fallback == "error":
            raise UnsupportedError(
                f'docc cannot compile {fallbacks}. With fallback="warn" they would run in PyTorch.'
            )
        compiled = compiler.compile_sdfg(imported.sdfg, target, compiler_options)
        if fallbacks:  # Only now is the line that shows progress gone from the terminal.
            message = f"docc leaves these to PyTorch: {fallbacks}"
            warnings.warn(message, DoccPerformanceWarning, stacklevel=2)
        program = load(compiled, imported.sdfg, device)
        runner = Runner(name, imported, program, device, settings.frozen)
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
