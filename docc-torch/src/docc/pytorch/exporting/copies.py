"""Whether a program's results depend on `reshape` or its like having made a copy.

At other sizes, such as 1, the same call gives a view, through which a write shows. The operators of
both traces are then equal, and size-oblivious tracing does not even leave a guard.
"""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from docc.pytorch.translate.layouts import storage_of
from docc.pytorch.translate.scope import fake

aten = torch.ops.aten
_MAY_COPY = aten.reshape, aten.reshape_as, aten.flatten, aten.ravel, aten.contiguous


def relies_on_a_copy(program: ExportedProgram) -> bool:
    modules = program.graph_module.modules()
    return any(_relies(x.graph) for x in modules if isinstance(x, fx.GraphModule))


def _relies(graph: fx.Graph) -> bool:
    """Whether one of a copy and its original is written, and the other read afterwards."""
    last_read: dict[object, int] = {}
    writes, copies = defaultdict(list), []
    for time, node in enumerate(graph.nodes):
        last_read |= {storage_of(fake(x)): time for x in node.all_input_nodes}
        if not isinstance(node.target, torch._ops.OpOverload):
            continue
        if node.target._schema.is_mutable:
            writes[storage_of(fake(node))].append(time)
        elif node.target.overloadpacket in _MAY_COPY and has_free_symbols(fake(node.args[0])):
            copies.append((time, storage_of(fake(node)), storage_of(fake(node.args[0]))))
    return any(
        copied < time < last_read.get(other, 0)
        for copied, new, old in copies
        if new != old
        for one, other in ((new, old), (old, new))
        for time in writes[one]
    )
