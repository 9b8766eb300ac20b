"""From a module to an ExportedProgram in which the sizes vary that were asked to."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.export import AdditionalInputs, Dim, ExportedProgram, ShapesCollection
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.utils import _pytree as pytree

from docc.pytorch.exporting.size_one import size_oblivious
from docc.pytorch.exporting.sources import inputs_of
from docc.pytorch.lowerings import whole_recurrence

_Examples = tuple[tuple[Any, ...], dict[str, Any]]
"""Positional and keyword inputs."""
_Asked = Sequence[Mapping[int, Any]]
"""For each tensor among them, the `Dim` of each axis that is to vary."""


def trace_program(
    model: torch.nn.Module, inputs: Any, kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    if isinstance(inputs, Mapping):
        inputs, kwargs = (), {**inputs, **kwargs}
    args = (
        tuple(inputs) if isinstance(inputs, tuple | list) else () if inputs is None else (inputs,)
    )
    if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, dict(kwargs))  # type: ignore[no-untyped-call]
    # One tensor given for two inputs would be traced as one input.
    examples = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, dict(kwargs)))

    def trace(examples: _Examples, oblivious: bool) -> ExportedProgram:
        with size_oblivious(oblivious), whole_recurrence():
            return torch.export.export(model, *examples, dynamic_shapes=dynamic_shapes)

    try:
        program = trace(examples, False)
    except (torch._dynamo.exc.UserError, ValueError) as error:
        if "specializ" not in str(error):
            raise
        program = None
    asked = _asked_to_vary(model, examples, dynamic_shapes)

    # An example of size 0 or 1 makes its dimension static. Fewer models can be traced without that
    # rule, and fewer still at the size 0.
    if program is None or any(size < 2 for _, _, size in _fixed(program, asked)):
        if (filled := _without_empty_sizes(examples, asked)) is not None:
            with suppress(Exception):  # Another input's size may have to grow along.
                return _checked(trace(filled, True), asked)
        try:
            program = trace(examples, True)
        except Exception as error:
            if program is None:
                error.add_note("If an example has the size 0 or 1 where it is to vary, try 2.")
                raise
    return _checked(program, asked)


def warn_of_fixed_sizes(sizes: Sequence[str]) -> None:
    if sizes:
        logging.getLogger("docc").warning(
            "docc: these sizes were asked to vary, but the traced model needs one value: %s. Other "
            "values are refused. Usually its Python has looped over the size or made an int of it.",
            ", ".join(sizes),
        )


def _checked(program: ExportedProgram, asked: _Asked) -> ExportedProgram:
    """`Dim.AUTO` lets PyTorch fix a size without a word."""
    warn_of_fixed_sizes([f"{x}.shape[{axis}] = {size}" for x, axis, size in _fixed(program, asked)])
    return program


def _tensors(examples: _Examples) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(examples) if isinstance(x, torch.Tensor)]


def _asked_to_vary(model: torch.nn.Module, examples: _Examples, dynamic_shapes: Any) -> _Asked:
    found: dict[int, dict[int, Any]] = {}

    def note(_: object, x: object, dims: Any) -> None:
        if isinstance(x, torch.Tensor) and dims:
            pairs = dims.items() if isinstance(dims, Mapping) else enumerate(dims)
            found[id(x)] = {axis % x.ndim: dim for axis, dim in pairs if _varies(dim)}

    if dynamic_shapes:
        named: Any = _combine_args(model, *examples)
        if isinstance(dynamic_shapes, tuple | list):
            named = type(dynamic_shapes)(named.values())
        _tree_map_with_path(note, named, dynamic_shapes, tree_name="inputs")
    return [found.get(id(x), {}) for x in _tensors(examples)]


def _varies(dim: Any) -> bool:
    return isinstance(dim, Dim) or getattr(dim, "type", None) in (Dim.AUTO.type, Dim.DYNAMIC.type)


def _fixed(program: ExportedProgram, asked: _Asked) -> Iterator[tuple[str, int, int]]:
    """The input, axis and value of each size that does not vary as asked."""
    for source, axes in zip(inputs_of(program), asked, strict=True):
        for axis in axes:
            size: Any = source.example.shape[axis]
            if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
                yield source.names[0], axis, int(size)


def _without_empty_sizes(examples: _Examples, asked: _Asked) -> _Examples | None:
    """With 2 for each 0 that is to vary, if there is one. Tracing reads no values."""
    filled = {}
    for x, axes in zip(_tensors(examples), asked, strict=True):
        shape = tuple(size or 2 * (axis in axes) for axis, size in enumerate(x.shape))
        if shape != x.shape:
            filled[id(x)] = x.new_zeros(shape)
    if not filled:
        return None
    result: _Examples = pytree.tree_map(lambda x: filled.get(id(x), x), examples)
    return result
