"""Operators that put a tensor together from pieces: concatenation, padding, replaced parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate

from docc.errors import GraphError
from docc.ops.creation import scalar
from docc.ops.pointwise import converted
from docc.ops.promotion import promote_types
from docc.ops.scattering import is_changing, updated
from docc.ops.tensor import Scalar, Tensor, differ, replaced
from docc.ops.views import expand, position_in, slice_bounds, unsqueeze
from docc.sdfg import Map
from docc.sdfg.nodes import positions
from docc.sdfg.scalar import Expr, all_of, cast, equal, guarded, op, select, within
from docc.sdfg.symbolic import Size, at_most, larger, smaller, total


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Each piece is a map that writes its own slice, so its producer can write there directly."""
    if not tensors or not tensors[0].rank:
        raise GraphError(f"cannot concatenate {list(tensors)}")
    first, dim = tensors[0], tensors[0].dim(dim)
    others = replaced(first.shape, dim)
    if any(
        x.rank != first.rank or any(map(differ, replaced(x.shape, dim), others)) for x in tensors
    ):
        raise GraphError(f"the shapes of {list(tensors)} differ outside dimension {dim}")
    dtype = reduce(promote_types, (x.dtype for x in tensors))
    shape = replaced(first.shape, dim, total(x.shape[dim] for x in tensors))
    pieces = [converted(x, dtype) for x in tensors if 0 not in x.shape]
    if len(pieces) < 2:
        return first.view(shape, (pieces or tensors)[0].at, dtype)
    whole = first.graph.declare(dtype, shape)
    for x, start in zip(pieces, accumulate([0, *(x.shape[dim] for x in pieces)]), strict=False):
        at = positions(x.field.axes)
        first.graph.add(Map(x.field.axes, whole.at(*replaced(at, dim, at[dim] + start)), x.at(*at)))
    return Tensor(first.graph, whole.field)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat([unsqueeze(x, dim) for x in tensors], dim)


def _reflected(position: Size, extent: Size) -> Size:
    inward = larger(position, -position)
    return smaller(inward, 2 * (extent - 1) - inward)


_BORDERS: dict[str, Callable[[Size, Size], Size]] = {
    "constant": lambda position, _: position,
    "reflect": _reflected,
    "replicate": lambda position, extent: smaller(larger(position, 0), extent - 1),
    "circular": lambda position, extent: position % extent,
}


def pad(x: Tensor, margins: Sequence[Size], mode: str = "constant", value: Scalar = 0) -> Tensor:
    """`margins` are (before, after) for the last dimension, then for the one before, and so on.

    A negative margin crops.
    """
    if len(margins) % 2 or len(margins) > 2 * x.rank:
        raise GraphError(f"{list(margins)} are not pairs of margins for {x}")
    if mode not in _BORDERS:
        raise GraphError(f"unknown padding mode {mode!r}; docc has {', '.join(_BORDERS)}")
    all_margins = [*margins, *[0] * (2 * x.rank - len(margins))]
    before, after = all_margins[-2::-2], all_margins[::-2]
    widest = map(larger, before, after)
    if mode == "reflect" and any(
        at_most(larger(n, 1), m) for n, m in zip(x.shape, widest, strict=True)
    ):
        raise GraphError(f"the margins {list(margins)} are too wide to reflect {x}")

    def element(*at: Size) -> Expr:
        source = [_BORDERS[mode](i - b, n) for i, b, n in zip(at, before, x.shape, strict=True)]
        if mode != "constant":
            return x.at(*source)
        return guarded(x.at(*source), all_of(map(within, source, x.shape)), scalar(value, x.dtype))

    return x.map([b + n + a for b, n, a in zip(before, x.shape, after, strict=True)], element)


def _patched(x: Tensor, at: Sequence[Size], inside: Expr, patch: Expr) -> Expr:
    return select(inside, cast(guarded(patch, inside), x.dtype), x.at(*at))


def slice_scatter(
    x: Tensor,
    part: Tensor,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Tensor:
    """`x`, with `part` in the place of one slice."""
    dim = x.dim(dim)
    first, length = slice_bounds(x.shape[dim], start, end, step)
    part = expand(part, replaced(x.shape, dim, length))
    if part.shape == x.shape:
        return converted(part, x.dtype)
    if is_changing(x):
        return updated(x, lambda *at: replaced(at, dim, first + at[dim] * step), part)

    def element(*at: Size) -> Expr:
        offset = at[dim] - first
        inside = within(offset // step, length) & equal(offset % step, 0)
        return _patched(x, at, inside, part.at(*replaced(at, dim, offset // step)))

    return x.map(x.shape, element)


def select_scatter(x: Tensor, part: Tensor, dim: int, position: Size) -> Tensor:
    dim = x.dim(dim)
    place, part = position_in(x.shape[dim], position), expand(part, replaced(x.shape, dim))
    if is_changing(x):
        return updated(x, lambda *at: (*at[:dim], place, *at[dim:]), part)
    return x.map(
        x.shape, lambda *at: _patched(x, at, equal(at[dim], place), part.at(*replaced(at, dim)))
    )


def diagonal_scatter(
    x: Tensor, part: Tensor, offset: int = 0, row: int = 0, column: int = 1
) -> Tensor:
    row, column = x.dim(row), x.dim(column)

    def element(*at: Size) -> Expr:
        batch = (i for dim, i in enumerate(at) if dim not in (row, column))
        patch = part.at(*batch, at[row if offset >= 0 else column])
        return _patched(x, at, equal(at[column] - at[row], offset), patch)

    return x.map(x.shape, element)


def tril(x: Tensor, offset: Size = 0) -> Tensor:
    return x.map(x.shape, lambda *at: select(op("le", at[-1] - at[-2], offset), x.at(*at), 0))


def triu(x: Tensor, offset: Size = 0) -> Tensor:
    return x.map(x.shape, lambda *at: select(op("le", offset, at[-1] - at[-2]), x.at(*at), 0))
