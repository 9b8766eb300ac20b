"""Operators that only rearrange. They are index arithmetic, and add no node."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

from docc.errors import GraphError, UnsupportedError
from docc.ops.tensor import Tensor, differ, dimension, replaced
from docc.sdfg import Shape
from docc.sdfg.scalar import Expr, index, lookup
from docc.sdfg.strides import dense_strides, flatten, unflatten
from docc.sdfg.symbolic import Size, at_most, ceil_div, hint, larger, smaller, volume


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """One extent may be -1, which stands for what the others leave."""
    new, count = tuple(shape), volume(x.shape)
    if new.count(-1) == 1 and (others := -volume(new)) != 0:
        new = replaced(new, new.index(-1), count // others)
    if -1 in new or differ(volume(new), count):
        raise GraphError(f"cannot reshape {x} to {list(shape)}")

    def element(*at: Size) -> Expr:
        indices: list[Size] = []
        for old, part in _matching_runs(x.shape, new):
            indices += unflatten(flatten(at[part], dense_strides(new[part])), x.shape[old])
        return x.at(*indices)

    return x.view(new, element)


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Runs of dimensions with equal volumes. Reshaping each alone keeps the indices simple."""
    ends = {volume(new[:j]): j for j in range(1, len(new))}
    i0 = j0 = 0
    for i in range(1, len(old)):
        if (j := ends.get(volume(old[:i]), 0)) > j0:
            yield slice(i0, i), slice(j0, j)
            i0, j0 = i, j
    yield slice(i0, None), slice(j0, None)


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    dims = [x.dim(dim) for dim in order]
    if sorted(dims) != list(range(x.rank)):
        raise GraphError(f"{list(order)} is no order of the dimensions of {x}")
    sources = [dims.index(dim) for dim in range(x.rank)]
    return x.view([x.shape[dim] for dim in dims], lambda *at: x.at(*(at[d] for d in sources)))


def transpose(x: Tensor, a: int = 0, b: int = -1) -> Tensor:
    swapped = {x.dim(a): x.dim(b), x.dim(b): x.dim(a)}
    return permute(x, [swapped.get(dim, dim) for dim in range(x.rank)])


def movedim(x: Tensor, source: int, destination: int) -> Tensor:
    order = [dim for dim in range(x.rank) if dim != x.dim(source)]
    order.insert(x.dim(destination), x.dim(source))
    return permute(x, order) if x.rank else x


