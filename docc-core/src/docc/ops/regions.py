"""The operators of detectors, which read an image at places that come from data."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from docc.errors import GraphError, UnsupportedError
from docc.ops import views
from docc.ops.arithmetic import clamped
from docc.ops.creation import scalar
from docc.ops.resampling import Taps, pixel_index
from docc.ops.tensor import Tensor
from docc.sdfg.scalar import Expr, const, fresh_axes, lookup, op, reduce, select
from docc.sdfg.symbolic import Size


def _bilinear(x: Tensor, plane: Sequence[Size], rows: Taps, columns: Taps) -> Expr:
    """A pixel outside the image counts as 0."""
    (height, width), total = x.shape[2:], None
    for (y, down), (z, across) in itertools.product(rows, columns):
        value = x.wide(*plane, pixel_index(y, height), pixel_index(z, width))
        inside = (y >= 0) & (y < height) & (z >= 0) & (z < width)
        term = select(inside, down * across * value, const(0, value.dtype))
        total = term if total is None else total + term
    assert total is not None
    return total


def _neighbours(coordinate: Expr) -> Taps:
    low = op("floor", coordinate)
    return [(low, 1 - (coordinate - low)), (low + 1, coordinate - low)]


def roi_align(
    x: Tensor, boxes: Tensor, scale: float, size: Sequence[Size], samples: int, aligned: bool
) -> Tensor:
    """Each box is (image, left, top, right, bottom), and is cut into `size` bins.

    A bin is the mean of `samples` by `samples` points. With `aligned`, pixels have their centres at
    halves.
    """
    if x.rank != 4 or boxes.shape[1:] != (5,) or x.dtype is not boxes.dtype or not x.dtype.is_float:
        raise GraphError(f"the boxes {boxes} do not fit the images {x}")
    if samples <= 0:
        raise UnsupportedError("without a sampling_ratio, the number of samples depends on data")
    wide = x.dtype.arithmetic

    def places(dim: int, edge: int) -> Tensor:
        """[box, bin, sample]. A point up to one pixel outside reads the border."""

        def element(box: Size, i: Size, sample: Size) -> Expr:
            start, end = (boxes.wide(box, n) * scale - 0.5 * aligned for n in (edge, edge + 2))
            step = (end - start if aligned else op("max", end - start, 1)) / size[dim]
            at = start + step * i + (scalar(sample, wide) + 0.5) * step / samples
            extent = scalar(x.shape[2 + dim], wide)
            return select((at < -1) | (at > extent), -2, clamped(at, 0, extent - 1))

        return x.map((boxes.shape[0], size[dim], samples), element, wide)

    rows, columns = places(0, 2), places(1, 1)
    down, across = fresh_axes([samples, samples])

    def element(box: Size, channel: Size, i: Size, j: Size) -> Expr:
        plane = lookup(boxes.wide(box, 0), x.shape[0]), channel
        taps = _neighbours(rows.at(box, i, down)), _neighbours(columns.at(box, j, across))
        return reduce("add", [down, across], _bilinear(x, plane, *taps)) / samples**2

    return x.map((boxes.shape[0], x.shape[1], *size), element)


def deformed_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    bias: Tensor,
    geometry: Sequence[tuple[Size, Size, Size]],
) -> Tensor:
    """A convolution each of whose taps is moved by `offsets`, and scaled by `mask`.

    `offsets` is [n, group * tap * (down, across), *result], for groups of input channels, and
    `mask` is [n, group * tap, *result]. `geometry` has (stride, padding, dilation) for each axis.
    """
    (count, channels), (filters, depth, *window) = x.shape[:2], weight.shape
    taps, result = window[0] * window[1], offsets.shape[2:]
    groups, run = channels // depth, channels // (offsets.shape[1] // (2 * taps))

    def sampled(n: Size, channel: Size, i: Size, j: Size, *at: Size) -> Expr:
        tap = channel // run * taps + i * window[1] + j
        y, z = (
            offsets.wide(n, 2 * tap + d, *at) + (at[d] * stride - padding + (i, j)[d] * dilation)
            for d, (stride, padding, dilation) in enumerate(geometry)
        )
        value = _bilinear(x, (n, channel), _neighbours(y), _neighbours(z))
        return value if mask is None else mask.wide(n, tap, *at) * value

    patches = x.map((count, channels, *window, *result), sampled)
    columns = views.reshape(patches, (count, groups, depth * taps, result[0] * result[1]))
    product = views.reshape(weight, (groups, filters // groups, depth * taps)) @ columns
    return views.reshape(product, (count, filters, *result)) + views.reshape(bias, (filters, 1, 1))
