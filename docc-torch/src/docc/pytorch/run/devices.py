"""Which target a graph gets, given where its tensors are, and how its library is then loaded."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from docc import plugins
from docc.errors import DoccPerformanceWarning, TargetError
from docc.gpu import GpuTarget, Rounding
from docc.pytorch.run.placement import Copying, Placement, Resident
from docc.pytorch.translate.host import Boxed
from docc.runtime.launcher import Launcher
from docc.sdfg import SDFG

_CPU = torch.device("cpu")


def target_and_device(
    spec: str | None, devices: set[torch.device]
) -> tuple[plugins.Target, torch.device]:
    if any(device.type == "cuda" for device in devices):
        devices = devices - {_CPU}  # See translate/transfers.py.
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise TargetError(f"one graph has tensors on {names}. Move them all to one device.")
    device = next(iter(devices), _CPU)
    if device.type == "cuda":
        spec = _with_architecture(spec, device)
    target = plugins.default_target(device.type) if spec is None else plugins.find_target(spec)
    if target.device != device.type and not (device == _CPU and isinstance(target, GpuTarget)):
        raise TargetError(
            f"target {target.name!r} runs on {target.device!r}, but the tensors are on "
            f"{str(device)!r}. Move the model and its inputs with .to({target.device!r}), or "
            "choose a target for their device."
        )
    return target, device


def _with_architecture(spec: str | None, device: torch.device) -> str:
    """PyTorch calls AMD's GPUs "cuda" too, and only it knows which card the tensors are on."""
    own, other = ("rocm", "cuda") if torch.version.hip else ("cuda", "rocm")
    if spec is not None and spec.partition(":")[0] == other:
        raise TargetError(f"target {other!r} cannot use this PyTorch's GPUs. Choose {own!r}.")
    if spec not in (None, own):
        return str(spec)
    card = torch.cuda.get_device_properties(device)
    return f"rocm:{card.gcnArchName}" if torch.version.hip else f"cuda:sm_{card.major}{card.minor}"


def following_flags(
    build: Callable[[plugins.Target], Boxed], target: plugins.Target, device: torch.device
) -> Boxed:
    """What `build` gives for the target. On a GPU, it builds again when PyTorch's flags change."""
    if not isinstance(target, GpuTarget):
        return build(target)

    def flags() -> tuple[bool, ...]:
        tf32 = _allows_tf32() if is_resident(target, device) else (False, False)
        return *tf32, torch.are_deterministic_algorithms_enabled()

    built = functools.cache(lambda *flags: build(target.with_rounding(Rounding(*flags))))
    built(*flags())
    return lambda args: built(*flags())(args)


def _allows_tf32() -> tuple[bool, bool]:
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return matmul, cudnn.conv.fp32_precision == "tf32" if cudnn.enabled else matmul


def is_resident(target: plugins.Target, device: torch.device) -> bool:
    """Whether the code runs on the device that holds the tensors."""
    return target.device == device.type


def place(
    launcher: Launcher, sdfg: SDFG, target: plugins.Target, device: torch.device
) -> Placement:
    if not isinstance(target, GpuTarget):
        return launcher
    if is_resident(target, device):
        return Resident(launcher, sdfg, device)
    warnings.warn(
        "the model is on the CPU, so docc copies its inputs to the GPU and its outputs back on "
        f"each call. Move the model and its inputs with .to({target.device!r}) to avoid that.",
        DoccPerformanceWarning,
        stacklevel=2,
    )
    return Copying(launcher, sdfg)
