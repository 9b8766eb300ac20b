"""Reading at positions that come from data. A position out of range makes the call fail."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from docc.errors import GraphError
from docc.ops.promotion import broadcast_shapes
from docc.ops.tensor import Tensor, replaced
from docc.ops.views import expand, reshape
from docc.sdfg import Role, Shape
from docc.sdfg.dtypes import boolean, int64
from docc.sdfg.scalar import Expr, Lookup, Memlet, cast, index, lookup, select
from docc.sdfg.symbolic import Size, at_most
from docc.sdfg.terms import walk


def position(indices: Tensor, at: Sequence[Size], extent: Size, wrap: bool = False) -> Size:
    """One element of `indices` as an index. With `wrap`, a negative one counts from the end."""
    if indices.dtype.kind not in ("int", "uint"):
        raise GraphError(f"indices must be integers, but are {indices}")
    value = cast(indices.at(*at), int64)
    return lookup(select(value < 0, value + extent, value) if wrap else value, extent)


def read(x: Tensor, *indices: Size) -> Expr:
    """`x.at`, which also checks the positions that a broadcast or constant `x` has no use for."""
    value = x.at(*indices)
    used = set(walk(value))
    for place in indices:
        if isinstance(place, Lookup) and place not in used:
            value = select(cast(index(place), boolean), value, value)
    return value


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else reshape(x, [1])


def require_within(x: Tensor, indices: Tensor, dim: int | None) -> None:
    """Except along `dim`, `x` must have an element for each element of `indices`."""
    pairs = enumerate(zip(x.shape, indices.shape, strict=False))
    if x.rank != indices.rank or any(d != dim and at_most(n + 1, m) for d, (n, m) in pairs):
        raise GraphError(f"the indices {indices} do not fit {x}")


def gather(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    """For `dim` 0, the result is `x[indices[i, j], j]`."""
    if 0 in indices.shape:
        return x.view(indices.shape, x.at)
    source, places, dim = at_least_1d(x), at_least_1d(indices), x.dim(dim)
    require_within(source, places, dim)

    def element(*at: Size) -> Expr:
        return read(source, *replaced(at, dim, position(places, at, source.shape[dim])))

    return reshape(x.map(places.shape, element), indices.shape)


def index_select(x: Tensor, dim: int, indices: Tensor, wrap: bool = False) -> Tensor:
    """The dimensions of `indices` take the place of `dim`."""
    x, dim = at_least_1d(x), x.dim(dim)
    end = dim + indices.rank

    def element(*at: Size) -> Expr:
        return read(x, *at[:dim], position(indices, at[dim:end], x.shape[dim], wrap), *at[end:])

    return x.map(replaced(x.shape, dim, *indices.shape), element)


def embedding(table: Tensor, indices: Tensor) -> Tensor:
    if isinstance(element := table.field.value, Memlet):
        containers = table.graph.containers
        if (container := containers[element.container]).role is Role.PARAMETER:
            containers[container.name] = replace(container, is_table=True)
    return index_select(table, 0, indices)


@dataclass(frozen=True)
class Selection:
    """The elements that NumPy's `x[indices]` picks, where None stands for a whole dimension."""

    x: Tensor
    indices: dict[int, Tensor]
    """By the dimension that each indexes, all broadcast to one shape."""
    start: int
    """Where the dimensions of that shape lie in the result."""
    shape: Shape

    @staticmethod
    def of(x: Tensor, indices: Sequence[Tensor | None]) -> Selection:
        given = {dim: tensor for dim, tensor in enumerate(indices) if tensor is not None}
        if not given or len(indices) > x.rank:
            raise GraphError(f"cannot index {x} with {list(indices)}")
        common = broadcast_shapes(*(tensor.shape for tensor in given.values()))
        # Neighbouring indices leave their dimensions in place; others move them to the front.
        start = min(given) if max(given) - min(given) < len(given) else 0
        rest = [extent for dim, extent in enumerate(x.shape) if dim not in given]
        broadcast = {dim: expand(tensor, common) for dim, tensor in given.items()}
        return Selection(x, broadcast, start, (*rest[:start], *common, *rest[start:]))

    def source(self, *at: Size) -> list[Size]:
        """Where in `x` one element of the selection lies."""
        end = self.start + len(self.shape) - (self.x.rank - len(self.indices))
        rest = iter((*at[: self.start], *at[end:]))
        return [
            position(self.indices[dim], at[self.start : end], extent, wrap=True)
            if dim in self.indices
            else next(rest)
            for dim, extent in enumerate(self.x.shape)
        ]


def index_by(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    selection = Selection.of(x, indices)
    return x.map(selection.shape, lambda *at: read(x, *selection.source(*at)))
