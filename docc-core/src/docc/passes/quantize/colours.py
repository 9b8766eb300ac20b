"""Lets a convolution over a few channels, such as a photo's colours, multiply integers.

Integer instructions take eight channels at once. So each row of the window, whose pixels lie side
by side in memory, counts as the channels of a window that is one pixel wide:

    [filters, 3, 7, 7]    becomes    [filters, 24, 7, 1]     with 21 weights and 3 zeros in a row
"""

from __future__ import annotations

from dataclasses import replace

from docc.passes.quantize.activations import Activations
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field
from docc.sdfg.operations import Conv
from docc.sdfg.scalar import Expr, guarded, op
from docc.sdfg.symbolic import Size, ceil_div, hint, round_up


def rows_as_channels(
    graph: Graph, conv: Conv, image: Activations, weight: Field
) -> tuple[Conv, Activations, Field]:
    """A convolution without padding that gives the same result, and its operands."""
    filters, colours, tall, wide = map(hint, weight.shape)
    channels = hint(round_up(colours * wide, 8))
    # The zeros meet pixels beyond the window, which must exist.
    beyond = hint(ceil_div(channels, colours)) - wide
    padded = image.padded(graph, (conv.padding[0], conv.padding[1] + beyond))
    n, _, height, _ = padded.integers.shape
    width = conv.shape(image.integers.shape, weight.shape)[-1]

    def pixel(n: Size, k: Size, y: Size, x: Size) -> Expr:
        return padded.integers.at(n, k % colours, y, beyond + x * conv.stride[1] + k // colours)

    def tap(o: Size, k: Size, y: Size, _: Size) -> Expr:
        return guarded(weight.at(o, k % colours, y, k // colours), op("lt", k, colours * wide))

    return (
        Conv((conv.stride[0], 1), (0, 0), (conv.dilation[0], 1), 1),
        replace(padded, integers=Field.of((n, channels, height, width), pixel)),
        Field.of((filters, channels, tall, 1), tap),
    )
