"""Turns a formula for one element into an operator that promotes and broadcasts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from docc.errors import GraphError
from docc.ops.creation import scalar
from docc.ops.promotion import broadcast_shapes, result_type
from docc.ops.tensor import Element, Operand, Tensor, differ
from docc.ops.views import expand
from docc.sdfg import Shape
from docc.sdfg.dtypes import DTYPES, DType, boolean, float32, uint64
from docc.sdfg.scalar import Expr, bitcast, cast, op, select, widen
from docc.sdfg.symbolic import Size

Formula = Callable[..., Expr]


@dataclass(frozen=True)
class Pointwise:
    """The formula gets its operands in one type, with half precision widened to float32."""

    formula: Formula
    floating: bool = False
    """Integers and bools become floats first."""
    predicate: bool = False
    """The result is a bool."""
    rounded: bool = False
    """Scalars are rounded to half precision before they meet a tensor of that type."""

    def __call__(self, *operands: Operand, dtype: DType | None = None) -> Tensor:
        """`dtype` overrides the type in which the operands meet."""
        common = dtype or result_type(*operands)
        if self.floating and not common.is_float:
            common = float32
        first, shape = _meeting(*operands)
        readers = [_reader(x, shape, common, self.rounded) for x in operands]
        return first.map(
            shape,
            lambda *at: self.formula(*(widen(read(*at)) for read in readers)),
            boolean if self.predicate else common,
        )


def floating(formula: Formula) -> Pointwise:
    return Pointwise(formula, floating=True)


def predicate(formula: Formula) -> Pointwise:
    return Pointwise(formula, predicate=True, rounded=True)


def rounded(formula: Formula) -> Pointwise:
    return Pointwise(formula, rounded=True)


def _meeting(*operands: Operand) -> tuple[Tensor, Shape]:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not tensors:
        raise GraphError(f"one of the operands must be a tensor, but they are {list(operands)}")
    if any(x.graph is not tensors[0].graph for x in tensors):
        raise GraphError("the operands belong to different graphs")
    return tensors[0], broadcast_shapes(*(x.shape for x in tensors))


def _reader(x: Operand, shape: Shape, dtype: DType, rounded: bool = True) -> Element:
    wanted = dtype if rounded or (isinstance(x, Tensor) and x.rank) else dtype.arithmetic
    if isinstance(x, Tensor):
        broadcast = expand(x, shape)
        return lambda *at: cast(broadcast.at(*at), wanted)
    return lambda *_: scalar(x, wanted)


def where(condition: Tensor, a: Operand, b: Operand, dtype: DType | None = None) -> Tensor:
    common = dtype or result_type(a, b)
    first, shape = _meeting(condition, a, b)
    readers = _reader(condition, shape, boolean), *(_reader(x, shape, common) for x in (a, b))

    def element(*at: Size) -> Expr:
        test, yes, no = (read(*at) for read in readers)
        return select(test, yes, no)

    return first.map(shape, element, common)


def convert(x: Tensor, dtype: DType) -> Tensor:
    """An explicit cast. See `docc.sdfg.primitives.convert` for values that do not fit."""
    return x if x.dtype is dtype else converted(x, dtype).stored()


def converted(x: Tensor, dtype: DType) -> Tensor:
    """The same as a view, for an operator that converts its operand on the way."""
    return x if x.dtype is dtype else x.view(x.shape, lambda *at: cast(x.at(*at), dtype), dtype)


def reinterpret(x: Tensor, dtype: DType) -> Tensor:
    """The same bytes, lowest first, as another type. The last dimension changes to fit."""
    old, new = x.dtype.bytes, dtype.bytes
    resizable = x.rank and not differ(x.shape[-1] * old % new, 0)
    if (dtype is boolean) != (x.dtype is boolean) or (old != new and not resizable):
        raise GraphError(f"cannot read the bits of {x} as {dtype}")
    if old == new:
        return x.map(x.shape, lambda *at: bitcast(x.at(*at), dtype), dtype)

    def element(*at: Size) -> Expr:
        def bits(column: Size) -> Expr:
            return cast(bitcast(x.at(*at[:-1], column), DTYPES[f"uint{8 * old}"]), uint64)

        first, offset = at[-1] * new // old, at[-1] * new % old
        word = op("shr", bits(first), 8 * offset)
        for part in range(1, new // old):
            word = word | op("shl", bits(first + part), 8 * old * part)
        return bitcast(cast(word, DTYPES[f"uint{8 * new}"]), dtype)

    return x.map((*x.shape[:-1], x.shape[-1] * old // new), element, dtype)
