"""Resizing images, and sampling them at given coordinates.

Coordinates are computed in the same type and order as in PyTorch: one that is rounded differently
can pick a different pixel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce as fold

from docc.errors import GraphError, UnsupportedError
from docc.ops.arithmetic import clamped, is_nan
from docc.ops.creation import scalar
from docc.ops.tensor import Tensor, replaced
from docc.sdfg.dtypes import DType, float32, float64, int64
from docc.sdfg.scalar import (
    FALSE,
    Const,
    Expr,
    all_of,
    cast,
    const,
    equal,
    fresh_axes,
    lookup,
    op,
    reduce,
    select,
)
from docc.sdfg.symbolic import Size

Taps = list[tuple[Expr, Expr]]
"""Pixels along one dimension, as whole floats, each with its weight."""


def _pixel(coordinate: Expr, extent: Size) -> Size:
    """The index nearest to a whole coordinate that lies within the image."""
    return lookup(op("min", op("max", cast(coordinate, int64), 0), extent - 1), extent)


def _cubic(distance: Expr, sharpness: float, near: bool) -> Expr:
    """Keys' kernel, for distances up to 1 if `near`, or else from 1 to 2."""
    a, t = sharpness, distance
    return (
        ((a + 2) * t - (a + 3)) * t * t + 1 if near else ((a * t - 5 * a) * t + 8 * a) * t - 4 * a
    )


def _taps(mode: str, left: Expr, fraction: Expr) -> Taps:
    if mode == "linear":
        return [(left, 1 - fraction), (left + 1, fraction)]
    distances = fraction + 1, fraction, 1 - fraction, (1 - fraction) + 1
    return [(left + (k - 1), _cubic(t, -0.75, k in (1, 2))) for k, t in enumerate(distances)]


def _sum(terms: Sequence[Expr]) -> Expr:
    return fold(Expr.__add__, terms)


