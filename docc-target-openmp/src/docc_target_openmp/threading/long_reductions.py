"""Which reductions are cut into parts for threads, and where: along one axis, plus a remainder."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from docc.passes.usage import constants
from docc.schedule.splitting import reduce_parts, split_stages
from docc.sdfg import SDFG, Field, Graph
from docc.sdfg.reindex import stride
from docc.sdfg.scalar import Expr, Reduce, fresh_axes, memlets, op, reduce
from docc.sdfg.symbolic import Axis, Size, coefficient, hint, volume
from docc.sdfg.terms import free, substitute

_PARTS, _FEWEST_PARTS = 64, 7


def split_long_reductions(sdfg: SDFG) -> SDFG:
    """It must follow `choose_layouts`, and the containers that it adds have no layout yet."""
    return split_stages(
        sdfg, partial(_is_long, sdfg), partial(_in_parts, sdfg), skipped=constants(sdfg)
    )


def _is_long(sdfg: SDFG, stage: Reduce, outer: Sequence[Axis]) -> bool:
    results, terms = (hint(volume(axis.extent for axis in axes)) for axes in (outer, stage.axes))
    if results * terms < 1 << 16:
        return False
    offsets = _offsets(sdfg, stage)
    # Results that lie side by side are vectorised, so it takes more of them to occupy a team.
    side_by_side = any(coefficient(offset, axis) == 1 for offset in offsets for axis in outer)
    along = any(coefficient(offset, axis) == 1 for offset in offsets for axis in stage.axes)
    if along or not side_by_side:
        return results <= 4
    # The rows of an image are best summed by the threads that wrote them.
    is_image = len(stage.axes) > 1 and terms >= 128 and results <= 4096
    # A few columns of a large array would be read from memory in short pieces.
    return is_image or (terms >= 512 and (results <= 256 or results * terms >= 1 << 20))


def _offsets(sdfg: SDFG, stage: Reduce) -> list[Size]:
    """Without those into the parts of a stage within it, which have no layout yet."""
    accesses = (m for m in memlets(stage.body) if m.container in sdfg.containers)
    return [sdfg.containers[m.container].offset(m.indices) for m in accesses]


def _in_parts(sdfg: SDFG, graph: Graph, stage: Reduce, outer: Sequence[Axis]) -> Expr:
    # Along the outermost axis in memory, each part is one stretch of it.
    offsets = _offsets(sdfg, stage)
    axes = sorted(
        stage.axes, key=lambda a: -max((stride(x, a) for x in offsets if a in free(x)), default=0)
    )
    cut = next((axis for axis in axes if hint(axis.extent) >= _FEWEST_PARTS), axes[0])
    others = [axis for axis in stage.axes if axis is not cut]
    parts = cut.extent if others and hint(cut.extent) <= 4 * _PARTS else _PARTS
    length = cut.extent // parts

    def stretch(start: Size, count: Size) -> Expr:
        (step,) = fresh_axes([count], stage.body, *stage.axes)
        return reduce(stage.name, [step, *others], substitute(stage.body, {cut: start + step}))

    part = Axis("part", parts)
    each = Field((part, *outer), stretch(part * length, length))
    total = reduce_parts(stage.name, graph.store(Field.of(each.shape, each.at)).field, outer)
    left = cut.extent - parts * length
    return (
        total if left == 0 else op(stage.name, total, stretch(parts * length, cut.extent % parts))
    )
