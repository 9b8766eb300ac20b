"""The value that operators take and give."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from docc.errors import GraphError
from docc.sdfg import Field, Graph, Shape
from docc.sdfg.dtypes import DType
from docc.sdfg.scalar import Expr, const, narrow, widen
from docc.sdfg.symbolic import Size, Sym

Scalar: TypeAlias = bool | int | float | Sym | Expr
Operand: TypeAlias = "Tensor | Scalar"
Element: TypeAlias = Callable[..., Expr]
"""Gives the element at the indices that it is called with."""


def _arithmetic(name: str, reflected: bool = False) -> Callable[..., Tensor]:
    def method(*operands: Operand) -> Tensor:
        from docc.ops import arithmetic  # That module builds on this one.

        result: Tensor = getattr(arithmetic, name)(*(operands[::-1] if reflected else operands))
        return result

    return method


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array of a graph under construction. `==` is identity: use `arithmetic.eq`."""

    graph: Graph
    field: Field
    strides: Shape | None = None
    """With `offset`: where the front end would keep the elements. Only `as_strided` asks."""
    offset: Size = 0

    @property
    def shape(self) -> Shape:
        return self.field.shape

    @property
    def dtype(self) -> DType:
        return self.field.dtype

    @property
    def rank(self) -> int:
        return len(self.field.axes)

    def at(self, *indices: Size) -> Expr:
        return self.field.at(*indices)

    def wide(self, *indices: Size) -> Expr:
        """An element, in the type in which arithmetic on it is done."""
        return widen(self.field.at(*indices))

    def view(self, shape: Iterable[Size], element: Element, dtype: DType | None = None) -> Tensor:
        """A tensor of the same graph that is only a formula. It adds no node."""
        return formula(self.graph, shape, element, dtype or self.dtype)

    def map(self, shape: Iterable[Size], element: Element, dtype: DType | None = None) -> Tensor:
        """A tensor of the same graph that one new map computes."""
        return self.view(shape, element, dtype).stored()

    def stored(self) -> Tensor:
        return self if 0 in self.shape else Tensor(self.graph, self.graph.store(self.field).field)

    def dim(self, dim: int) -> int:
        """A dimension's number, which counts from the end if negative."""
        return dimension(dim, self.rank)

    def dims(self, dims: int | Sequence[int] | None) -> tuple[int, ...]:
        """Distinct dimensions in ascending order. None stands for all of them."""
        if dims is None:
            return tuple(range(self.rank))
        chosen = [self.dim(dim) for dim in ([dims] if isinstance(dims, int) else dims)]
        if len(set(chosen)) < len(chosen):
            raise GraphError(f"a dimension is named twice in {dims}")
        return tuple(sorted(chosen)) if self.rank else ()

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", reflected=True)
    __mod__, __rmod__ = _arithmetic("remainder"), _arithmetic("remainder", reflected=True)
    __pow__, __rpow__ = _arithmetic("power"), _arithmetic("power", reflected=True)
    __floordiv__ = _arithmetic("floor_divide")
    __rfloordiv__ = _arithmetic("floor_divide", reflected=True)
    __neg__, __abs__ = _arithmetic("neg"), _arithmetic("absolute")
    __and__, __or__ = _arithmetic("bitwise_and"), _arithmetic("bitwise_or")
    __xor__, __invert__ = _arithmetic("bitwise_xor"), _arithmetic("bitwise_not")
    __lt__, __le__ = _arithmetic("lt"), _arithmetic("le")
    __gt__, __ge__ = _arithmetic("gt"), _arithmetic("ge")

    def __matmul__(self, other: Tensor) -> Tensor:
        from docc.ops.products import matmul

        return matmul(self, other)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value until its graph runs; use where()")


def formula(graph: Graph, shape: Iterable[Size], element: Element, dtype: DType) -> Tensor:
    """An empty tensor never asks for an element, so no operator has to divide by its extents."""
    shape = tuple(shape)
    if any(isinstance(extent, int) and extent < 0 for extent in shape):
        raise GraphError(f"a tensor cannot have the shape {list(shape)}")
    if 0 in shape:
        return Tensor(graph, Field.of(shape, lambda *_: const(0, dtype)))
    return Tensor(graph, Field.of(shape, lambda *at: narrow(element(*at), dtype)))


def dimension(dim: int, rank: int) -> int:
    """As in PyTorch, a tensor with no dimensions answers to 0 and -1."""
    count = max(rank, 1)
    if not -count <= dim < count:
        raise GraphError(f"a tensor of {rank} dimensions has no dimension {dim}")
    return dim % count


def replaced(items: Sequence[Size], dim: int, *new: Size) -> Shape:
    """A shape or an index, with `new` in the place of one entry."""
    return *items[:dim], *new, *items[dim + 1 :]


def differ(a: Size, b: Size) -> bool:
    """Whether two sizes are certain to be unequal. Whoever makes symbols vouches for the rest."""
    gap = a - b
    return isinstance(gap, int) and gap != 0
