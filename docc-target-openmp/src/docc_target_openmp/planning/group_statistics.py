"""Reduce interleaved groups channel by channel, as GroupNorm needs on channels-last images.

    y[p, g, c] = x[p, g * 4 + c] - sum(x[q, g * 4 + r] for q < 1024, r < 4) / 4096

becomes

    t[g, r] = sum(x[q, g * 4 + r] for q < 1024)
    m[g, c] = sum(t[g, r] for r < 4) / 4096
    y[p, g, c] = x[p, g * 4 + c] - m[g, c]

A group alone fills only part of a vector and of each cache line. In the first and the last of these
maps, the group and the channel within it merge into one long axis.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from docc.passes.usage import constants
from docc.schedule.splitting import reduce_parts, split_maps
from docc.sdfg import SDFG, Field, Graph, Map
from docc.sdfg.scalar import Expr, Reduce, may_fault, memlets, reduce, stages
from docc.sdfg.symbolic import Axis, Size, coefficient, hint, volume
from docc.sdfg.terms import Term, Visit, rewrite

_WIDEST_GROUP = 64
"""In elements. A wider one fills vectors by itself, and may stay in cache for all its passes."""
_FEWEST_PIXELS = 32
"""With fewer, the added maps would not be small beside the image."""


def split_group_statistics(sdfg: SDFG) -> SDFG:
    """It must follow `choose_layouts`."""
    return split_maps(sdfg, _split, constants(sdfg))


def _split(graph: Graph, node: Map) -> Map:
    reductions = stages(node.value)
    outer = [axis for axis in node.axes if any(axis in stage.free for stage in reductions)]
    members = {stage: _member(graph, stage, outer) for stage in reductions}
    if not reductions or None in members.values() or may_fault(node.value):
        return node

    def stored(member: Axis, value: Expr) -> Field:
        field = Field((*outer, member), value)
        return graph.pack(Field.of(field.shape, field.at))

    @cache
    def per_channel(stage: Reduce) -> Field:
        member = members[stage]
        assert member is not None
        pixels = [axis for axis in stage.axes if axis is not member]
        return stored(member, reduce(stage.name, pixels, looked_up(stage.body, member)))

    def from_channels(term: Term, _: Visit) -> Expr | None:
        return (
            reduce_parts(term.name, per_channel(term), outer, len(outer))
            if term in members
            else None
        )

    @cache
    def table(statistic: Expr, width: Size) -> Field:
        return stored(Axis("member", width), rewrite(statistic, from_channels))

    def looked_up(value: Expr, member: Axis) -> Expr:
        """With each statistic read from a table that repeats it for the channels of its group."""

        def rule(term: Term, _: Visit) -> Expr | None:
            if isinstance(term, Expr) and stages(term) and _axes(term) <= set(outer):
                return table(term, member.extent).at(*outer, member)
            return None

        return rewrite(value, rule)

    inner = [axis for axis in node.axes if axis not in outer]
    if (member := _continued(graph, node.value, inner, outer)) is None:
        return replace(node, value=rewrite(node.value, from_channels))
    return replace(node, value=looked_up(node.value, member))


def _member(graph: Graph, stage: Reduce, outer: list[Axis]) -> Axis | None:
    """The stage's axis over the channels of a narrow group, if it also runs over many pixels."""
    member = _continued(graph, stage.body, list(stage.axes), outer)
    if member is None or not _axes(stage) <= set(outer):
        return None
    pixels = hint(volume(axis.extent for axis in stage.axes if axis is not member))
    return member if hint(member.extent) <= _WIDEST_GROUP and pixels >= _FEWEST_PIXELS else None


def _continued(graph: Graph, value: Expr, axes: list[Axis], outer: list[Axis]) -> Axis | None:
    """One of `axes` along which a read is contiguous, with an `outer` axis going on at its end."""
    for access in memlets(value):
        offset = graph.containers[access.container].offset(access.indices)
        steps = [coefficient(offset, axis) for axis in outer]
        for axis in axes:
            if coefficient(offset, axis) == 1 and axis.extent in steps:
                return axis
    return None


def _axes(term: Term) -> set[Axis]:
    return {variable for variable in term.free if isinstance(variable, Axis)}
