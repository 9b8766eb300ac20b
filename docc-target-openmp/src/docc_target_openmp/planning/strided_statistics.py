"""Give reductions over a strided axis maps of their own, where a map cannot vectorise both them and
its stores, or would walk down narrow columns of a large array.

    y[c, p] = x[p, c] / sqrt(sum(x[q, c] for q < 1024))

becomes

    s[c] = sum(x[q, c] for q < 1024)
    r[c] = sqrt(s[c])
    y[c, p] = x[p, c] / r[c]
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from docc.passes.usage import constants
from docc.schedule.splitting import split_maps
from docc.sdfg import SDFG, Field, Graph, Map
from docc.sdfg.scalar import Expr, Memlet, Reduce, may_fault, memlets, stages
from docc.sdfg.symbolic import Axis, coefficient, hint, volume
from docc.sdfg.terms import Term, Visit, rewrite

_FEWEST_ELEMENTS = 8192
"""A smaller map takes less time than the added barriers."""
_FEWEST_USES = 8
"""Of each result. With fewer, the added maps would not be small beside this one."""
_TALLEST_COLUMN = 1024
"""So many rows of a few vectors stay in cache for all their passes."""


def store_strided_statistics(sdfg: SDFG) -> SDFG:
    """It must follow `choose_layouts`."""
    return split_maps(sdfg, _split, constants(sdfg))


def _split(graph: Graph, node: Map) -> Map:
    outer = [axis for axis in node.axes if any(axis in stage.free for stage in stages(node.value))]
    if not _gains(graph, node, outer):
        return node
    return replace(node, value=_from_tables(graph, node.value, outer))


def _gains(graph: Graph, node: Map, outer: Sequence[Axis]) -> bool:
    def along(*accesses: Memlet) -> set[Axis]:
        offsets = [graph.containers[x.container].offset(x.indices) for x in accesses]
        axes = {axis for x in accesses for axis in x.free if isinstance(axis, Axis)}
        return {axis for axis in axes for x in offsets if coefficient(x, axis) == 1}

    uses = hint(volume(axis.extent for axis in node.axes if axis not in outer))
    if uses < _FEWEST_USES or hint(volume(node.shape)) < _FEWEST_ELEMENTS or may_fault(node.value):
        return False
    reductions = stages(node.value)
    read = along(*memlets(*(stage.body for stage in reductions)))
    if not read or not read <= set(outer) or not all(_is_over(x, outer) for x in reductions):
        return False
    return uses > _TALLEST_COLUMN or read.isdisjoint(along(node.target))


def _from_tables(graph: Graph, value: Expr, outer: Sequence[Axis]) -> Expr:
    def stored(statistic: Expr) -> Expr:
        field = Field(tuple(outer), statistic)
        return graph.store(Field.of(field.shape, field.at)).field.at(*outer)

    @cache
    def of_stage(term: Term) -> Expr | None:
        if not isinstance(term, Reduce):
            return None
        return stored(Reduce(term.name, term.axes, rewrite(term.body, rule), term.dtype))

    @cache
    def table(statistic: Expr) -> Expr:
        known = rewrite(statistic, lambda term, _: of_stage(term))
        return known if isinstance(statistic, Reduce) else stored(known)

    def rule(term: Term, _: Visit) -> Expr | None:
        if isinstance(term, Expr) and stages(term) and _is_over(term, outer):
            return table(term)
        return None

    return rewrite(value, rule)


def _is_over(term: Term, axes: Sequence[Axis]) -> bool:
    return all(variable in axes for variable in term.free if isinstance(variable, Axis))
