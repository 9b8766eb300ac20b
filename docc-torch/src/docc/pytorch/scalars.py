"""Python's arithmetic on run-time floats and bools, as scalar expressions.

It follows the graph's nodes. PyTorch's own account of a float is a SymPy formula, which has been
reassociated and so rounds differently.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from docc import ops
from docc.errors import UnsupportedError
from docc.sdfg.dtypes import boolean, float64, int64
from docc.sdfg.scalar import Expr, as_expr, cast, op, select

_ON_FLOATS: dict[object, Callable[..., Expr]] = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.truediv: operator.truediv,
    operator.neg: operator.neg,
    operator.pos: lambda x: x,
    operator.abs: partial(op, "abs"),
    operator.pow: partial(op, "pow"),
    math.pow: partial(op, "pow"),
    torch.sym_float: lambda x: x,
    torch.sym_max: lambda a, b: select(b > a, b, a),
    torch.sym_min: lambda a, b: select(b < a, b, a),
    **{
        getattr(torch, f"_sym_{name}"): partial(op, name)
        for name in ("sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan")
    },
}
_COMPARISONS: dict[object, Callable[..., Expr]] = {
    **{f: f for f in (operator.lt, operator.le, operator.gt, operator.ge)},
    operator.eq: partial(op, "eq"),
    operator.ne: partial(op, "ne"),
}
_ON_BOOLS: dict[object, Callable[..., Expr]] = {
    operator.and_: operator.and_,
    operator.or_: operator.or_,
    operator.not_: operator.invert,
    torch.sym_not: operator.invert,
}


def scalar(function: object, args: Sequence[Any], gives_bool: bool) -> Expr:
    """The float64 or the bool that `function` gives for numbers, sizes and expressions."""
    if isinstance(args[0], ops.Tensor):
        if function not in (
            torch.ops.aten._local_scalar_dense.default,
            torch.ops.aten.item.default,
        ):
            raise UnsupportedError("no lowering")
        element = args[0].field.at(*[0] * len(args[0].shape))
        return cast(element, boolean if gives_bool else float64)
    if function in _ON_BOOLS:
        meaning, dtype = _ON_BOOLS[function], boolean
    elif function in _COMPARISONS:
        floats = any(isinstance(x, float | Expr) for x in args)
        meaning, dtype = _COMPARISONS[function], float64 if floats else int64
    elif function in _ON_FLOATS and not gives_bool:
        meaning, dtype = _ON_FLOATS[function], float64
    else:
        raise UnsupportedError("no lowering")
    return meaning(*(cast(as_expr(x, dtype), dtype) for x in args))
