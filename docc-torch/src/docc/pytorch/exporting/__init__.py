"""From a module or an ExportedProgram to a folder that runs without PyTorch."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram

from docc import plugins
from docc.compiler import Options
from docc.errors import FormatError, OptionError

if TYPE_CHECKING:
    from docc.pytorch.exporting.tracing import Method


def export(
    model: torch.nn.Module | ExportedProgram,
    example_inputs: Any,
    path: str | os.PathLike[str],
    targets: Sequence[str] | None = None,
    dynamic_shapes: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    entries: Mapping[str, Any] | None = None,
    math: str = "fast",
    tune: bool = False,
    quantize: str | None = None,
    calibration: Iterable[Any] | None = None,
    exclude: Sequence[str] = (),
) -> Path:
    """Compile `model` into the folder `path`, for `GraphExecutor`, C and C++.

    `example_inputs` is a tuple of positional inputs, one tensor, or a dict of keyword inputs;
    `kwargs` adds keyword inputs to positional ones. `dynamic_shapes` is `torch.export`'s. An
    ExportedProgram has all three already, so `example_inputs` may be None. `targets` defaults to
    `["openmp"]`, for this machine's CPU.

    `entries` exports several methods, each with its example inputs. `dynamic_shapes` then has an
    item for each method that needs one. Buffers that a method changes become state.

    `quantize` is "bf16", "int8" or "int4", and leaves alone the modules that `exclude` names. With
    "int8", `calibration` gives samples of the inputs, which settle how activations are rounded.
    """
    # Whoever only uses torch.compile does not wait for these, nor need safetensors.
    from docc import exporter
    from docc.gpu import GpuTarget
    from docc.pytorch.exporting import precision
    from docc.pytorch.exporting.assembling import assemble
    from docc.pytorch.exporting.methods import trace_module
    from docc.pytorch.exporting.tracing import trace_program

    chosen, options = targets_named(targets), Options(math, tune, quantize)
    precision.check_arguments(quantize, calibration, exclude)
    if calibration is not None and entries is not None:
        raise OptionError("calibration works for one method only, and so not with entries")
    exporter.check_destination(path)
    with torch.no_grad():
        if entries is not None:
            if example_inputs is not None or kwargs:
                raise OptionError("with entries, give the example inputs there, and None here")
            methods = _methods(model, entries, dynamic_shapes)
        elif not isinstance(model, ExportedProgram):
            given = example_inputs, kwargs or {}, dynamic_shapes
            methods = {"forward": trace_module(model, "forward", *given)}
        elif dynamic_shapes is None:
            methods = {"forward": [trace_program(model)]}
        else:
            raise OptionError("give dynamic_shapes to the torch.export that makes the program")
        gpus = [x.name for x in chosen if isinstance(x, GpuTarget)]
        described, weights = assemble(methods, gpus)
    if exclude:
        described = precision.excluding(described, exclude)
    if calibration is not None:
        described, weights = precision.calibrated(described, weights, calibration, options)
    else:
        described, weights = exporter.round_weights(described, weights, options)
    bundle, _ = exporter.compile_bundle(described, chosen, options)
    exporter.write_folder(path, bundle, weights)
    return Path(path)


def targets_named(names: Sequence[str] | None) -> list[plugins.Target]:
    from docc.gpu import GpuTarget, Rounding

    names = ["openmp"] if names is None else [names] if isinstance(names, str) else names
    rounding = Rounding(repeatable=torch.are_deterministic_algorithms_enabled())
    found = map(plugins.find_target, names)
    return [x.with_rounding(rounding) if isinstance(x, GpuTarget) else x for x in found]


def export_file(file: Path, path: Path, targets: Sequence[str] | None, **options: Any) -> None:
    """For `docc compile`."""
    if not zipfile.is_zipfile(file):
        raise FormatError(f"{file} is truncated, or was not written by torch.export.save")
    try:
        program = torch.export.load(file)
    except Exception as error:  # It has no error type of its own.
        raise FormatError(f"torch.export.load cannot read {file}: {error}") from None
    export(program, None, path, targets, **options)


def _methods(
    model: Any, entries: Mapping[str, Any], dynamic_shapes: Any
) -> dict[str, list[Method]]:
    from docc.pytorch.exporting.methods import trace_module

    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"entries are methods of a Module, not of {type(model).__name__}")
    if not isinstance(entries, Mapping) or not entries:
        raise OptionError(f"entries must map names of methods to example inputs, not {entries!r}")
    shapes = {} if dynamic_shapes is None else dynamic_shapes
    if not isinstance(shapes, Mapping) or not shapes.keys() <= entries.keys():
        raise OptionError(f"with entries, the keys of dynamic_shapes must be among {[*entries]}")
    names = sorted(entries, key=lambda name: name != "forward")
    return {name: trace_module(model, name, entries[name], {}, shapes.get(name)) for name in names}
