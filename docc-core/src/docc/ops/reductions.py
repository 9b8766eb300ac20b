"""Reductions. Each is one map, whose stages nest where one result needs another."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from docc.errors import GraphError, UnsupportedError
from docc.ops.arithmetic import is_infinite, is_nan
from docc.ops.creation import scalar
from docc.ops.pointwise import converted
from docc.ops.tensor import Scalar, Tensor
from docc.sdfg.dtypes import DType, boolean, float32, float64, int64
from docc.sdfg.scalar import Expr, cast, equal, fresh_axes, index, op, reduce, select
from docc.sdfg.strides import dense_strides, flatten
from docc.sdfg.symbolic import Axis, Size, volume

Dims: TypeAlias = int | Sequence[int] | None


@dataclass(frozen=True)
class Fiber:
    """The elements that differ only along some dimensions. `value` stands for each of them."""

    axes: tuple[Axis, ...]
    value: Expr

    @staticmethod
    def through(x: Tensor, dims: Sequence[int], at: Sequence[Size]) -> Fiber:
        axes = fresh_axes([x.shape[dim] for dim in dims])
        running = dict(zip(dims, axes, strict=True))
        return Fiber(axes, x.wide(*(running.get(dim, i) for dim, i in enumerate(at))))

    @property
    def count(self) -> Size:
        return volume(axis.extent for axis in self.axes)

    def fold(self, name: str, body: Expr | None = None) -> Expr:
        return reduce(name, self.axes, self.value if body is None else body)

    def sum(self, body: Expr | None = None) -> Expr:
        return self.fold("add", body)

    def mean(self, body: Expr | None = None) -> Expr:
        return self.sum(body) / self.count

    def squared_deviations(self) -> Expr:
        """Two passes: the mean of squares less the squared mean cancels on offset data."""
        deviation = self.value - self.mean()
        return self.sum(deviation * deviation)

    def first(self, condition: Expr) -> Expr:
        """The position, in row-major order, of the first element that meets a condition."""
        position = flatten(self.axes, dense_strides(axis.extent for axis in self.axes))
        return self.fold("min", select(condition, index(position), self.count - 1))

    def logsumexp(self) -> Expr:
        peak = self.fold("max")
        shift = select(is_infinite(peak), 0, peak)
        return op("log", self.sum(op("exp", self.value - shift))) + shift

    def norm(self, order: float) -> Expr:
        if not isinstance(order, int | float):
            raise UnsupportedError("the order of a norm must be known at compile time")
        size = op("abs", self.value)
        if math.isinf(order):
            return op("max", self.fold("max" if order > 0 else "min", size), 0)
        if order == 0:
            return self.sum(cast(op("ne", size, 0), size.dtype))
        if order == 1:
            return self.sum(size)
        if order == 2:
            return op("sqrt", self.sum(self.value * self.value))
        return op("pow", self.sum(op("pow", size, order)), 1 / order)


def reduction(
    x: Tensor, dims: Dims, keepdim: bool, body: Callable[[Fiber], Expr], dtype: DType | None = None
) -> Tensor:
    chosen = x.dims(dims)
    kept = [dim for dim in range(x.rank) if keepdim or dim not in chosen]

    def element(*at: Size) -> Expr:
        place = dict(zip(kept, at, strict=True))
        return body(Fiber.through(x, chosen, [place.get(dim, 0) for dim in range(x.rank)]))

    return x.map([1 if dim in chosen else x.shape[dim] for dim in kept], element, dtype)


def accumulating(x: Tensor, dtype: DType | None) -> Tensor:
    """Unless a type is asked for, integers and bools are added up as int64."""
    return converted(x, dtype or (x.dtype if x.dtype.is_float else int64))


def as_floats(x: Tensor, dtype: DType | None = None) -> Tensor:
    return converted(x, dtype or (x.dtype if x.dtype.is_float else float32))


def total(
    x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    return reduction(accumulating(x, dtype), dims, keepdim, Fiber.sum)


def prod(x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    return reduction(accumulating(x, dtype), dims, keepdim, lambda fiber: fiber.fold("mul"))


def mean(x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    return reduction(as_floats(x, dtype), dims, keepdim, Fiber.mean)


def any_true(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return reduction(converted(x, boolean), dims, keepdim, lambda fiber: fiber.fold("max"))


def all_true(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return reduction(converted(x, boolean), dims, keepdim, lambda fiber: fiber.fold("min"))


def _require_elements(x: Tensor, dims: Dims) -> None:
    if any(x.shape[dim] == 0 for dim in x.dims(dims)):
        raise GraphError(f"{x} has no extreme along an empty dimension")


def amax(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    _require_elements(x, dims)
    return reduction(x, dims, keepdim, lambda fiber: fiber.fold("max"))


def amin(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    _require_elements(x, dims)
    return reduction(x, dims, keepdim, lambda fiber: fiber.fold("min"))


def _first_extreme(name: str, x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    def position(fiber: Fiber) -> Expr:
        return fiber.first(equal(fiber.value, fiber.fold(name)) | is_nan(fiber.value))

    _require_elements(x, dims)
    return reduction(x, dims, keepdim, position, int64)


def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first NaN, or else of the first of the largest elements."""
    return _first_extreme("max", x, dim, keepdim)


def argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first_extreme("min", x, dim, keepdim)


def _spread(x: Tensor, dims: Dims, correction: Scalar, keepdim: bool, root: bool) -> Tensor:
    """As in PyTorch, float32 is widened: its mean may be rounded by more than the data varies."""

    def body(fiber: Fiber) -> Expr:
        dtype = fiber.value.dtype
        freedom = op("max", scalar(fiber.count, dtype) - scalar(correction, dtype), 0)
        variance = fiber.squared_deviations() / freedom
        return op("sqrt", variance) if root else variance

    x = as_floats(x)
    return reduction(x if x.dtype.is_half else converted(x, float64), dims, keepdim, body, x.dtype)


def var(x: Tensor, dims: Dims = None, correction: Scalar = 1, keepdim: bool = False) -> Tensor:
    return _spread(x, dims, correction, keepdim, root=False)


def std(x: Tensor, dims: Dims = None, correction: Scalar = 1, keepdim: bool = False) -> Tensor:
    return _spread(x, dims, correction, keepdim, root=True)


def logsumexp(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return reduction(as_floats(x), dims, keepdim, Fiber.logsumexp)


def vector_norm(
    x: Tensor,
    order: float = 2,
    dims: Dims = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Tensor:
    return reduction(as_floats(x, dtype), dims, keepdim, lambda fiber: fiber.norm(order))
