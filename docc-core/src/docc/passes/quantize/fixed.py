"""Keeps calibrated images in bytes from one convolution to the next.

    t = relu(conv(x));  y = conv(round(t)) + t

becomes

    q = round(relu(conv(x)));  y = conv(q) + restored(q)

The floats are then never stored, since fusion makes the rounding the first layer's epilogue.
"""

from __future__ import annotations

from functools import cache

from docc.passes.layers import Calibrated
from docc.passes.quantize.activations import Activations, restored, round_to_fixed_steps
from docc.passes.usage import Usage
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import SDFG, Field, Library, Node, Role
from docc.sdfg.operations import Conv
from docc.sdfg.scalar import Expr, Memlet, cast, guarded
from docc.sdfg.terms import Term, Visit, rewrite


class FixedSteps:
    def __init__(self, sdfg: SDFG, graph: Graph) -> None:
        self._graph, self._rounded = graph, cache(self._round)
        usage = Usage(sdfg)
        # The transients that only calibrated convolutions read, each with one that rounds it.
        self._rounded_by: dict[str, Library] = {}
        for node in filter(_is_calibrated_conv, sdfg.body):
            assert isinstance(node, Library)
            if isinstance(image := node.operands[0].value, Memlet):
                container = sdfg.containers[image.container]
                readers = (usage.nodes[at] for at in usage.readers[container.name])
                is_whole = container.role is Role.TRANSIENT and container.field == node.operands[0]
                if is_whole and all(map(_is_calibrated_conv, readers)):
                    self._rounded_by.setdefault(container.name, node)

    def operand(self, node: Library) -> Activations:
        """The first one of a `Calibrated` layer, rounded."""
        x, _, steps, zero, *_ = node.operands
        return self._rounded(x, 1 if _is_calibrated_conv(node) else len(x.axes) - 1, steps, zero)

    def epilogue(self, node: Library) -> Expr:
        """The node's value, with the bytes in place of the floats that need not be stored."""

        def rule(term: Term, visit: Visit) -> Expr | None:
            if not isinstance(term, Memlet) or term.container not in self._rounded_by:
                return None
            layer = self._rounded_by[term.container]
            floats = restored(self.operand(layer), layer.operands[2])
            return guarded(
                cast(floats.at(*map(visit, term.indices)), term.dtype), visit(term.guard)
            )

        return rewrite(node.value, rule)

    def _round(self, x: Field, rank: int, steps: Field, zero: Field) -> Activations:
        return round_to_fixed_steps(self._graph, x, rank, steps, zero)


def _is_calibrated_conv(node: Node) -> bool:
    operation = node.operation if isinstance(node, Library) else None
    return isinstance(operation, Calibrated) and isinstance(operation.product, Conv)