@dataclass(frozen=True)
class _Stretch:
    """One dimension, resized from `old` to `new` pixels."""

    old: Size
    new: Size
    factor: float | None
    align_corners: bool

    def step(self, dtype: DType) -> Expr:
        """The distance between two new pixels, measured in old ones."""
        if self.align_corners:
            return select(op("lt", 1, self.new), scalar(self.old - 1, dtype) / (self.new - 1), 0)
        return const(1 / self.factor, dtype) if self.factor else scalar(self.old, dtype) / self.new

    def nearest(self, i: Size, exact: bool, dtype: DType, by_pixel: Expr) -> Size:
        for times in (1, 2, 4, 8):  # For these, the floats below are exact.
            if self.new == self.old * times and self.factor in (None, times):
                return i // times
        here, step = scalar(i, dtype), self.step(dtype)
        if exact:
            general = op("max", op("fma", step, here + 0.5, -0.5), 0) + 0.5
            special = (scalar(i, float32) + 0.5) * self.step(float32)
        else:
            general, special = step * here, scalar(i, float32) * self.step(float32)
            special = select(equal(self.new, 2 * self.old), scalar(i // 2, float32), special)
            special = select(equal(self.new, self.old), scalar(i, float32), special)
        return _pixel(select(by_pixel, special, cast(general, float32)), self.old)

    def taps(self, i: Size, mode: str, dtype: DType) -> Taps:
        here, step = scalar(i, dtype), self.step(dtype)
        source = step * here if self.align_corners else op("fma", step, here + 0.5, -0.5)
        if mode == "linear":
            source = select(equal(self.old, self.new), here, op("max", source, 0))
        left = op("min", op("floor", source), self.old - 1)
        taps = _taps(mode, left, clamped(source - left, 0, 1))
        if mode == "linear":  # At equal sizes PyTorch reads no neighbour, which might be NaN.
            return [(select(equal(self.old, self.new), left, p), weight) for p, weight in taps]
        return taps


def _stretches(
    x: Tensor, size: Sequence[Size], factors: Sequence[float | None] | None, align_corners: bool
) -> dict[int, _Stretch]:
    if not 0 < len(size) <= x.rank:
        raise GraphError(f"cannot resize {x} to {list(size)}")
    dims = range(x.rank - len(size), x.rank)
    return {
        dim: _Stretch(x.shape[dim], new, factor, align_corners)
        for dim, new, factor in zip(dims, size, factors or [None] * len(size), strict=True)
    }


def resize_nearest(
    x: Tensor,
    size: Sequence[Size],
    factors: Sequence[float | None] | None = None,
    exact: bool = False,
    by_pixel: Expr = FALSE,
) -> Tensor:
    """Resize the last dimensions. A factor replaces the ratio of new to old size.

    With `exact`, pixels are matched by their centres instead of their corners. `by_pixel` is the
    condition under which PyTorch takes its kernel that copies all channels of a pixel at once. That
    one rounds differently, and without `exact` it ignores the factor where a size stays or doubles.
    """
    stretches = _stretches(x, size, factors, align_corners=False)
    dtype = float64 if x.dtype is float64 else float32

    def element(*at: Size) -> Expr:
        sources = (s.nearest(at[dim], exact, dtype, by_pixel) for dim, s in stretches.items())
        return x.at(*at[: -len(size)], *sources)

    return x.map((*x.shape[: -len(size)], *size), element)


def resize(
    x: Tensor,
    size: Sequence[Size],
    mode: str = "linear",
    align_corners: bool = False,
    factors: Sequence[float | None] | None = None,
    antialias: bool = False,
) -> Tensor:
    """Interpolate along one dimension after another, the last first."""
    if mode not in ("linear", "cubic") or not x.dtype.is_float:
        raise GraphError(f"only floats can be resized, linear or cubic; got {x} and {mode!r}")
    result = x
    for dim, stretch in reversed(_stretches(x, size, factors, align_corners).items()):
        result = (_filtered if antialias else _interpolated)(result, dim, stretch, mode)
    return result if result.dtype is x.dtype else x.map(result.shape, result.at)


def _interpolated(x: Tensor, dim: int, stretch: _Stretch, mode: str) -> Tensor:
    wide = x.dtype.arithmetic

    def element(*at: Size) -> Expr:
        taps = stretch.taps(at[dim], mode, wide)
        return _sum([x.wide(*replaced(at, dim, _pixel(p, stretch.old))) * w for p, w in taps])

    return x.map(replaced(x.shape, dim, stretch.new), element, wide)


def _filtered(x: Tensor, dim: int, stretch: _Stretch, mode: str) -> Tensor:
    """When shrinking, the kernel widens with the step, so that every old pixel counts."""
    wide = x.dtype.arithmetic
    step = stretch.step(wide)
    if not isinstance(step, Const):
        raise UnsupportedError("antialiasing needs a scale that is known at compile time")
    if stretch.old == stretch.new:
        return x
    width = max(step.value, 1.0)
    reach = width * (1 if mode == "linear" else 2)
    (tap,) = fresh_axes([2 * math.ceil(reach) + 1])

    def first(i: Size) -> Expr:
        return op("max", op("trunc", step * (scalar(i, wide) + 0.5) - reach + 0.5), 0)

    def weight(i: Size, k: Size) -> Expr:
        t = op("abs", (first(i) + k - step * (scalar(i, wide) + 0.5) + 0.5) * (1 / width))
        cubic = select(t < 1, _cubic(t, -0.5, True), select(t < 2, _cubic(t, -0.5, False), 0))
        kernel = op("max", 1 - t, 0) if mode == "linear" else cubic
        return select(first(i) + k < stretch.old, kernel, 0)

    weights = x.map(
        (stretch.new, tap.extent),
        lambda i, k: weight(i, k) / reduce("add", [tap], weight(i, tap)),
        wide,
    )

    def element(*at: Size) -> Expr:
        pixel, centre = first(at[dim]) + tap, step * (scalar(at[dim], wide) + 0.5)
        inside = pixel < op("min", op("trunc", centre + reach + 0.5), stretch.old)
        value = x.wide(*replaced(at, dim, _pixel(pixel, stretch.old)))
        return reduce("add", [tap], select(inside, value * weights.at(at[dim], tap), 0))

    return x.map(replaced(x.shape, dim, stretch.new), element, wide)


def _folded_in(
    coordinate: Expr, extent: Size, padding: str, align_corners: bool, for_nan: Size = 0
) -> Expr:
    """Where a coordinate outside the image reads."""
    if padding == "zeros":
        return coordinate
    if padding == "reflection":
        low = 0 if align_corners else -0.5
        period = scalar(2 * (extent - 1 if align_corners else extent), coordinate.dtype)
        distance = op("abs", coordinate - low)
        rest = distance - op("trunc", distance / period) * period
        coordinate = op("min", rest, period - rest) + low
    return op("min", select(is_nan(coordinate), for_nan, op("max", coordinate, 0)), extent - 1)


def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """Sample [n, c, *image] at [n, *places, coordinate].

    Coordinates run from -1 to 1, and the first one belongs to the last dimension of the image.
    """
    image = x.shape[2:]
    if grid.rank != x.rank or grid.shape[-1] != len(image) or not x.dtype.is_float:
        raise GraphError(f"the grid {grid} does not fit the image {x}")
    if mode not in ("nearest", "linear", "cubic") or padding not in (
        "zeros",
        "border",
        "reflection",
    ):
        raise GraphError(f"grid_sample has no mode {mode!r} with the padding {padding!r}")

    def taps(unit: Expr, extent: Size) -> Taps:
        half = scalar(extent - 1 if align_corners else extent, unit.dtype) / 2
        source = (unit + 1) * half if align_corners else (unit + 1) * half - 0.5
        if mode != "cubic":
            # PyTorch's 2-D kernel clips NaN to the first pixel, and its 3-D kernel to the last.
            for_nan = 0 if len(image) == 2 else extent - 1
            source = _folded_in(source, extent, padding, align_corners, for_nan)
        if mode == "nearest":
            return [(op("rint", source), const(1, unit.dtype))]
        found = _taps(mode, op("floor", source), source - op("floor", source))
        if mode == "linear":
            return found
        return [(_folded_in(p, extent, padding, align_corners), weight) for p, weight in found]

    def element(n: Size, c: Size, *place: Size) -> Expr:
        units = [grid.wide(n, *place, d) for d in reversed(range(len(image)))]
        terms = []
        for corner in itertools.product(*map(taps, units, image)):
            pixels, weights = zip(*corner, strict=True)
            inside = all_of((p > -1) & (p < size) for p, size in zip(pixels, image, strict=True))
            value, weight = x.wide(n, c, *map(_pixel, pixels, image)), fold(Expr.__mul__, weights)
            # An infinite coordinate has the weight NaN, which PyTorch lets count only in 2-D.
            outside = weight * 0 if len(image) == 2 else 0
            terms.append(select(inside, value * weight, outside))
        return _sum(terms)

    return x.map((*x.shape[:2], *grid.shape[1:-1]), element)
