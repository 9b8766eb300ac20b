"""Rewrites for maps that would otherwise leave most of a GPU idle."""

from __future__ import annotations

from docc.gpu.updates import LONGEST_RUN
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
    stages,
)
from docc.sdfg.strides import dense_strides, flatten, unflatten
from docc.sdfg.symbolic import Axis, Size, ceil_div, hint, volume
from docc.sdfg.terms import replace_terms, substitute, walk

_LONGEST_STAGE = 1 << 16
"""In terms. One block needs longer for more than a second kernel needs to start."""
_FEW_ROWS = 32
_PARTS = 256


def split_long_stages(sdfg: SDFG) -> SDFG:
    """Share a long reduction among many blocks, if its map has few elements.

        y[] = sum(x[r] for r < n)

    becomes

        t[part] = sum(x[part * m + r] for r < m)        where m = n / 256
        y[] = sum(t[r] for r < 256)
    """
    graph = Graph.refilling(sdfg)
    for node in sdfg.body:
        graph.origin = node.origin
        while isinstance(node, Map) and (stage := _long_stage(node)) is not None:
            rows = tuple(axis for axis in node.axes if axis in stage.free)
            value = replace_terms(node.value, {stage: _in_parts(graph, stage, rows)})
            node = Map(node.axes, node.target, value, origin=node.origin)
        graph.add(node)
    return graph.finish()


def _long_stage(node: Map) -> Reduce | None:
    for stage in [] if node.update else stages(node.value):
        rows = [v for v in stage.free if isinstance(v, Axis)]
        is_long = hint(volume(axis.extent for axis in stage.axes)) > _LONGEST_STAGE
        has_few_rows = hint(volume(axis.extent for axis in rows)) <= _FEW_ROWS
        if is_long and has_few_rows and set(rows) <= set(node.axes) and not may_fault(stage):
            return stage
    return None


def _in_parts(graph: Graph, stage: Reduce, rows: tuple[Axis, ...]) -> Expr:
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
    (part,) = fresh_axes([_PARTS])
    return reduce(stage.name, [part], parts.at(*rows, part))


def elect_last_writes(sdfg: SDFG) -> SDFG:
    """Of writes that may meet the last must win. Find it first, and they need no order.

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
