"""The conditions on the shapes of the inputs under which a traced graph is the model."""

from __future__ import annotations

from collections.abc import Sequence

import sympy
import torch
from torch._export.non_strict_utils import _override_builtin_ops
from torch.export import ExportedProgram

from docc.errors import UnsupportedError
from docc.pytorch.exporting import size_one
from docc.pytorch.exporting.sizes import DynamicSizes
from docc.pytorch.exporting.sources import Source, graph_arguments, user_positions


def conditions(
    program: ExportedProgram,
    model: torch.nn.Module | None,
    inputs: Sequence[Source],
    sizes: DynamicSizes,
) -> list[sympy.Basic]:
    """The guards of both tracings, and what keeps out each size of 0 or 1 that is not proven."""
    # PyTorch's C++ asks whether a size is 1 to lay out nearly every result, which changes no
    # value. Its decompositions in Python may have a case of their own there, and so has `squeeze`.
    branches = sizes.branches()
    guards = [g for g in sizes.conditions() if g in branches or not size_one.only_excludes_one(g)]
    guards += size_one.unsqueezed(program, sizes)
    of_model = _guards_of_model(program, inputs, sizes)
    if model is None:
        return [*guards, *of_model, *size_one.of_program(program, sizes)]
    # Code often asks whether a size is 1 to no effect, as attention does before it masks.
    guards += [_unless_one(guard) for guard in of_model if not size_one.only_excludes_one(guard)]
    return [*guards, *size_one.of_module(model, program, inputs, sizes, guards)]


def _unless_one(guard: sympy.Basic) -> sympy.Basic:
    """A reshape leaves guards such as `n * m != m`. The size 1 has a proof of its own."""
    failing = (s for s in guard.free_symbols if guard.xreplace({s: sympy.S.One}) is sympy.false)
    return sympy.Or(*(sympy.Eq(symbol, 1) for symbol in failing), guard)


def _guards_of_model(
    program: ExportedProgram, inputs: Sequence[Source], wanted: DynamicSizes
) -> list[sympy.Basic]:
    """A program keeps them as Python. Running that on new symbols turns it into formulas."""
    if not program._guards_code:
        return []
    check = getattr(program.module(), "_guards_fn", None)
    if check is None:
        raise UnsupportedError("the program has conditions on shapes, but no example_inputs")
    sizes = DynamicSizes.of(program, inputs, wanted.zeros)
    arguments = graph_arguments(program, inputs, [sizes.fake(source.example) for source in inputs])
    # The guards spell `torch.sym_min` as Python's `min`, which would branch on the example.
    with _override_builtin_ops():
        check(*(arguments[position] for position in user_positions(program)))
    renamed = dict(zip(sizes.dimensions, wanted.dimensions, strict=True))
    return [fact.xreplace(renamed) for fact in sizes.conditions()]
