"""The type and the shape in which operands meet, by PyTorch's rules."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest

from docc.errors import GraphError
from docc.ops.tensor import Operand, Tensor, differ
from docc.sdfg import Shape
from docc.sdfg.dtypes import DTYPES, DType, boolean, float32, int64
from docc.sdfg.scalar import Expr
from docc.sdfg.symbolic import Size, at_most, larger, smaller

_CATEGORY = {"bool": 0, "int": 1, "uint": 1, "float": 2}


def promote_types(a: DType, b: DType) -> DType:
    """The smallest type that has the values of both, except that any float beats any integer."""
    low, high = sorted((a, b), key=lambda dtype: (_CATEGORY[dtype.kind], dtype.bytes, dtype.kind))
    if a is b or _CATEGORY[low.kind] != _CATEGORY[high.kind]:
        return high
    if low.is_half and high.is_half:
        return float32
    if (low.kind, high.kind) != ("int", "uint"):
        return high
    if high.bytes == 8:
        raise GraphError(f"no type holds both {a} and {b}")
    return DTYPES[f"int{16 * high.bytes}"]


def result_type(*operands: Operand) -> DType:
    """Tensors with dimensions decide, then those without, then scalars.

    A later group has a say only if it is of a higher category: bool, integer, float.
    """
    tensors = [x for x in operands if isinstance(x, Tensor)]
    groups = (
        [x.dtype for x in tensors if x.rank],
        [x.dtype for x in tensors if not x.rank],
        [_scalar_type(x) for x in operands if not isinstance(x, Tensor)],
    )
    candidates = [reduce(promote_types, group) for group in groups if group]
    return max(candidates, key=lambda dtype: _CATEGORY[dtype.kind])


def _scalar_type(value: object) -> DType:
    if isinstance(value, Expr):
        return (boolean, int64, float32)[_CATEGORY[value.dtype.kind]]
    return boolean if isinstance(value, bool) else float32 if isinstance(value, float) else int64


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    def meet(a: Size, b: Size) -> Size:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        if isinstance(a, int) and differ(a, b):
            raise GraphError(f"cannot broadcast {' with '.join(str(list(s)) for s in shapes)}")
        if at_most(2, a) or at_most(2, b):
            return a if at_most(2, a) and not isinstance(b, int) else b
        # Either may turn out to be 1, and then the other may be 0.
        return smaller(larger(a, b), a * b)

    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reduce(meet, column) for column in columns)[::-1]
