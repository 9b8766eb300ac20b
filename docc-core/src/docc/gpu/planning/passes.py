"""Rewrites for maps that would otherwise leave most of a GPU idle."""

from __future__ import annotations

from collections.abc import Sequence

from docc.gpu.kernels.updates import LONGEST_RUN
from docc.schedule.splitting import reduce_parts, split_stages
from docc.sdfg.dtypes import int64
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import SDFG, Field, Map, axes_of, positions
from docc.sdfg.scalar import (
    Expr,
    Lookup,
    Memlet,
    Reduce,
    const,
    fresh_axes,
    guarded,
    index,
    lookup,
    may_fault,
    op,
    reduce,
)
from docc.sdfg.strides import dense_strides, flatten, unflatten
from docc.sdfg.symbolic import Axis, Size, ceil_div, hint, volume
from docc.sdfg.terms import substitute, walk

_LONGEST_STAGE = 1 << 16
"""In terms. One block needs longer for more than a second kernel needs to start."""
_FEW_ROWS = 32
_PARTS = 256


def split_long_reductions(sdfg: SDFG) -> SDFG:
    """Share a long reduction among many blocks, if its map has few elements."""
    return split_stages(sdfg, _is_long, _in_parts)


def _is_long(stage: Reduce, rows: Sequence[Axis]) -> bool:
    terms, results = (hint(volume(axis.extent for axis in axes)) for axes in (stage.axes, rows))
    return terms > _LONGEST_STAGE and results <= _FEW_ROWS and not may_fault(stage)


def _in_parts(graph: Graph, stage: Reduce, rows: Sequence[Axis]) -> Expr:
    shape = [axis.extent for axis in stage.axes]
    count = volume(shape)
    length = ceil_div(count, 4 * _PARTS) * 4

    def element(*at: Size) -> Expr:
        (r,) = fresh_axes([length], *stage.axes, stage.body)
        position = at[-1] * length + r
        places = zip((*rows, *stage.axes), (*at[:-1], *unflatten(position, shape)), strict=True)
        term = substitute(stage.body, dict(places))
        return reduce(stage.name, [r], guarded(term, op("lt", position, count), stage.identity))

    parts = graph.pack(Field.of((*(axis.extent for axis in rows), _PARTS), element))
    return reduce_parts(stage.name, parts, rows, axis=len(rows))


def elect_last_writes(sdfg: SDFG) -> SDFG:
    """Where several writes go to one element, find the last. All can then run at once.

        y[at[i]] := x[i]

    becomes

        last[j] = -1
        last[at[i]] max= i
        y[j] := x[last[j]], if last[j] >= 0
    """
    graph = Graph.refilling(sdfg)
    for node in sdfg.body:
        graph.origin = node.origin
        if isinstance(node, Map) and node.update == "set" and _has_long_runs(node):
            _elect(graph, node)
        else:
            graph.add(node)
    return graph.finish()


def _has_long_runs(node: Map) -> bool:
    """A value that may fault must be computed even where it loses, so its order stays."""
    scattered = any(isinstance(term, Lookup) for term in walk(*node.target.indices))
    run = volume(axis.extent for axis in node.axes if axis not in node.target.indices)
    return scattered and hint(run) > LONGEST_RUN and not may_fault(node.value)


def _elect(graph: Graph, node: Map) -> None:
    container, count = graph.containers[node.target.container], volume(node.shape)
    last = graph.store(Field.of(container.shape, lambda *_: const(-1, int64)))
    turn = flatten(positions(node.axes), dense_strides(node.shape))
    place = Memlet(last.name, node.target.indices, int64, node.target.guard)
    graph.add(Map(node.axes, place, index(turn), "max"))

    axes = axes_of(container.shape)
    winner = last.at(*positions(axes))
    is_written = winner >= 0
    # The extent has one place to spare, so that it is valid when there are no writes at all.
    at = unflatten(lookup(op("max", winner, 0), count + 1), node.shape)
    value = guarded(substitute(node.value, dict(zip(node.axes, at, strict=True))), is_written)
    target = Memlet(container.name, positions(axes), container.dtype, is_written)
    graph.add(Map(axes, target, value, "set"))
