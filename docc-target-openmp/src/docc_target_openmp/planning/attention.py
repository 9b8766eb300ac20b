"""Chooses the form of attention by how many queries there may be."""

from __future__ import annotations

from dataclasses import replace

from docc.passes.implement import Plan, Site
from docc.schedule.packing import transposed
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Library, axes_of, positions
from docc.sdfg.operations import Attending
from docc.sdfg.symbolic import Axis, Size, span
from docc_target_openmp.isa.cpu import Cpu
from docc_target_openmp.isa.microkernel import tiles_for
from docc_target_openmp.kernels.attention.decode import (
    MOST_QUERIES,
    CachedAttention,
    DecodeAttention,
)
from docc_target_openmp.kernels.attention.tiled import StagedAttention, TiledAttention
from docc_target_openmp.planning.packing import packed_panels, weight_type, with_contiguous_rows

_FEW_QUERIES = 3
"""For so few, packing all keys and values would cost more than it gains."""


def attention_plan(site: Site, attention: Attending, cpu: Cpu) -> Plan:
    node, (q, k, v, *biases) = site.node, site.node.operands
    (keys, features), (fewest, most) = v.shape[-2:], span(q.shape[-2])

    def tiled(graph: Graph) -> None:
        tiles = [tiles_for(cpu, weight_type(k.dtype), columns)[0] for columns in (keys, features)]
        matrices = transposed(k), v
        packed = (packed_panels(graph, x, t) for x, t in zip(matrices, tiles, strict=True))
        operands = (with_contiguous_rows(graph, q), *packed, *biases)
        operation = TiledAttention(attention, keys, features, *tiles)
        graph.add(replace(node, operation=operation, operands=operands))

    if most > _FEW_QUERIES and (fewest > _FEW_QUERIES or q.shape[-2] == keys):
        return Plan("tiled", 0, tiled)

    group = 1 if attention.causal else _heads_per_key_head(k, v)
    skips = bool(biases) and site.fast_math
    few = DecodeAttention(attention, keys, features, skips_hidden_keys=skips)
    if most * group <= MOST_QUERIES:
        return Plan("decode", 0, lambda g: g.add(_grouped(replace(node, operation=few), group)))

    def cached(graph: Graph) -> None:
        tiles = [tiles_for(cpu, k.dtype.arithmetic, columns)[0] for columns in (keys, features)]
        many = StagedAttention(attention, keys, features, *tiles, skips_hidden_keys=skips)
        operation = CachedAttention(few, many) if fewest * group <= MOST_QUERIES else many
        operands = with_contiguous_rows(graph, q), k, v, *biases
        graph.add(_grouped(replace(node, operation=operation, operands=operands), group))

    return Plan("cached", 0, cached)


def _heads_per_key_head(k: Field, v: Field) -> int:
    """The longest runs along the last batch axis within which keys and values stay the same."""
    heads = k.shape[-3] if len(k.shape) > 2 else 1
    for group in range(heads, 1, -1) if isinstance(heads, int) else ():
        run, member = Axis("run", heads // group), Axis("member", group)
        head = positions([run])[0] * group + member
        values = (x.at(*x.axes[:-3], head, *x.axes[-2:]) for x in (k, v))
        if heads % group == 0 and not any(member in value.free for value in values):
            return group
    return 1


def _grouped(node: Library, group: int) -> Library:
    """The heads that share keys become one head with more queries, which reads those keys once.

    [heads, queries] is [heads / group, queries * group], with the group innermost.
    """
    if group == 1:
        return node

    def folded(shape: tuple[Size, ...], by: int) -> tuple[Size, ...]:
        return *shape[:-3], shape[-3] // group, shape[-2] * by, shape[-1]

    def unfolded(at: tuple[Size, ...], by: int) -> tuple[Size, ...]:
        return *at[:-3], at[-3] * group + at[-2] % by, at[-2] // by, at[-1]

    def view(x: Field, by: int) -> Field:
        return Field.of(folded(x.shape, by), lambda *at: x.at(*unfolded(at, by)))

    q, k, v, *biases = node.operands
    operands = view(q, group), view(k, 1), view(v, 1), *(view(x, group) for x in biases)
    axes = axes_of(folded(node.shape, group))
    return replace(node.over(axes, unfolded(positions(axes), group)), operands=operands)
