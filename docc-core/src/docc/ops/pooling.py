"""Pooling over the last dimensions: one map that reduces each window through guarded reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from docc.errors import GraphError
from docc.ops.arithmetic import is_nan
from docc.ops.convolution import Steps, per_dimension
from docc.ops.tensor import Tensor
from docc.sdfg import Shape
from docc.sdfg.dtypes import DType, int64
from docc.sdfg.scalar import (
    Expr,
    all_of,
    as_expr,
    equal,
    fresh_axes,
    guarded,
    index,
    op,
    reduce,
    select,
    widen,
    within,
)
from docc.sdfg.strides import dense_strides, flatten
from docc.sdfg.symbolic import Size, at_most, ceil_div, larger, smaller, volume


@dataclass(frozen=True)
class Sliding:
    """Windows of one size at equal steps, along one dimension of `extent` elements."""

    extent: Size
    taps: Size
    stride: int
    padding: int
    dilation: int
    ceil: bool

    @property
    def count(self) -> Size:
        room = self.extent + 2 * self.padding - self.dilation * (self.taps - 1) - 1
        if not self.ceil:
            return room // self.stride + 1
        # The last window may hang over the edge, but must not start in the padding.
        starts = ceil_div(self.extent + self.padding, self.stride)
        return smaller(ceil_div(room, self.stride) + 1, starts)

    def tap(self, window: Size, tap: Size) -> tuple[Size, Expr]:
        """Where a tap lies, and whether it belongs to the window."""
        position = window * self.stride + tap * self.dilation - self.padding
        return position, within(position, self.extent)

    def size(self, window: Size, with_padding: bool) -> Size:
        start, margin = window * self.stride - self.padding, self.padding if with_padding else 0
        return smaller(start + self.taps, self.extent + margin) - larger(start, -margin)


@dataclass(frozen=True)
class Adaptive:
    """`count` windows that cover a dimension evenly, and overlap where they do not divide it."""

    extent: Size
    count: Size

    @property
    def taps(self) -> Size:
        if self.extent % self.count == 0:
            return self.extent // self.count
        return smaller(ceil_div(self.extent, self.count) + 1, self.extent)

    def tap(self, window: Size, tap: Size) -> tuple[Size, Expr]:
        position = window * self.extent // self.count + tap
        return position, op("lt", tap, self.size(window, False))

    def size(self, window: Size, with_padding: bool) -> Size:
        if self.extent % self.count == 0:
            return self.taps
        return ceil_div((window + 1) * self.extent, self.count) - window * self.extent // self.count


Windows = Sequence[Sliding | Adaptive]


def sliding(
    x: Tensor,
    window: Sequence[int],
    stride: Steps | None = None,
    padding: Steps = 0,
    dilation: Steps = 1,
    ceil: bool = False,
) -> Windows:
    """Windows over the last `len(window)` dimensions. By default they touch without overlap."""
    count = len(window)
    columns = (
        _image(x, count),
        per_dimension("window", window, count, 1),
        per_dimension("stride", stride or window, count, 1),
        per_dimension("padding", padding, count, 0),
        per_dimension("dilation", dilation, count, 1),
    )
    windows = [Sliding(n, k, s, pad, d, ceil) for n, k, s, pad, d in zip(*columns, strict=True)]
    if any(at_most(along.count, 0) for along in windows):
        raise GraphError(f"the window {list(window)} is larger than the padded image {x}")
    return windows


def adaptive(x: Tensor, counts: Sequence[Size]) -> Windows:
    return list(map(Adaptive, _image(x, len(counts)), counts))


def _image(x: Tensor, count: int) -> Shape:
    if not 0 < count <= x.rank:
        raise GraphError(f"cannot pool over {count} dimensions of {x}")
    return x.shape[-count:]


class _Window:
    """The window that one element of the result looks at."""

    def __init__(self, x: Tensor, windows: Windows, at: Sequence[Size]) -> None:
        self.place = at[-len(windows) :]
        self.axes = fresh_axes([along.taps for along in windows])
        taps = [along.tap(i, k) for along, i, k in zip(windows, self.place, self.axes, strict=True)]
        self.pixel = [position for position, _ in taps]
        self.inside = all_of(inside for _, inside in taps)
        self.element = x.at(*at[: -len(windows)], *self.pixel)

    def read(self, outside: float) -> Expr:
        return widen(guarded(self.element, self.inside, outside))

    def peak(self) -> Expr:
        return reduce("max", self.axes, self.read(self.element.dtype.limits[0]))


def _pool(
    x: Tensor, windows: Windows, body: Callable[[_Window], Expr], dtype: DType | None = None
) -> Tensor:
    shape = (*x.shape[: -len(windows)], *(along.count for along in windows))
    return x.map(shape, lambda *at: body(_Window(x, windows, at)), dtype)


def max_pool(x: Tensor, windows: Windows) -> Tensor:
    return _pool(x, windows, _Window.peak)


def max_pool_indices(x: Tensor, windows: Windows) -> Tensor:
    """Where in the flattened image each window has its last NaN, or else its first maximum."""
    image = x.shape[-len(windows) :]

    def position(window: _Window) -> Expr:
        here, value = index(flatten(window.pixel, dense_strides(image))), window.read(0)
        best = window.inside & equal(value, window.peak())
        first = reduce("min", window.axes, select(best, here, volume(image)))
        last_nan = reduce("max", window.axes, select(is_nan(value), here, -1))
        return select(is_nan(window.peak()), last_nan, first)

    return _pool(x, windows, position, int64)


def avg_pool(
    x: Tensor, windows: Windows, count_padding: bool = True, divisor: Size | None = None
) -> Tensor:
    """What hangs over the padding never counts. Integers are divided towards zero."""

    def average(window: _Window) -> Expr:
        sizes = (w.size(i, count_padding) for w, i in zip(windows, window.place, strict=True))
        total = reduce("add", window.axes, window.read(0))
        count = as_expr(divisor or volume(sizes), total.dtype)
        return op("div" if x.dtype.is_float else "trunc_div", total, count)

    return _pool(x, windows, average)
