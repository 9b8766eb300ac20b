"""Whether an ExportedProgram is still its model where dynamic sizes are 1, or 0.

By default `torch.export` takes each dynamic size to be at least 2, so Python's `if n == 1` leaves
no guard and no other mark. A size of 1 is therefore refused unless something proves it. Where the
module is at hand, `paths.py` traces it again.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config

from docc.pytorch.exporting.sizes import DynamicSizes, roots_of, solved
from docc.pytorch.exporting.sources import inputs_of
from docc.pytorch.translate.scope import fake

SQUEEZES = torch.ops.aten.squeeze, torch.ops.aten.squeeze_, torch.ops.aten.squeeze_copy


def size_oblivious(on: bool = True) -> AbstractContextManager[None]:
    patch: AbstractContextManager[None] = shape_config.patch(backed_size_oblivious=on)  # type: ignore[attr-defined]
    return patch


def only_excludes_one(guard: sympy.Basic) -> bool:
    if isinstance(guard, sympy.Ne):
        return bool(guard.lhs.is_Symbol and guard.rhs == 1)
    return isinstance(guard, sympy.StrictLessThan) and guard.lhs == 1 and guard.rhs.is_Symbol


def unsqueezed(program: ExportedProgram, sizes: DynamicSizes) -> Iterator[sympy.Basic]:
    """Even size-oblivious tracing assumes, with no guard, that `squeeze` leaves a dynamic size."""
    graphs = (x.graph for x in program.graph_module.modules() if hasattr(x, "graph"))
    for node in (node for graph in graphs for node in graph.nodes):
        if getattr(node.target, "overloadpacket", None) in SQUEEZES:
            for size in squeezed_sizes(fake(node.args[0]), *node.args[1:], **node.kwargs):
                fact = sympy.Ne(size.node.expr.xreplace(sizes.renewed), 1)
                if sizes.knows(fact) and fact is not sympy.true:
                    yield solved(fact)


def squeezed_sizes(x: torch.Tensor, dim: Any = None) -> list[Any]:
    """The symbolic ones among those that a squeeze would drop if they were 1."""
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    sizes: list[Any] = [x.shape[d] for d in dims if x.ndim]
    return [size for size in sizes if isinstance(size, torch.SymInt)]


def of_program(program: ExportedProgram, sizes: DynamicSizes) -> list[sympy.Basic]:
    """The conditions for a program whose module is not at hand."""
    doubtful = _may_be_one(sizes)
    if not doubtful or _was_oblivious(program) or _is_made_of_torch_nn(program):
        return []
    logging.getLogger("docc").warning(
        "docc: this export refuses the size 1 for %s. torch.export assumed sizes from 2 up, so the "
        "program does not show what its model does at 1. Give docc.pytorch.export the module "
        "itself, or trace an example of size 1 under "
        "torch.fx.experimental._config.patch(backed_size_oblivious=True).",
        ", ".join(sizes.dimensions[symbol].name for symbol in doubtful),
    )
    return [sympy.Ne(s, 1) for s in doubtful] + [sympy.Ne(s, 0) for s in _may_be_zero(sizes)]


def _may_be_one(sizes: DynamicSizes) -> list[sympy.Symbol]:
    return [symbol for symbol, (low, _) in sizes.ranges.items() if low <= 1]


def _may_be_zero(sizes: DynamicSizes) -> list[sympy.Symbol]:
    return [symbol for symbol, (low, _) in sizes.ranges.items() if low == 0]


def _was_oblivious(program: ExportedProgram) -> bool:
    """An example of size 0 or 1 shows it. So does a symbol's range, until the program is saved."""
    return any(
        (node.expr.is_Symbol and node.hint in (0, 1))
        or (
            node.expr in node.shape_env.var_to_sources
            and node.shape_env.var_to_range[node.expr].lower < 2
        )
        for _, node in roots_of(inputs_of(program)).values()
    )


def _is_made_of_torch_nn(program: ExportedProgram) -> bool:
    """PyTorch's own layers compute the same at every size."""
    stacks = (node.meta.get("nn_module_stack", {}) for node in program.graph.nodes)
    kinds = {path: str(kind) for stack in stacks for path, kind in stack.values()}
    paths = (entry.fqn for entry in program.module_call_graph)
    return all(kinds.get(path, "").startswith("torch.nn.modules.") for path in paths)
