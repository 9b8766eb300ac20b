"""Whether a program's results depend on `reshape` or its like giving a copy or a view.

That differs from size to size, and a write shows only through a view. The operators of both traces
are equal, and size-oblivious tracing takes the copy without leaving a guard.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._library.utils import zip_schema
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import make_contiguous_strides_for
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from docc.pytorch.translate.layouts import storage_of
from docc.pytorch.translate.scope import fake

aten = torch.ops.aten
_RESHAPES = aten.reshape, aten.reshape_as, aten.flatten, aten.ravel


@dataclass(eq=False)
class _Memory:
    copies: dict[fx.Node, _Memory] = field(default_factory=dict)
    """What may be the same at some sizes, by the node that makes it. They all share this dict."""
    has_missed_a_write: bool = False


def doubtful_copies(program: ExportedProgram) -> list[fx.Node]:
    """Those where one of the result and its original is written, and the other read afterwards."""
    walk, specs = _Walk(), program.graph_signature.input_specs
    given = [_Memory() for _ in specs]
    walk.through(program.graph_module, given)
    # The next call reads the buffers.
    walk.read([x for x, s in zip(given, specs, strict=True) if s.kind is not InputKind.USER_INPUT])
    return [node for node in walk.doubted if _may_copy(node)]


class _Walk:
    def __init__(self) -> None:
        self.doubted: dict[fx.Node, _Memory] = {}

    def read(self, values: Any) -> None:
        for memory in tree_leaves(values):
            if isinstance(memory, _Memory) and memory.has_missed_a_write:
                self.doubted |= memory.copies

    def through(self, module: fx.GraphModule, operands: Sequence[Any]) -> Any:
        """Gives the memory of the graph's results."""
        held = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=False))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                held[node] = operator.attrgetter(node.target)(module)
            elif node.op != "placeholder":
                held[node] = self._result(node, held)
                self.read([held[x] for x in node.all_input_nodes])
        return held[module.graph.output_node()]

    def _result(self, node: fx.Node, held: dict[fx.Node, Any]) -> Any:
        args: Any = fx.map_arg(node.args, held.get)
        if node.op == "output":
            return args[0]
        if node.target is operator.getitem:
            return args[0][args[1]] if isinstance(args[0], Sequence) else args[0]
        if isinstance(node.target, HigherOrderOperator):
            # A nested graph takes the last of the arguments.
            leaves, results = tree_leaves(args), _Memory()
            for nested in (x for x in leaves if isinstance(x, fx.GraphModule)):
                count = len(nested.graph.find_nodes(op="placeholder"))
                results = self.through(nested, leaves[len(leaves) - count :])
            return results
        if not isinstance(node.target, OpOverload):
            return _Memory()
        arguments = zip_schema(node.target._schema, args, fx.map_arg(node.kwargs, held.get))
        written = tree_leaves([x for argument, x in arguments if argument.is_write])
        for memory in (x for x in written if isinstance(x, _Memory)):
            for other in memory.copies.values():
                other.has_missed_a_write |= other is not memory
        if written and all(result.is_write for result in node.target._schema.returns):
            return written if len(written) > 1 else written[0]
        viewed = next(filter(lambda x: _may_view(node, x), node.all_input_nodes), None)
        if viewed is None or not isinstance(original := held[viewed], _Memory):
            return _Memory()
        if not _may_copy(node):
            return original
        original.copies.setdefault(viewed, original)
        return original.copies.setdefault(node, _Memory(original.copies))


def _may_view(node: fx.Node, operand: fx.Node) -> bool:
    """The fake tensors of a saved program share no storage, so the operator is asked too."""
    op: Any = node.target
    if op.is_view or torch.Tag.maybe_aliasing_or_mutating in op.tags:
        return True
    return not _storages(node).isdisjoint(_storages(operand))


def _storages(node: fx.Node) -> Set[object]:
    """A tensor under `vmap` has none of its own."""
    tensors = (x for x in tree_leaves(fake(node)) if isinstance(x, torch.Tensor))
    return {storage_of(torch.func.debug_unwrap(x)) for x in tensors} - {None}


def _may_copy(node: fx.Node) -> bool:
    """Whether an operator that may view its operand copies it at some sizes only."""
    packet = getattr(node.target, "overloadpacket", None)
    formats = {x for x in tree_leaves((node.args, node.kwargs)) if type(x) is torch.memory_format}
    if packet in (aten.contiguous, aten.to) and formats - {torch.preserve_format}:
        return bool(has_free_symbols(fake(node.args[0])))
    if packet not in (*_RESHAPES, aten.contiguous):
        return False
    return bool(has_free_symbols(x := fake(node.args[0]))) and not all(_are_row_major(x))


def _are_row_major(x: torch.Tensor) -> Iterator[bool]:
    """For each dimension, whether that is so at all sizes."""
    for d, usual in enumerate(make_contiguous_strides_for(x.shape)):
        facts = x.shape[d] == 1, x.stride(d) == usual, x.stride(d) == math.prod(x.shape[d + 1 :])
        yield any(map(statically_known_true, facts))
