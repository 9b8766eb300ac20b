"""The kernel of a map with `update`, whose writes may meet.

Axes along which they cannot meet go to threads. If the others are short, each thread runs through
them in order, and the result is the interpreter's to the last bit. If not, every update gets a
thread and is atomic, so that a sum of floats is added up in no fixed order, as in PyTorch.
If results must be `repeatable`, such a sum is done in order however long it is.
"""

from __future__ import annotations

from collections.abc import Sequence

from docc.codegen import loops
from docc.codegen.body import Body
from docc.codegen.loops import address_of, intrinsic
from docc.gpu.kernels.maps import THREADS
from docc.gpu.kernels.writer import Writer, wrapping
from docc.sdfg.dtypes import dtype_named
from docc.sdfg.nodes import Map
from docc.sdfg.reindex import stride
from docc.sdfg.scalar import TRUE, Expr, Memlet, bitcast, equal, narrow, widen
from docc.sdfg.symbolic import Axis, Size, at_most, hint, terms, volume

LONGEST_RUN = 64
"""Of updates that one thread does in order, where there is another way."""


def write_update(writer: Writer, node: Map, repeatable: bool) -> None:
    assert node.update is not None
    body, (offset,) = writer.body, node.target.indices
    apart = _told_apart(offset, node.axes)
    ordered = [axis for axis in node.axes if axis not in apart]
    is_long = hint(volume(axis.extent for axis in ordered)) > LONGEST_RUN
    needs_order = node.update == "set" or (repeatable and node.target.dtype.is_float)
    atomic = is_long and not needs_order and node.target.dtype.bytes >= 4
    if atomic:
        apart, ordered = [*ordered, *apart], []
    at, group = writer.launch_groups([axis.extent for axis in apart], 1, THREADS)
    with body.when(group.active), body.loops(axis.extent for axis in ordered) as later:
        values = dict(zip([*apart, *ordered], [*at, *later], strict=True))
        placed = node.over((), [values[axis] for axis in node.axes])
        target, value = placed.target, placed.value
        if atomic:
            _update_atomically(body, node.update, target, value)
        elif node.update == "set":
            body.store(target, value)
        else:
            total = wrapping(node.update, widen(target), widen(value))
            body.store(target, narrow(total, target.dtype))


def _told_apart(offset: Size, axes: Sequence[Axis]) -> list[Axis]:
    """The axes whose values follow from the offset, as digits do from a number."""
    digits = []
    for product, c in terms(offset).items():
        moving = [atom for atom in product if atom.varies]
        if len(moving) > 1:
            return []
        if moving:
            low, high = moving[0].limits()
            if low is None or high is None:
                return []
            weight = abs(c) * volume(atom for atom in product if not atom.varies)
            digits.append((moving[0], weight, high - low))
    reach: Size = 0
    for _, weight, extent in sorted(digits, key=lambda digit: hint(digit[1])):
        if not at_most(reach + 1, weight):
            return []
        reach = reach + weight * extent
    found = [axis for axis in axes if any(axis is digit[0] for digit in digits)]
    return sorted(found, key=lambda axis: -stride(offset, axis))


def _update_atomically(body: Body, name: str, target: Memlet, value: Expr) -> None:
    value, (offset,) = body.let(value, "term"), body.lower(*target.indices)
    place = Memlet(target.container, (offset,), target.dtype, TRUE)
    with body.when(target.guard):
        if name == "add":
            body.call("docc_atomic_add", address_of(place), value)
            return
        # Bits are compared, since NaN equals nothing. A wrong first guess only costs a round.
        bits = dtype_named(f"uint{8 * target.dtype.bytes}")
        word = body.pointer(address_of(place), bits, "word")
        seen = body.variable(word.at(0), "seen")
        with body.repeat():
            wanted = bitcast(wrapping(name, bitcast(seen, value.dtype), value), bits)
            swap = intrinsic("docc_compare_and_swap", word, seen, wanted, dtype=bits)
            found = body.let(swap, "found")
            with body.when(equal(found, seen)):
                body.add(loops.Break())
            body.assign(seen, found)
