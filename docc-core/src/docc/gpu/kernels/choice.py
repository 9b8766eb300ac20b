"""Two kernels for one node, of which each call launches one.

A language model's code serves both a prompt and a single token, and no kernel suits both.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from docc.gpu.kernels.writer import GpuOperation
from docc.passes.implement import Planned
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Library
from docc.sdfg.symbolic import Size, smaller

FEW_ROWS = 4


@dataclass(frozen=True)
class ByRows(Planned):
    """`few` runs if the first operand has at most `FEW_ROWS` rows, and else `many`.

    Without `many`, such a call leaves the result unwritten, and nothing may use it.
    """

    few: GpuOperation
    many: GpuOperation | None = None
    extra: int = 0
    """How many of the last operands are for `few` alone."""

    def expand(self, graph: Graph, *operands: Field) -> Field:
        return (self.many or self.few).expand(graph, *operands[: len(operands) - self.extra])

    def cases(self, node: Library) -> Iterator[tuple[str, Library, Size]]:
        """The name of each, its node, and 1 for a call that launches it, or else 0."""
        are_many = smaller(node.operands[0].shape[-2] // (FEW_ROWS + 1), 1)
        yield "few", replace(node, operation=self.few), 1 - are_many
        if self.many:
            operands = node.operands[: len(node.operands) - self.extra]
            yield "many", replace(node, operation=self.many, operands=operands), are_many
