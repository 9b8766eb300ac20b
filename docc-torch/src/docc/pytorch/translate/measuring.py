"""Gives the sizes that depend on data their values, in a graph that runs without Python.

PyTorch names each such size by a symbol for which it has no example. It appears first in the result
of an operator such as `nonzero`, or as the result of `.item()`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from docc.ops import Tensor, indexing, scattering, selecting
from docc.ops.views import slice_bounds
from docc.pytorch.lowerings.selecting import (
    GROUPED_PRODUCTS,
    PICKINGS,
    fills_a_mask,
    grouped_product,
    is_mask,
    selection_by,
    values_given,
    without_masks,
)
from docc.pytorch.lowerings.table import Lowered, arguments_of
from docc.pytorch.translate.sizes import Sizes
from docc.sdfg import Graph
from docc.sdfg.measured import depends_on_data, upper_bound
from docc.sdfg.scalar import Expr, equal, index
from docc.sdfg.symbolic import Size, volume


def lower_by_data(
    graph: Graph,
    sizes: Sizes,
    op: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    result: Any,
) -> Lowered | None:
    """None if the table of lowerings is to take the operator. Its result's shape is then known."""
    arguments = arguments_of(op, args, kwargs)
    if op.name() in GROUPED_PRODUCTS:
        return grouped_product(partial(sizes.measured, None), *arguments)
    if op.name() in PICKINGS:
        picking = PICKINGS[op.name()](*arguments)
        return picking.results(_count(graph, sizes, picking.mask, tree_leaves(result)[0].shape[0]))
    if op is torch.ops.aten.index.Tensor and any(map(is_mask, args[1])):
        x, indices = arguments
        extent = result.shape[selection_by(x, indices)[1]]
        count = _count(graph, sizes, next(filter(is_mask, indices)), extent)
        return indexing.index_by(x, without_masks(indices, count))
    if op is torch.ops.aten.index_put.default and any(map(is_mask, args[1])):
        return _put_by_masks(graph, sizes, *arguments)
    if op is torch.ops.aten.slice.Tensor:
        x, dim, *bounds = arguments
        extent, length = result.shape[dim], slice_bounds(x.shape[dim], *bounds)[1]
        if sizes.is_new(extent):
            sizes.define(extent, length)
        elif depends_on_data(length):
            settle(graph, sizes, extent, index(length), None)
    return None


def _count(graph: Graph, sizes: Sizes, mask: Tensor, extent: Any) -> Size:
    """Of the mask's true elements, which PyTorch calls `extent`."""
    settle(graph, sizes, extent, selecting.count_true(mask), upper_bound(volume(mask.shape)))
    return sizes.size(extent)


def _put_by_masks(
    graph: Graph,
    sizes: Sizes,
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool,
) -> Tensor | None:
    if fills_a_mask(x, indices, values):
        return None
    shape, dim = selection_by(x, indices)
    count = values_given(x, indices, values) if shape[dim] == 1 else shape[dim]
    if count == 1:
        mask = next(filter(is_mask, indices))
        count = sizes.measured(None, upper_bound(volume(mask.shape)))
        selecting.measure(graph, {count: selecting.count_true(mask)})
    return scattering.index_put(x, without_masks(indices, count), values, accumulate)


def settle(graph: Graph, sizes: Sizes, size: Any, value: Expr, most: Size | None) -> None:
    """Give a new symbol its value. If tracing has equated it with another size, check that."""
    if sizes.is_new(size):
        selecting.measure(graph, {sizes.measured(size, most): value})
    else:
        selecting.require(graph, equal(value, sizes.size(size)))


def used_as_size(item: fx.Node) -> bool:
    """Whether an operator needs the number, or one computed from it, for a size or a position."""

    def needs(user: fx.Node) -> bool:
        if isinstance(user.target, OpOverload):
            return not takes_no_size(user.target)
        return isinstance(user.meta.get("val"), torch.SymInt) and used_as_size(user)

    return any(map(needs, item.users))


def takes_no_size(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags or op.name() in _ON_NUMBERS


_ON_NUMBERS = "aten::scalar_tensor", "aten::sym_constrain_range_for_size"


def stated_limit(sizes: Sizes, size: Any) -> Size | None:
    """The most that the model's own checks allow, as in `n <= batch` or `n + m == batch`."""
    if not sizes.is_new(size):
        return None
    symbol, environment = size.node.expr, size.node.shape_env
    if (highest := environment.bound_sympy(symbol).upper).is_Integer and highest < 2**31:
        return int(highest)
    stated = (x.expr for each in environment.deferred_runtime_asserts.values() for x in each)
    for fact in stated:
        if isinstance(fact, sympy.Eq | sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt):
            sides = [fact.args, fact.args[::-1]] if fact.is_Equality else [(fact.lts, fact.gts)]
            for lower, upper in sides:
                others = lower - symbol
                is_term = symbol in lower.free_symbols and symbol not in others.free_symbols
                if is_term and environment.bound_sympy(others).lower >= 0 and sizes.knows(upper):
                    return upper_bound(sizes.translate(upper))
    return None
