"""Python's arithmetic on run-time numbers that are not sizes, as scalar expressions.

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
from docc.sdfg.dtypes import DType, boolean, float64, int64, uint64
from docc.sdfg.scalar import Expr, as_expr, cast, equal, fault_if, op, select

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


def _exact(result: Expr, wrapped: Expr) -> Expr:
    """Python's integers do not wrap, so the call fails as for an index that is out of range."""
    return result + fault_if(wrapped)


def _add(a: Expr, b: Expr) -> Expr:
    return _exact(a + b, op("ne", a + b < a, b < 0))


def _subtract(a: Expr, b: Expr) -> Expr:
    return _exact(a - b, op("ne", a - b > a, b < 0))


def _multiply(a: Expr, b: Expr) -> Expr:
    # Wrapping is off by a multiple of 2**64, and rounding by far less.
    error = cast(a, float64) * cast(b, float64) - cast(a * b, float64)
    return _exact(a * b, op("abs", error) > 2.0**62)


_LOWEST = -(2**63)
_ON_INTEGERS: dict[object, Callable[..., Expr]] = {
    **{f: _ON_FLOATS[f] for f in (operator.pos, torch.sym_max, torch.sym_min)},
    operator.add: _add,
    operator.sub: _subtract,
    operator.mul: _multiply,
    operator.neg: lambda a: _exact(-a, equal(a, _LOWEST)),
    operator.abs: lambda a: _exact(op("abs", a), equal(a, _LOWEST)),
    operator.floordiv: lambda a, b: _exact(op("floor_div", a, b), equal(a, _LOWEST) & equal(b, -1)),
    operator.mod: partial(op, "floor_mod"),
}
ITEM = torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default


def dtype_of(number: object) -> DType:
    """The type that holds a Python number, or its symbolic stand-in."""
    if isinstance(number, bool | torch.SymBool):
        return boolean
    return float64 if isinstance(number, float | torch.SymFloat) else int64


def element(value: Any, dtype: DType) -> Expr:
    """A number, a size, an expression or a tensor of one element, as an expression of `dtype`."""
    if isinstance(value, ops.Tensor):
        value = value.at(*[0] * value.rank)
    return cast(as_expr(value, dtype), dtype)


def scalar(function: object, args: Sequence[Any], dtype: DType) -> Expr:
    """What a Python function gives for numbers, sizes and expressions."""
    if function in ITEM:
        item = element(args[0], dtype)
        return _exact(item, item < 0) if args[0].dtype is uint64 else item
    if function is torch.sym_ite:
        return select(element(args[0], boolean), *(element(x, dtype) for x in args[1:]))
    table = {boolean: _ON_BOOLS, float64: _ON_FLOATS, int64: _ON_INTEGERS}[dtype]
    if function in _COMPARISONS:
        types = [x.dtype if isinstance(x, Expr) else dtype_of(x) for x in args]
        table, dtype = _COMPARISONS, float64 if float64 in types else int64
    if function not in table:
        raise UnsupportedError("docc has no lowering for it")
    if dtype is int64 and any(isinstance(x, int) and not _LOWEST <= x < -_LOWEST for x in args):
        raise UnsupportedError("an integer has more than 64 bits")
    return table[function](*(element(x, dtype) for x in args))
