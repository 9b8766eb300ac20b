"""From the indices of an element to its position in memory, and back."""

from __future__ import annotations

from collections.abc import Iterable

from docc.sdfg.symbolic import Axis, Division, Remainder, Size, terms, total
from docc.sdfg.terms import remembered, replace_terms, walk


@remembered
def recombine(size: Size) -> Size:
    """Undo the splitting of an index: `(i // 8) * 8 + i % 8` becomes `i`."""

    def divisions(size: Size) -> int:
        return sum(isinstance(term, Division) for term in walk(size))

    # An axis whose extent has the remainder in it would become another variable.
    axes = {term: term for term in walk(size) if isinstance(term, Axis)}
    for product in terms(size):
        for atom in product:
            if isinstance(atom, Remainder):
                spelt_out = atom.dividend - atom.dividend // atom.divisor * atom.divisor
                joined = replace_terms(size, {**axes, atom: spelt_out})
                if (
                    divisions(joined) < divisions(size)
                    and len(terms(joined)) <= len(terms(size)) + len(terms(atom.dividend)) - 2
                ):
                    return recombine(joined)
    return size


def flatten(indices: Iterable[Size], strides: Iterable[Size]) -> Size:
    return recombine(total(i * stride for i, stride in zip(indices, strides, strict=True)))


def unflatten(position: Size, shape: Iterable[Size]) -> tuple[Size, ...]:
    """The indices of the element at `position`, counting through `shape` in row-major order."""
    extents = list(shape)
    if 0 in extents:
        return (0,) * len(extents)
    outermost = next((d for d, extent in enumerate(extents) if extent != 1), 0)
    indices: list[Size] = []
    for d in reversed(range(len(extents))):
        indices.append(position if d == outermost else position % extents[d])
        position = 0 if d == outermost else position // extents[d]
    return tuple(reversed(indices))


def dense_strides(shape: Iterable[Size], order: Iterable[int] | None = None) -> tuple[Size, ...]:
    """Strides with no gaps. `order` lists the dimensions from the outermost in memory inwards."""
    extents = list(shape)
    strides: list[Size] = [1] * len(extents)
    step: Size = 1
    for d in reversed(range(len(extents)) if order is None else list(order)):
        strides[d] = step
        step = step * extents[d]
    return tuple(strides)
