"""From a module and its example inputs to the paths through a method."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock

from docc.errors import OptionError
from docc.pytorch.capture.compiled_modules import as_module
from docc.pytorch.exporting.assembling import assemble
from docc.pytorch.exporting.attributes import refuse_state_in_attributes, watching_attributes
from docc.pytorch.exporting.declared import Declared
from docc.pytorch.exporting.obstacles import refuse
from docc.pytorch.exporting.paths import trace_paths
from docc.pytorch.exporting.seeding import unless_it_seeds
from docc.pytorch.exporting.tracing import Method, trace_method


def trace_module(
    model: Any,
    name: str,
    inputs: Any,
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    standalone: bool = True,
) -> list[Method]:
    """The paths through the method called `name`. Unless `standalone`, PyTorch may run parts."""
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"expected a Module or an ExportedProgram, not {type(model).__name__}")
    module = as_module(model, name)
    decompose = partial(trace_method, module=module, keeps_strides=not standalone)

    def check(path: Method) -> object:
        refuse(path.obstacles)
        return standalone and assemble({name: [path]})

    declared = Declared.of(module, inputs, kwargs, dynamic_shapes)
    # Tracing changes PyTorch's tables and functions for a while, so threads take turns at it.
    with compile_lock, watching_attributes(module) as assigned:
        paths = unless_it_seeds(partial(trace_paths, module, declared, decompose, check))
    for path in paths:
        if assigned and not path.obstacles:
            state = [path.weights[position].example for position in path.changed]
            refuse_state_in_attributes(module, path.program.example_inputs, assigned, state)
    return paths
