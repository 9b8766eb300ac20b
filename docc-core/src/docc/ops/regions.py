"""The operators of detectors, which read an image at places that come from data."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from docc.errors import GraphError
from docc.ops import views
from docc.ops.arithmetic import clamped, maximum
from docc.ops.creation import full, scalar
from docc.ops.loops import most, repeat
from docc.ops.pointwise import convert
from docc.ops.resampling import Taps, pixel_index
from docc.ops.tensor import Scalar, Tensor
from docc.sdfg.dtypes import boolean, float64, int64
from docc.sdfg.scalar import Expr, cast, const, equal, fresh_axes, index, lookup, op, reduce, select
from docc.sdfg.symbolic import Size

_MOST_POINTS = 1 << 12
"""Along a side of a bin. A box that needs more is a fault, where it would take hours."""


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


@dataclass(frozen=True)
class _Bins:
    """How boxes are cut along one axis of an image."""

    edge: int
    """Where a box has its start."""
    count: Size
    extent: Size
    scale: float
    samples: int
    aligned: bool

    def span(self, boxes: Tensor, box: Size) -> tuple[Expr, Expr, Expr]:
        """Where the first bin starts, its size, and its number of points."""
        start, end = (
            boxes.wide(box, self.edge + n) * self.scale - 0.5 * self.aligned for n in (0, 2)
        )
        step = (end - start if self.aligned else op("max", end - start, 1)) / self.count
        return (
            start,
            step,
            const(self.samples, step.dtype) if self.samples > 0 else op("ceil", step),
        )

    def place(self, boxes: Tensor, box: Size, i: Size, sample: Scalar) -> Expr:
        """A point up to one pixel outside reads the border. At -2 it reads nothing."""
        start, step, points = self.span(boxes, box)
        number, extent = scalar(sample, step.dtype), scalar(self.extent, step.dtype)
        at = start + step * i + (number + 0.5) * step / points
        is_void = (at < -1) | (at > extent) | ~(number < points)
        return select(is_void, -2, clamped(at, 0, extent - 1))


def _point(x: Tensor, boxes: Tensor, box: Size, channel: Size, row: Expr, column: Expr) -> Expr:
    plane = lookup(boxes.wide(box, 0), x.shape[0]), channel
    return _bilinear(x, plane, _neighbours(row), _neighbours(column))


def roi_align(
    x: Tensor, boxes: Tensor, scale: float, size: Sequence[Size], samples: int, aligned: bool
) -> Tensor:
    """Each box is (image, left, top, right, bottom), and is cut into `size` bins.

    A bin is the mean of `samples` by `samples` points, or else of about one for each pixel. With
    `aligned`, pixels have their centres at halves.
    """
    if x.rank != 4 or boxes.shape[1:] != (5,) or x.dtype is not boxes.dtype or not x.dtype.is_float:
        raise GraphError(f"the boxes {boxes} do not fit the images {x}")
    axes = [_Bins(2 - d, size[d], x.shape[2 + d], scale, samples, aligned) for d in (0, 1)]
    if samples <= 0:
        return _with_points_for_each_box(x, boxes, axes)
    rows, columns = (
        x.map((boxes.shape[0], bins.count, samples), partial(bins.place, boxes), x.dtype.arithmetic)
        for bins in axes
    )
    down, across = fresh_axes([samples, samples])

    def element(box: Size, channel: Size, i: Size, j: Size) -> Expr:
        value = _point(x, boxes, box, channel, rows.at(box, i, down), columns.at(box, j, across))
        return reduce("add", [down, across], value) / samples**2

    return x.map((boxes.shape[0], x.shape[1], *size), element)


def _with_points_for_each_box(x: Tensor, boxes: Tensor, axes: Sequence[_Bins]) -> Tensor:
    """Each step adds one point to all bins. The channels come last, so that they fill vectors."""
    wide, count = x.dtype.arithmetic, boxes.shape[0]

    def points(bins: _Bins, box: Size) -> Expr:
        return index(lookup(op("max", cast(bins.span(boxes, box)[2], int64), 0), _MOST_POINTS))

    def step(turn: Tensor, total: Tensor, x: Tensor, boxes: Tensor, across: Tensor) -> list[Tensor]:
        def place(bins: _Bins, name: str, box: Size, i: Size) -> Expr:
            return bins.place(boxes, box, i, op(name, turn.at(), op("max", across.at(box), 1)))

        rows, columns = (
            x.map((count, bins.count), partial(place, bins, name), wide)
            for bins, name in zip(axes, ("floor_div", "floor_mod"), strict=True)
        )

        def element(box: Size, i: Size, j: Size, channel: Size) -> Expr:
            at = box, channel, rows.at(box, i), columns.at(box, j)
            return total.at(box, i, j, channel) + _point(views.movedim(x, 3, 1), boxes, *at)

        return [total.map(total.shape, element)]

    down, across = (x.map([count], partial(points, bins), int64) for bins in axes)
    zeros = full(x.graph, (count, axes[0].count, axes[1].count, x.shape[1]), 0, wide)
    (total,) = repeat(most(down * across), step, [zeros], [views.movedim(x, 1, 3), boxes, across])
    mean = total / views.reshape(maximum(down * across, 1), (count, 1, 1, 1))
    return convert(views.movedim(mean, 3, 1), x.dtype)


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


def survivors(boxes: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Whether each box of [n, 4] outlasts suppression within its group. The best comes first."""

    def step(best: Tensor, alive: Tensor, boxes: Tensor, groups: Tensor) -> list[Tensor]:
        i = lookup(best.at(), boxes.shape[0])

        def area(box: Size) -> Expr:
            left, top, right, bottom = (boxes.wide(box, side) for side in range(4))
            return (right - left) * (bottom - top)

        def stays(j: Size) -> Expr:
            def overlap(axis: int) -> Expr:
                start = op("max", boxes.wide(i, axis), boxes.wide(j, axis))
                end = op("min", boxes.wide(i, axis + 2), boxes.wide(j, axis + 2))
                return op("max", end - start, 0)

            shared = overlap(0) * overlap(1)
            is_close = cast(shared / (area(i) + area(j) - shared), float64) > threshold
            is_rival = equal(groups.at(i), groups.at(j)) & (best.at() < index(j))
            return alive.at(j) & ~(alive.at(i) & is_close & is_rival)

        return [alive.map(alive.shape, stays)]

    everyone = full(boxes.graph, boxes.shape[:1], True, boolean)
    return repeat(boxes.shape[0], step, [everyone], [boxes, groups])[0]
