"""The products that `quantize` may round, and the notes that a front end can put on them.

A note is an operation that wraps the product and means the same, so it passes through fusion
unharmed. `quantize_products` takes it off.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from docc.passes.usage import constants
from docc.sdfg.dtypes import float32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import SDFG, Field, Library, Operation
from docc.sdfg.operations import Conv, Matmul
from docc.sdfg.scalar import memlets
from docc.sdfg.symbolic import Symbol, hint, volume
from docc.sdfg.terms import free

_DEEPEST = 1 << 16
"""A sum of this many terms of at most 255 * 127 still fits in int32."""
_FEWEST_CHANNELS = 8
"""A convolution over fewer reads raw data. Sound needs more than 8 bits, but photos do not."""
_SHORTEST_ROW = 16
"""Of a window over colours, in weights. With fewer, integers are no faster."""


@dataclass(frozen=True)
class Noted(Operation):
    product: Matmul | Conv

    def expand(self, graph: Graph, *operands: Field) -> Field:
        return self.product.expand(graph, *operands[:2])

    def preferred_order(self, rank: int) -> Sequence[int]:
        return self.product.preferred_order(rank)

    def scalable(self, rank: int) -> tuple[int, int, int]:
        return self.product.scalable(rank)


@dataclass(frozen=True)
class Excluded(Noted):
    """It stays as it is."""


@dataclass(frozen=True)
class Calibrated(Noted):
    """Two more operands say how to round the first: a step for each channel, and one zero."""


def channel_axis(node: Library) -> int:
    """The axis of the first operand whose elements the product mixes."""
    return 1 if isinstance(node.operation, Conv) else len(node.axes) - 1


def layers(sdfg: SDFG) -> Iterator[tuple[int, Library]]:
    """With their positions in the body."""
    constant = constants(sdfg)
    for position, node in enumerate(sdfg.body):
        if isinstance(node, Library) and is_layer(node, constant):
            yield position, node


def is_layer(node: Library, constant: set[str]) -> bool:
    """Whether the node multiplies what changes from call to call by weights, and may be rounded."""
    if not isinstance(node.operation, Matmul | Conv) or node.result.dtype is not float32:
        return False
    x, weight = node.operands
    if _is_constant(x, constant) or not _is_constant(weight, constant):
        return False
    if isinstance(node.operation, Matmul):
        return hint(weight.shape[-2]) <= _DEEPEST
    # Depthwise filters have few weights, and channels whose ranges differ too much for one step.
    is_dense = node.operation.groups == 1 and hint(volume(weight.shape[1:])) <= _DEEPEST
    return is_dense and (hint(weight.shape[1]) >= _FEWEST_CHANNELS or reads_colours(node))


def reads_colours(node: Library) -> bool:
    """Whether it is a convolution with a wide window over a photo."""
    match node.operation, node.operands[1].shape:
        case Conv(dilation=(_, 1)), (_, 3 | 4 as colours, _, int(wide)):
            return colours * wide >= _SHORTEST_ROW
    return False


def exclude_layers(sdfg: SDFG, parameters: Collection[str]) -> SDFG:
    """Those whose weights come from any of these containers, and the tables among those."""
    body, derived = [*sdfg.body], set(parameters)
    for node in body:
        if derived.intersection(node.reads):
            derived.update(node.writes)
    for position, node in layers(sdfg):
        if any(access.container in derived for access in memlets(node.operands[1].value)):
            body[position] = noted(node, Excluded)
    exact = {name: replace(sdfg.containers[name], is_table=False) for name in parameters}
    return replace(sdfg, containers={**sdfg.containers, **exact}).with_body(body)


def noted(node: Library, note: type[Noted], *operands: Field) -> Library:
    assert isinstance(node.operation, Matmul | Conv)
    return replace(node, operation=note(node.operation), operands=(*node.operands, *operands))


def _is_constant(operand: Field, constant: set[str]) -> bool:
    sized = any(isinstance(v, Symbol) for x in (*operand.axes, operand.value) for v in free(x))
    return not sized and all(access.container in constant for access in memlets(operand.value))
