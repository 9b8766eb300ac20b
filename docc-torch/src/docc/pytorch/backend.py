"""The function that `torch.compile(backend="docc")` calls for each graph."""

from __future__ import annotations

import gc
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from docc import compiler, plugins
from docc.compiler.debug import debug_modes
from docc.compiler.progress import progress
from docc.errors import DoccWarning
from docc.pytorch.capture.tracing import trace
from docc.pytorch.options import read_options
from docc.pytorch.run.check import checked
from docc.pytorch.run.devices import following_flags, target_and_device
from docc.pytorch.run.loading import load, require_allowed_fallbacks
from docc.pytorch.translate.host import Boxed, Imported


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
        def runner_for(target: plugins.Target) -> Boxed:
            require_allowed_fallbacks(imported, settings)
            compiled = compiler.compile_sdfg(imported.sdfg, target, compiler_options)
            return load(name, imported, compiled, device, settings, started)[0]

        target, device = target_and_device(settings.target, devices)
        return following_flags(runner_for, target, device)

    with progress(f"compiling {name}", "tracing"), _collector_paused():
        function = trace(module, inputs, build, {} if "dump" in modes else None, settings.exclude)
    return checked(name, module, function) if "check" in modes else function


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes millions of objects, and each full collection visits all of PyTorch's too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.collect(0)
            if not gc.get_freeze_count():  # What the program has frozen must stay so.
                # This makes the survivors old. Growing old would bring on a full collection.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def graph_name(module: fx.GraphModule) -> str:
    return f"graph {module.meta.get('dynamo_compile_id', 0)}"
