"""Gives the sizes that depend on data their values, in a graph that runs without Python.

PyTorch names each such size by a symbol for which it has no example. It appears first in the result
of an operator such as `nonzero`, or as the result of `.item()`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from docc.ops import selecting
from docc.pytorch.lowerings.selecting import COUNTS
from docc.pytorch.lowerings.table import arguments_of
from docc.pytorch.translate.sizes import Sizes
from docc.sdfg import Graph
from docc.sdfg.dtypes import int64
from docc.sdfg.measured import depends_on_data, upper_bound
from docc.sdfg.scalar import Expr, as_expr, equal
from docc.sdfg.symbolic import Size


def measure_result(
    graph: Graph,
    sizes: Sizes,
    op: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    result: object,
) -> None:
    """Before the operator is lowered, since that needs the shape of its result."""
    counter = COUNTS.get(op.name())
    if counter and (count := counter(*arguments_of(op, args, kwargs))):
        extent = tree_leaves(result)[0].shape[count.dim]
        if isinstance(count.value, Expr):
            settle(graph, sizes, extent, count.value, upper_bound(count.most))
        elif sizes.is_new(extent):
            sizes.define(extent, count.value)
        elif depends_on_data(count.value):
            settle(graph, sizes, extent, as_expr(count.value, int64), None)


def settle(graph: Graph, sizes: Sizes, size: Any, value: Expr, most: Size | None) -> None:
    """Give a new symbol its value. If tracing has equated it with another size, check that."""
    if sizes.is_new(size):
        selecting.measure(graph, value, sizes.measured(size, most))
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
