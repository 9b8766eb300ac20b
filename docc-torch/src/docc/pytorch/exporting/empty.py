"""Which dynamic sizes the generated code can take as 0.

Products, reductions and reshapes are compiled for sizes from 1 up: they divide by them, or read a
first element. So a size may be 0 only if the tensors that it empties meet none of those, as with a
past that is concatenated before it is attended to. Whether the model's Python does the same at 0 is
another question, which `paths.py` answers.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from docc.pytorch.translate.scope import fake

_TAKE_EMPTY_TENSORS = {
    getattr(torch.ops.aten, name)
    for name in (
        *("cat", "concat", "concatenate", "stack"),
        *("alias", "detach", "detach_", "clone", "contiguous", "to", "_to_copy", "type_as"),
        *("permute", "t", "transpose", "unsqueeze", "expand", "slice"),
        *("arange", "zeros", "ones", "full", "new_zeros", "new_ones", "new_full"),
        *("sym_size", "sym_numel", "_assert_tensor_metadata"),
    )
}
"""Beside pointwise operators. Each is right for an empty tensor by doing nothing."""


def sizes_that_may_be_zero(program: ExportedProgram, asked: set[sympy.Symbol]) -> set[sympy.Symbol]:
    """Of the program's symbols that were `asked` to."""
    found = set(asked)
    # In `past + new`, the past may be 0 once `new` is known not to be.
    for size in sorted(_needed(program), key=lambda size: len(size.free_symbols)):
        if not _stays_positive(size, found, program):
            found -= size.free_symbols
    return found


def _needed(program: ExportedProgram) -> set[sympy.Expr]:
    """The sizes of all tensors that some operator cannot take or give empty."""
    nodes = (node for node in program.graph.nodes if not _takes_empty_tensors(node))
    return {size for node in nodes for x in (node, *node.all_input_nodes) for size in _sizes(x)}


def _takes_empty_tensors(node: fx.Node) -> bool:
    return (
        node.op != "call_function"
        or getattr(node.target, "overloadpacket", None) in _TAKE_EMPTY_TENSORS
        or torch.Tag.pointwise in getattr(node.target, "tags", ())
    )


def _sizes(node: fx.Node) -> Iterator[sympy.Expr]:
    for tensor in tree_leaves(fake(node)):
        if isinstance(tensor, torch.Tensor):
            yield from (
                n.node.expr for n in list[object](tensor.shape) if isinstance(n, torch.SymInt)
            )


def _stays_positive(
    size: sympy.Expr, zeros: Collection[sympy.Symbol], program: ExportedProgram
) -> bool:
    def allowed(symbol: sympy.Symbol) -> ValueRanges[sympy.Expr]:
        bounds = program.range_constraints.get(symbol, ValueRanges.unknown_int())
        # A least size of 2 may be one that PyTorch has assumed.
        low = 0 if symbol in zeros else 1 if bounds.lower in (0, 2) else bounds.lower
        return ValueRanges(low, bounds.upper)

    return bool(bound_sympy(size, {s: allowed(s) for s in size.free_symbols}).lower >= 1)
