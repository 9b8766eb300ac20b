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

from docc.errors import GraphError
from docc.ops.arithmetic import clamped, is_nan
from docc.ops.creation import scalar
from docc.ops.tensor import Tensor, replaced
from docc.sdfg.dtypes import DType, float32, float64, int32, int64, uint8
from docc.sdfg.scalar import (
    FALSE,
    Const,
    Expr,
    all_of,
    cast,
    const,
    equal,
    fresh_axes,
    guarded,
    lookup,
    op,
    reduce,
    select,
)
from docc.sdfg.symbolic import Size, ceil_div, larger

Taps = list[tuple[Expr, Expr]]
"""Pixels along one dimension, as whole floats, each with its weight."""


def pixel_index(coordinate: Expr, extent: Size) -> Size:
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
        return pixel_index(select(by_pixel, special, cast(general, float32)), self.old)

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
    are_bytes = x.dtype is uint8 and len(size) == 2
    if mode not in ("linear", "cubic") or not (x.dtype.is_float or are_bytes):
        raise GraphError(
            f"only floats and images of uint8 can be resized, linear or cubic; got {x} and {mode!r}"
        )
    result = x
    for dim, stretch in reversed(_stretches(x, size, factors, align_corners).items()):
        if not (antialias or are_bytes):
            result = _interpolated(result, dim, stretch, mode)
        elif stretch.old != stretch.new:
            wide = float64 if are_bytes else x.dtype.arithmetic
            window = (_widened if antialias else _merged)(x, stretch, mode, wide)
            result = _filtered(result, dim, window)
    return result if result.dtype is x.dtype else x.map(result.shape, result.at)


def _interpolated(x: Tensor, dim: int, stretch: _Stretch, mode: str) -> Tensor:
    wide = x.dtype.arithmetic

    def element(*at: Size) -> Expr:
        taps = stretch.taps(at[dim], mode, wide)
        return _sum([x.wide(*replaced(at, dim, pixel_index(p, stretch.old))) * w for p, w in taps])

    return x.map(replaced(x.shape, dim, stretch.new), element, wide)


@dataclass(frozen=True)
class _Window:
    """The old pixels that each new one sums, as tables that all rows share."""

    pixels: Tensor
    """[new, tap], with -1 for a tap that does not count."""
    weights: Tensor


def _widened(x: Tensor, stretch: _Stretch, mode: str, wide: DType) -> _Window:
    """When shrinking, the kernel widens with the step, so that every old pixel counts."""
    step, radius = stretch.step(wide), 1 if mode == "linear" else 2
    width = op("max", step, 1)
    reach = width * radius
    if isinstance(reach, Const):
        most: Size = math.ceil(reach.value)
    else:
        old, new = (n - stretch.align_corners for n in (stretch.old, stretch.new))
        most = larger(ceil_div(old * radius, larger(new, 1)), radius)
    (tap,) = fresh_axes([2 * most + 1])

    def centre(i: Size) -> Expr:
        return step * (scalar(i, wide) + 0.5)

    def pixel(i: Size, k: Size) -> Expr:
        at = op("max", op("trunc", centre(i) - reach + 0.5), 0) + k
        return select(at < op("min", op("trunc", centre(i) + reach + 0.5), stretch.old), at, -1)

    def weight(i: Size, k: Size) -> Expr:
        t = op("abs", (pixel(i, k) - centre(i) + 0.5) * (1 / width))
        cubic = select(t < 1, _cubic(t, -0.5, True), select(t < 2, _cubic(t, -0.5, False), 0))
        return select(pixel(i, k) < 0, 0, op("max", 1 - t, 0) if mode == "linear" else cubic)

    def share(i: Size, k: Size) -> Expr:
        whole = reduce("add", [tap], weight(i, tap))
        return select(equal(whole, 0), weight(i, k), weight(i, k) / whole)

    shape = stretch.new, tap.extent
    return _Window(x.map(shape, pixel, int64), x.map(shape, share, wide))


def _merged(x: Tensor, stretch: _Stretch, mode: str, wide: DType) -> _Window:
    """The plain taps. Those that meet at the border are added up, and only the last counts."""

    def taps(i: Size) -> Taps:
        found: Taps = []
        for pixel, weight in stretch.taps(i, mode, wide):
            at = clamped(pixel, 0, scalar(stretch.old - 1, wide))
            if found:
                before, earlier = found.pop()
                found.append((select(equal(before, at), -1, before), earlier))
                weight = select(equal(before, at), earlier + weight, weight)
            found.append((at, weight))
        return found

    def table(column: int, dtype: DType) -> Tensor:
        def element(i: Size, k: Size) -> Expr:
            choices = [tap[column] for tap in taps(i)]
            return _sum([select(equal(k, n), choice, 0) for n, choice in enumerate(choices)])

        return x.map((stretch.new, 2 if mode == "linear" else 4), element, dtype)

    return _Window(table(0, int64), table(1, wide))


def _filtered(x: Tensor, dim: int, window: _Window) -> Tensor:
    old, new = x.shape[dim], window.pixels.shape[0]
    (tap,) = fresh_axes(window.pixels.shape[1:])
    weights, bits = _in_fixed_point(window.weights) if x.dtype is uint8 else (window.weights, None)

    def element(*at: Size) -> Expr:
        pixel = window.pixels.at(at[dim], tap)
        value = cast(x.at(*replaced(at, dim, pixel_index(pixel, old))), weights.dtype)
        total = reduce("add", [tap], select(pixel < 0, 0, value * weights.at(at[dim], tap)))
        if bits is not None:
            total = cast(clamped(op("shr", total + op("shl", 1, bits - 1), bits), 0, 255), uint8)
        # PyTorch skips a dimension whose size stays.
        stays = equal(old, new)
        return select(stays, cast(guarded(x.at(*at), stays), total.dtype), total)

    return x.map(replaced(x.shape, dim, new), element, uint8 if bits is not None else weights.dtype)


def _in_fixed_point(weights: Tensor) -> tuple[Tensor, Expr]:
    """As PyTorch has them for bytes: with as many bits, up to 22, as let the largest fit int16."""
    i, k = fresh_axes(weights.shape)
    largest = weights.map((), lambda: reduce("max", [i, k], weights.at(i, k))).at()
    fitting = [cast(largest * 2**count + 0.5 < 2**15, int32) for count in range(1, 23)]
    bits = weights.map((), lambda: _sum(fitting), int32).at()

    def rounded(*at: Size) -> Expr:
        scaled = weights.at(*at) * cast(op("shl", 1, bits), weights.dtype)
        return select(scaled < 0, scaled - 0.5, scaled + 0.5)

    return weights.map(weights.shape, rounded, int32), bits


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
            value, weight = (
                x.wide(n, c, *map(pixel_index, pixels, image)),
                fold(Expr.__mul__, weights),
            )
            # An infinite coordinate has the weight NaN, which PyTorch lets count only in 2-D.
            outside = weight * 0 if len(image) == 2 else 0
            terms.append(select(inside, value * weight, outside))
        return _sum(terms)

    return x.map((*x.shape[:2], *grid.shape[1:-1]), element)
