"""Other axes for the same computation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from docc.sdfg.nodes import Computation, axes_of, positions
from docc.sdfg.strides import dense_strides, flatten, recombine, unflatten
from docc.sdfg.symbolic import Axis, Division, Poly, Size, coefficient, hint, terms, total, volume
from docc.sdfg.terms import T, Term, Visit, rewrite, walk

N = TypeVar("N", bound=Computation)


def reordered(node: N, order: Sequence[Axis]) -> N:
    """With the axes in this order. Those left out must have an extent of 1."""
    axes = axes_of(axis.extent for axis in order)
    moved = dict(zip(order, positions(axes), strict=True))
    return node.over(axes, [moved.get(axis, 0) for axis in node.axes])


def without_divisions(node: N) -> N:
    """Split axes so that `x[i // 8, i % 8]` becomes `x[i, j]`."""
    for term in walk(*node.expressions):
        if isinstance(term, Division) and term.dividend in node.axes:
            d = node.axes.index(term.dividend)
            extent, inner = node.shape[d], term.divisor
            if extent % inner == 0:
                axes = axes_of((*node.shape[:d], extent // inner, inner, *node.shape[d + 1 :]))
                at = positions(axes)
                joined = at[d] * inner + at[d + 1]
                return without_divisions(node.over(axes, (*at[:d], joined, *at[d + 2 :])))
    return node


def merged(node: N, d: int) -> N | None:
    """With axes `d` and `d + 1` as one, unless that brings new divisions into the indices."""
    indices = (index for access in node.memlets for index in access.indices)
    if any(_jumps(index, *node.axes[d : d + 2]) for index in indices):
        return None
    axes = axes_of((*node.shape[:d], volume(node.shape[d : d + 2]), *node.shape[d + 2 :]))
    at = positions(axes)
    result = node.over(axes, (*at[:d], *unflatten(at[d], node.shape[d : d + 2]), *at[d + 1 :]))
    result = result.rewritten(recombined)
    divided = (term for term in walk(*result.expressions) if isinstance(term, Division))
    return None if any(axes[d] in term.free for term in divided) else result


def _jumps(index: Size, outer: Axis, inner: Axis) -> bool:
    """Whether it is plain, without rewriting, that `outer` does not go on where `inner` ends."""
    step, stride = coefficient(index, inner), coefficient(index, outer)
    if step is None or stride is None or 1 in (outer.extent, inner.extent):
        return False
    return isinstance(gap := stride - step * inner.extent, int) and gap != 0


def recombined(root: T) -> T:
    """With `recombine` applied to each sum."""

    def rule(term: Term, visit: Visit) -> Size | None:
        if isinstance(term, Axis):
            return term
        return recombine(term.rebuilt(visit)) if isinstance(term, Poly) else None

    return rewrite(root, rule)


def inverse(
    axes: Sequence[Axis], indices: Sequence[Size], shape: Sequence[Size], at: Sequence[Size]
) -> list[Size] | None:
    """The values of `axes` for which `indices` equal `at`, in an array of `shape`.

    None unless the indices are a reshape and a permutation, which meet each element once.
    """
    strides = dense_strides(shape)
    position = flatten(indices, strides)
    steps: dict[Axis, Size] = {}
    for axis in axes:
        if (step := coefficient(position, axis)) is None:
            return None
        if axis.extent != 1:
            steps[axis] = step
    order: list[Axis] = []
    covered: Size = 1
    while len(order) < len(steps):
        following = [a for a in steps if steps[a] == covered and a not in order]
        if not following:
            return None
        order.insert(0, following[0])
        covered = covered * following[0].extent
    if covered != volume(shape) or position != total(a * step for a, step in steps.items()):
        return None
    values = unflatten(flatten(at, strides), [axis.extent for axis in order])
    found = dict(zip(order, values, strict=True))
    return [found.get(axis, 0) for axis in axes]


def stride(offset: Size, axis: Axis) -> int:
    """Roughly how far one step along `axis` moves `offset`: for choosing loop orders only."""
    step = coefficient(offset, axis)
    if step is not None:
        return abs(hint(step))
    steps = [
        abs(hint(c * volume(x for x in product if axis not in x.free)))
        for product, c in terms(offset).items()
        if any(axis in atom.free for atom in product)
    ]
    return max(min(steps), 1)
