"""From a module and its example inputs to a traced method."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from docc.errors import OptionError
from docc.pytorch.capture.compiled_modules import as_module
from docc.pytorch.exporting.attributes import refuse_state_in_attributes, watching_attributes
from docc.pytorch.exporting.programs import trace_program
from docc.pytorch.exporting.tracing import Method, trace_method


def trace_module(
    model: Any,
    name: str,
    inputs: Any,
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    keeps_strides: bool = False,
) -> Method:
    """Of the method called `name`."""
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"expected a Module or an ExportedProgram, not {type(model).__name__}")
    module = as_module(model, name)
    with watching_attributes(module) as assigned:
        program = trace_program(module, inputs, kwargs, dynamic_shapes)
        method = trace_method(program, module, keeps_strides)
    if assigned and not method.obstacles:
        state = [method.weights[position].example for position in method.changed]
        refuse_state_in_attributes(module, program.example_inputs, assigned, state)
    return method
