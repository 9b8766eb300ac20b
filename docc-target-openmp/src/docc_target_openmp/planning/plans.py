"""The ways in which a CPU can compute each library node, with what each should cost."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from docc.passes.implement import Plan, Site
from docc.sdfg.graph import Graph
from docc.sdfg.operations import (
    Argsort,
    Attending,
    Conv,
    GroupedMatmul,
    IntegerProduct,
    Matmul,
    Scan,
)
from docc.sdfg.symbolic import span, volume
from docc_target_openmp.isa.cpu import Cpu
from docc_target_openmp.isa.microkernel import Tile
from docc_target_openmp.kernels.ordered import MergeSort, RunningScan
from docc_target_openmp.kernels.staged import tiled_matmul
from docc_target_openmp.planning.attention import attention_plan
from docc_target_openmp.planning.convolutions import convolution_plans
from docc_target_openmp.planning.integers import grouped_plans, integer_plans
from docc_target_openmp.planning.operands import unrounded, with_scaled_weights
from docc_target_openmp.planning.packing import (
    packed_panels,
    tile_choices,
    with_contiguous_rows,
)


def plans_for(site: Site, cpu: Cpu) -> Iterator[Plan]:
    if (
        site.fast_math
        and not cpu.multiplies_pairs
        and isinstance(site.node.operation, Matmul | Conv)
    ):
        site = unrounded(site)
    if site.fast_math and isinstance(site.node.operation, Conv):
        site = with_scaled_weights(site, site.node.operation)
    node = site.node
    if any(0 in operand.shape for operand in node.operands):
        return
    is_float = node.operands[0].dtype.is_float
    match node.operation:
        case Matmul() if is_float:
            yield from _matmul(site, cpu)
        case Conv() as conv if is_float:
            yield from convolution_plans(site, conv, cpu)
        case IntegerProduct() as integers:
            yield from integer_plans(site, integers, cpu)
        case GroupedMatmul() as product:
            yield from grouped_plans(site, product, cpu)
        case Attending() as attention:
            yield attention_plan(site, attention, cpu)
        case Scan(name):
            yield Plan("running", 0, lambda g: g.add(replace(node, operation=RunningScan(name))))
        case Argsort(descending):
            yield Plan("merge", 0, lambda g: g.add(replace(node, operation=MergeSort(descending))))


def _matmul(site: Site, cpu: Cpu) -> Iterator[Plan]:
    node, (a, b) = site.node, site.node.operands
    rows, columns = a.shape[-2], b.shape[-1]
    # Copying b costs more than a few rows gain from it, and a single column fills one lane.
    if columns == 1 or (span(rows)[1] <= 2 and not site.is_constant(b)):
        return

    def apply(tile: Tile, graph: Graph) -> None:
        rows = with_contiguous_rows(graph, a, narrow=bool(tile.dot))
        operands = rows, packed_panels(graph, b, tile)
        operation = tiled_matmul(len(a.shape) - 2, 1, columns, tile)
        graph.add(replace(node, operation=operation, operands=operands))

    for tile in tile_choices(site, cpu, columns, a.shape[-1]):
        cycles = tile.cycles(volume(a.shape[:-1]), columns, a.shape[-1])
        yield Plan(f"tiled {tile}", cycles, partial(apply, tile))
