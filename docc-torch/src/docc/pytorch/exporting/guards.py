"""The conditions on the shapes of the inputs under which a traced graph is the model."""

from __future__ import annotations

import sympy
from torch._export.non_strict_utils import _override_builtin_ops
from torch.export import ExportedProgram

from docc.errors import UnsupportedError
from docc.pytorch.exporting import size_one
from docc.pytorch.exporting.sizes import DynamicSizes
from docc.pytorch.exporting.sources import graph_arguments, inputs_of, user_positions


def of_operators(
    program: ExportedProgram, sizes: DynamicSizes, layouts_matter: bool
) -> list[sympy.Basic]:
    """What decomposing the program has assumed."""
    # PyTorch's C++ asks whether a size is 1 to lay out nearly every result, which changes no
    # value. Its decompositions in Python may have a case of their own there, and so has `squeeze`.
    kept = sizes.conditions() if layouts_matter else sizes.branches()
    guards = [g for g in sizes.conditions() if g in kept or not size_one.only_excludes_one(g)]
    return [*guards, *size_one.unsqueezed(program, sizes)]


def of_model(program: ExportedProgram, sizes: DynamicSizes) -> list[sympy.Basic]:
    """What `torch.export` has assumed, of a model that is not at hand."""
    return [*_recorded(program, sizes), *size_one.of_program(program, sizes)]


def _recorded(program: ExportedProgram, wanted: DynamicSizes) -> list[sympy.Basic]:
    """A program keeps them as Python. Running that on new symbols turns it into formulas."""
    if not program._guards_code:
        return []
    check = getattr(program.module(), "_guards_fn", None)
    if check is None:
        raise UnsupportedError("the program has conditions on shapes, but no example_inputs")
    sizes, inputs = DynamicSizes.of(program), inputs_of(program)
    arguments = graph_arguments(program, inputs, [sizes.fake(source.example) for source in inputs])
    # The guards spell `torch.sym_min` as Python's `min`, which would branch on the example.
    with _override_builtin_ops():
        check(*(arguments[position] for position in user_positions(program)))
    renamed = dict(zip(sizes.dimensions, wanted.dimensions, strict=True))
    return [fact.xreplace(renamed) for fact in sizes.conditions()]
