"""The plans for products of integers: the tiled product, built on the CPU's dot instruction."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from docc.passes.implement import Plan, Site
from docc.schedule.packing import transposed
from docc.sdfg.dtypes import int8, int32
from docc.sdfg.graph import Graph
from docc.sdfg.nodes import Field, Library, positions
from docc.sdfg.operations import Conv, GroupedMatmul, IntegerProduct, Matmul
from docc.sdfg.scalar import Expr, cast, fresh_axes, guarded, op, reduce
from docc.sdfg.symbolic import Size, round_up, volume
from docc.sdfg.terms import replace_terms
from docc_target_openmp.isa.amx import matrix_tiles
from docc_target_openmp.isa.cpu import Cpu
from docc_target_openmp.isa.dots import Dot, integer_dot
from docc_target_openmp.isa.grouped import STEPS_AT_ONCE, GroupedTile
from docc_target_openmp.isa.microkernel import Tile, tiles_for
from docc_target_openmp.kernels.grouped import TiledGroupedMatmul, packed_words
from docc_target_openmp.kernels.staged import tiled_matmul
from docc_target_openmp.planning.convolutions import add_direct_product
from docc_target_openmp.planning.packing import packed_panels, panels, with_contiguous_rows


def integer_plans(site: Site, integers: IntegerProduct, cpu: Cpu) -> Iterator[Plan]:
    node, product, dot = site.node, integers.product, integer_dot(cpu, integers.has_short_sums)
    if isinstance(product, Conv) and (product.groups > 1 or any(product.padding)):
        return
    columns = node.shape[1 if isinstance(product, Conv) else -1]
    depth = product.products((), *node.operands)
    weight = node.operands[1].shape
    run = round_up(weight[1], dot.depth) * weight[-1] if isinstance(product, Conv) else depth

    def apply(tile: Tile, graph: Graph) -> None:
        fitted = _fitted(graph, node, product, dot)
        a, b = fitted.operands
        if isinstance(product, Conv):
            operation = tiled_matmul(1, len(a.shape) - 1, columns, tile)
            add_direct_product(fitted, product, operation, graph)
        else:
            operands = with_contiguous_rows(graph, a), packed_panels(graph, b, tile)
            operation = tiled_matmul(len(a.shape) - 2, 1, columns, tile)
            graph.add(replace(fitted, operation=operation, operands=operands))

    for tile in tiles_for(cpu, int8, columns, dot) + matrix_tiles(cpu, int8, dot, run):
        cycles = tile.cycles(volume(node.shape) // columns, columns, depth) / dot.depth
        yield Plan(f"tiled {tile}", cycles, partial(apply, tile))


def grouped_plans(site: Site, product: GroupedMatmul, cpu: Cpu) -> Iterator[Plan]:
    node, (a, b, a_steps, b_steps) = site.node, site.node.operands
    (rows, depth), columns, group = a.shape, b.shape[1], product.group
    dot = integer_dot(cpu, has_short_sums=product.bits == 4)

    def apply(tile: GroupedTile, graph: Graph) -> None:
        def excess(row: Size, g: Size) -> Expr:
            (k,) = fresh_axes([group])
            return reduce("add", [k], cast(source.at(row, g * group + k), int32)) * tile.bias

        source = with_contiguous_rows(graph, Field(a.axes, cast(a.value, tile.row_type)))
        operands = (
            source,
            graph.pack(packed_words(panels(b, tile.width, 1), tile)),
            with_contiguous_rows(graph, a_steps),
            graph.pack(panels(b_steps, tile.width, 1)),
            graph.pack(Field.of(a_steps.shape, excess)),
        )
        operation = TiledGroupedMatmul(0, 1, columns, tile)
        graph.add(replace(node, operation=operation, operands=operands))

    for plain in tiles_for(cpu, int32, columns, dot) if group % STEPS_AT_ONCE == 0 else ():
        tile = GroupedTile.like(plain, product, b_steps.dtype)
        cycles = tile.cycles(rows, columns, depth) / dot.depth
        yield Plan(f"tiled {tile}", cycles, partial(apply, tile))


def _fitted(graph: Graph, node: Library, product: Matmul | Conv, dot: Dot) -> Library:
    """The node with operands of the types that `dot` takes, and a depth that it divides."""
    (a, b), at = node.operands, positions(node.axes)
    is_conv = isinstance(product, Conv)
    value, element = node.value, cast(a.value, dot.a)
    if dot.a.bytes == 1 and dot.a is not a.dtype:
        # Flipping the top bit moves a byte by 128. The epilogue undoes what that does to the sums.
        element, moved = op("xor", element, 128), 128 if a.dtype is int8 else -128
        by_column, column = (b, at[1:2]) if is_conv else (transposed(b), (*at[:-2], at[-1]))
        rest = fresh_axes(by_column.shape[len(column) :])

        def excess(*place: Size) -> Expr:
            return reduce("add", rest, cast(by_column.at(*place, *rest), int32)) * moved

        excesses = graph.store(Field.of(by_column.shape[: len(column)], excess))
        value = replace_terms(value, {node.result: node.result - excesses.at(*column)})
    step = dot.depth * dot.words
    a = _deepened(Field(a.axes, element), 1 if is_conv else -1, step)
    return replace(node, operands=(a, _deepened(b, 1 if is_conv else -2, step)), value=value)


def _deepened(x: Field, axis: int, multiple: int) -> Field:
    shape, depth = [*x.shape], x.shape[axis]
    shape[axis] = round_up(depth, multiple)
    return Field.of(shape, lambda *at: guarded(x.at(*at), op("lt", at[axis], depth)))
