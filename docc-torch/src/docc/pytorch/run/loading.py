"""From a compiled library to what runs it, and what the user is told on the way."""

from __future__ import annotations

import time
import warnings

import torch

from docc.compiler import Compiled
from docc.errors import DoccPerformanceWarning, UnsupportedError
from docc.gpu import GpuTarget
from docc.pytorch.options import Settings
from docc.pytorch.run.devices import is_resident, place
from docc.pytorch.run.runner import Runner
from docc.pytorch.translate.host import Imported
from docc.runtime.launcher import Launcher


def require_allowed_fallbacks(imported: Imported, settings: Settings) -> None:
    if imported.fallbacks and settings.fallback == "error":
        raise UnsupportedError(
            f"docc cannot compile {imported.describe_fallbacks()}. "
            'With fallback="warn" they would run in PyTorch.'
        )


def load(
    name: str,
    imported: Imported,
    compiled: Compiled,
    device: torch.device,
    settings: Settings,
    started: float,
) -> tuple[Runner, Launcher]:
    """`started` is the `perf_counter` at which work on the graph began."""
    if imported.fallbacks:
        message = f"docc leaves these to PyTorch: {imported.describe_fallbacks()}"
        warnings.warn(message, DoccPerformanceWarning, stacklevel=2)
    if isinstance(compiled.target, GpuTarget):
        compiled.target.check_driver()
    launcher = compiled.load(device.index or 0)
    library = place(launcher, imported.sdfg, compiled.target, device)
    runner = Runner(name, imported, library, device, settings.frozen)
    if settings.on_compile is not None:
        settings.on_compile(
            {
                "name": name,
                "target": compiled.target.name,
                "device_resident": is_resident(compiled.target, device),
                "sdfg": compiled.sdfg,
                "source": compiled.source,
                "kernels": list(compiled.signature.kernels),
                "fallbacks": list(imported.fallbacks),
                "cache_hit": compiled.cache_hit,
                "seconds": time.perf_counter() - started,
            }
        )
    return runner, launcher
