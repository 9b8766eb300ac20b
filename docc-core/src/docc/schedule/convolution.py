"""A convolution is one matrix product for each group, whose rows are the image's windows.

    y[n, g * columns + o, *pixel] = sum(windows[g, n, *pixel, *tap, c] * taps[g, *tap, c, o])

Both operands are views, so nothing is copied.
"""

from __future__ import annotations

from dataclasses import replace

from docc.sdfg.nodes import Field, Library, axes_of, positions
from docc.sdfg.operations import Conv
from docc.sdfg.scalar import Expr, all_of, guarded, within
from docc.sdfg.symbolic import Size


def as_product(node: Library, conv: Conv) -> Library:
    """The node with the operands above, over [g, n, *pixel, o]. Give it an operation for those."""
    image, weight = node.operands
    (n, _, *pixels), (filters, channels, *window) = node.shape, weight.shape
    columns, rank = filters // conv.groups, len(window)

    def sample(g: Size, batch: Size, *at: Size) -> Expr:
        pixel = conv.pixel(at[:rank], at[rank:-1])
        sides = zip(pixel, image.shape[2:], conv.padding, strict=True)
        inside = all_of(within(i, extent) for i, extent, padding in sides if padding)
        return guarded(image.at(batch, g * channels + at[-1], *pixel), inside)

    def tap(g: Size, *at: Size) -> Expr:
        return weight.at(g * columns + at[-1], at[-2], *at[:-2])

    windows = Field.of((conv.groups, n, *pixels, *window, channels), sample)
    taps = Field.of((conv.groups, *window, channels, columns), tap)
    axes = axes_of((conv.groups, n, *pixels, columns))
    g, batch, *place, o = positions(axes)
    return replace(node.over(axes, (batch, g * columns + o, *place)), operands=(windows, taps))