def expand(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Broadcast. An extent of -1 stays as it is."""
    added = len(shape) - x.rank
    pairs = list(zip(x.shape[::-1], shape[::-1], strict=False))[::-1]
    if added < 0 or any(
        isinstance(old, int) and old != 1 and new != -1 and differ(old, new) for old, new in pairs
    ):
        raise GraphError(f"cannot broadcast {x} to {list(shape)}")
    wanted = (*shape[:added], *(old if new == -1 else new for old, new in pairs))
    if wanted == x.shape:
        return x

    def source(i: Size, old: Size, new: Size) -> Size:
        # A symbolic extent may turn out to be 1.
        return i if old == new or at_most(2, old) else smaller(i, old - 1)

    return x.view(wanted, lambda *at: x.at(*map(source, at[added:], x.shape, wanted[added:])))


def unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim = dimension(dim, x.rank + 1)
    return x.view((*x.shape[:dim], 1, *x.shape[dim:]), lambda *at: x.at(*replaced(at, dim)))


def squeeze(x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    """Drop those of `dims` whose extent is 1."""
    chosen = x.dims(dims)
    return reshape(x, [n for dim, n in enumerate(x.shape) if n != 1 or dim not in chosen])


def _require_forward(step: Size) -> None:
    if at_most(step, 0):
        raise GraphError(f"a slice's step must be positive, but is {step}")


def narrow(x: Tensor, dim: int, start: Size, length: Size, step: Size = 1) -> Tensor:
    """`length` elements along `dim`, from `start` on."""
    _require_forward(step)
    dim = x.dim(dim)
    if not x.rank or (
        at_most(1, length)
        and (at_most(start, -1) or at_most(x.shape[dim], start + (length - 1) * step))
    ):
        raise GraphError(f"{x} has no {length} elements from {start} on in dimension {dim}")
    return x.view(
        replaced(x.shape, dim, length), lambda *at: x.at(*replaced(at, dim, start + at[dim] * step))
    )


def slice_bounds(extent: Size, start: Size | None, end: Size | None, step: Size) -> Shape:
    """The first position and the length of a Python slice."""
    _require_forward(step)

    def clipped(position: Size) -> Size:
        if at_most(2**62, position):  # PyTorch's way to say "to the end".
            return extent
        if at_most(position, -1):
            return larger(position + extent, 0)
        return larger(smaller(_from_start(position, extent), extent), 0)

    first, last = clipped(start or 0), extent if end is None else clipped(end)
    return first, ceil_div(larger(last - first, 0), step)


def _from_start(position: Size, extent: Size) -> Size:
    """A position that counts from the end if it is negative."""
    if at_most(0, position):
        return position
    return position + extent * (1 if at_most(position, -1) else smaller(larger(-position, 0), 1))


def slice_along(
    x: Tensor, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Tensor:
    first, length = slice_bounds(x.shape[x.dim(dim)], start, end, step)
    return narrow(x, dim, first, length, step)


def position_in(extent: Size, position: Size) -> Size:
    """One position, counted from the start. If its bounds allow a miss, it is checked when run."""
    place = _from_start(position, extent)
    if at_most(place, -1) or at_most(extent, place):
        raise GraphError(f"index {position} is out of range for an extent of {extent}")
    return lookup(index(place), extent)


def select(x: Tensor, dim: int, position: Size) -> Tensor:
    if not x.rank:
        raise GraphError(f"cannot select from {x}, which has no dimensions")
    dim = x.dim(dim)
    place = position_in(x.shape[dim], position)
    return x.view(replaced(x.shape, dim), lambda *at: x.at(*at[:dim], place, *at[dim:]))


def split(x: Tensor, lengths: Sequence[Size], dim: int = 0) -> list[Tensor]:
    *starts, end = accumulate([0, *lengths])
    if differ(end, x.shape[x.dim(dim)]):
        raise GraphError(f"cannot split dimension {dim} of {x} into {list(lengths)}")
    return [narrow(x, dim, start, length) for start, length in zip(starts, lengths, strict=True)]


def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    chosen = x.dims(dims)
    return x.view(
        x.shape,
        lambda *at: x.at(*(x.shape[d] - 1 - i if d in chosen else i for d, i in enumerate(at))),
    )


def roll(x: Tensor, shift: Size, dim: int) -> Tensor:
    dim = x.dim(dim)
    return x.view(x.shape, lambda *at: x.at(*replaced(at, dim, (at[dim] - shift) % x.shape[dim])))


def repeat(x: Tensor, counts: Sequence[Size]) -> Tensor:
    """Tile `x`. Further counts add dimensions at the front."""
    if len(counts) < x.rank:
        raise GraphError(f"cannot repeat {x} by only {len(counts)} counts")
    tile = reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    return x.view(
        [extent * count for extent, count in zip(tile.shape, counts, strict=True)],
        lambda *at: tile.at(*(i % extent for i, extent in zip(at, tile.shape, strict=True))),
    )


def unfold(x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    """The windows along `dim`, each laid out along a new last dimension."""
    _require_forward(step)
    if not x.rank:
        return narrow(unsqueeze(x, 0), 0, 0, size)
    dim = x.dim(dim)
    return x.view(
        (*replaced(x.shape, dim, (x.shape[dim] - size) // step + 1), size),
        lambda *at: x.at(*replaced(at[:-1], dim, at[dim] * step + at[-1])),
    )


def diagonal(x: Tensor, offset: int = 0, row: int = 0, column: int = 1) -> Tensor:
    """The diagonal becomes the last dimension. A positive offset is above the main one."""
    others = [dim for dim in range(x.rank) if dim not in x.dims([row, column])]
    matrices = permute(x, [*others, row, column])
    *batch, height, width = matrices.shape
    down, right = max(-offset, 0), max(offset, 0)
    return x.view(
        (*batch, larger(smaller(height - down, width - right), 0)),
        lambda *at: matrices.at(*at[:-1], at[-1] + down, at[-1] + right),
    )


def storage_order(x: Tensor) -> list[int]:
    """The dimensions from the outermost in the front end's memory inwards, if it has no gaps."""
    strides = x.strides or dense_strides(x.shape)
    # The hint only proposes an order. The comparison below decides.
    order = sorted(range(x.rank), key=lambda dim: -hint(strides[dim]))
    dense = dense_strides(x.shape, order)
    if any(n != 1 and a != b for n, a, b in zip(x.shape, strides, dense, strict=True)):
        raise UnsupportedError(f"the strides {list(strides)} leave gaps in {x}")
    return order


def strided_start(
    x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Size:
    """How far past the first element of `x` a strided view begins. It must end within `x`."""
    start = 0 if offset is None else offset - x.offset
    last = start + flatten([extent - 1 for extent in shape], strides)
    if 0 not in shape and not (at_most(0, start) and at_most(last + 1, volume(x.shape))):
        raise UnsupportedError(f"the strided view may reach outside {x}")
    return start


def as_strided(
    x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None = None
) -> Tensor:
    """Read the memory in which the front end keeps `x`, as long as that holds nothing else."""
    memory, start = permute(x, storage_order(x)), strided_start(x, shape, strides, offset)
    return x.view(
        shape, lambda *at: memory.at(*unflatten(start + flatten(at, strides), memory.shape))
    )
