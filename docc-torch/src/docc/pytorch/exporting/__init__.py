"""From a module or an ExportedProgram to a folder that runs without PyTorch."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from docc import plugins
from docc.compiler import Options
from docc.errors import FormatError, OptionError
from docc.pytorch.compiled_modules import original, with_hooks_of


def export(
    model: torch.nn.Module | ExportedProgram,
    example_inputs: Any,
    path: str | os.PathLike[str],
    targets: Sequence[str] | None = None,
    dynamic_shapes: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    math: str = "fast",
    tune: bool = False,
) -> Path:
    """Compile `model` into the folder `path`, for `GraphExecutor`, C and C++.

    `example_inputs` is a tuple of positional inputs, one tensor, or a dict of keyword inputs;
    `kwargs` adds keyword inputs to positional ones. `dynamic_shapes` is `torch.export`'s. An
    ExportedProgram has all three already, so `example_inputs` may be None. `targets` defaults to
    `["openmp"]`, for this machine's CPU.
    """
    # Whoever only uses torch.compile does not wait for these, nor need safetensors.
    from docc import exporter
    from docc.pytorch.exporting.size_one import size_oblivious
    from docc.pytorch.exporting.tracing import describe

    names = ["openmp"] if targets is None else [targets] if isinstance(targets, str) else targets
    chosen, options = [plugins.find_target(name) for name in names], Options(math, tune)
    exporter.check_destination(path)
    with torch.no_grad():
        if not isinstance(model, ExportedProgram):
            module = with_hooks_of(model, original(model))
            program = _program(module, example_inputs, kwargs or {}, dynamic_shapes)
        elif dynamic_shapes is None:
            module, program = None, model
        else:
            raise OptionError("give dynamic_shapes to the torch.export that makes the program")
        with size_oblivious():
            interface, weights = describe(program, module)
    bundle, _ = exporter.compile_bundle(interface, chosen, options)
    exporter.write_folder(path, bundle, weights)
    return Path(path)


def export_file(file: Path, path: Path, targets: Sequence[str] | None, **options: Any) -> None:
    """For `docc compile`."""
    if not zipfile.is_zipfile(file):
        raise FormatError(f"{file} is truncated, or was not written by torch.export.save")
    try:
        program = torch.export.load(file)
    except Exception as error:  # It has no error type of its own.
        raise FormatError(f"torch.export.load cannot read {file}: {error}") from None
    export(program, None, path, targets, **options)


def _program(
    model: torch.nn.Module, inputs: Any, kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    from docc.pytorch.exporting.size_one import size_oblivious

    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"expected a Module or an ExportedProgram, not {type(model).__name__}")
    if isinstance(inputs, Mapping):
        inputs, kwargs = (), {**inputs, **kwargs}
    args = (
        tuple(inputs) if isinstance(inputs, tuple | list) else () if inputs is None else (inputs,)
    )
    # One tensor given for two inputs would be traced as one input.
    args, kwargs = torch.utils._pytree.tree_map_only(
        torch.Tensor, torch.Tensor.detach, (args, dict(kwargs))
    )
    trace = partial(torch.export.export, model, args, dict(kwargs), dynamic_shapes=dynamic_shapes)
    try:
        return trace()
    except (torch._dynamo.exc.UserError, ValueError) as error:
        if "specializ" not in str(error):
            raise
    # An example of size 1 has made its dimension static. Fewer models can be traced this way.
    try:
        with size_oblivious():
            return trace()
    except Exception as error:
        error.add_note("If an example has the size 1 in a dynamic dimension, try one of size 2.")
        raise
