"""The table from ATen operators to `docc.ops`, and the call that looks one up."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket

from docc.errors import GraphError, UnsupportedError
from docc.ops import Operand, Tensor
from docc.ops.pointwise import convert
from docc.ops.promotion import result_type
from docc.ops.tensor import differ
from docc.sdfg import Graph, Shape, dtypes
from docc.sdfg.dtypes import DType

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims

DTYPES: dict[torch.dtype, DType] = {getattr(torch, name): d for name, d in dtypes.DTYPES.items()}

# These say where and how a result is kept. That is the importer's business, not the operator's.
PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad"}


@dataclass(frozen=True)
class Result:
    """What PyTorch says that an operator gives."""

    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class Site:
    """One use of an operator. `dtype` and `shape` are those of its first result."""

    graph: Graph
    results: Sequence[Result | None]

    def result(self, number: int) -> Result:
        result = self.results[number]
        if result is None:
            raise UnsupportedError(f"result {number} is not a tensor")
        return result

    @property
    def dtype(self) -> DType:
        return self.result(0).dtype

    @property
    def shape(self) -> Shape:
        return self.result(0).shape


Lowered: TypeAlias = Tensor | Sequence[Tensor | None]
Entry: TypeAlias = Callable[..., Lowered]
"""Takes a `Site`, then each argument of the operator's schema by position, defaults filled in."""
Operators: TypeAlias = "OpOverload | OpOverloadPacket | tuple[Operators, ...]"
E = TypeVar("E", bound=Entry)

TABLE: dict[OpOverload, Entry] = {}
BY_NAME: dict[str, Entry] = {}
"""For the operators of other libraries, which exist only once those are imported."""


def common_type(*operands: Operand) -> DType:
    """Where a result does not tell it: a Python float among integers has the default dtype."""
    dtype = result_type(*operands)
    floats = any(isinstance(x, Tensor) and x.dtype.is_float for x in operands)
    return DTYPES[torch.get_default_dtype()] if dtype.is_float and not floats else dtype


def torch_dtype(dtype: DType) -> torch.dtype:
    return next(theirs for theirs, ours in DTYPES.items() if ours is dtype)


def require_fit(dtype: DType, *values: object) -> None:
    """Some operators refuse a number that their type cannot hold. PyTorch is left to say so."""
    if dtype.kind == "bool":
        return
    info = (torch.finfo if dtype.is_float else torch.iinfo)(torch_dtype(dtype))
    for value in values:
        if not isinstance(value, int | float) or (dtype.is_float and not math.isfinite(value)):
            continue
        if not info.min <= value <= info.max:
            raise UnsupportedError(f"{dtype} cannot hold {value}")


def overloads(operators: Operators) -> Iterator[OpOverload]:
    """A packet such as `aten.add` stands for its overloads that give tensors and change none."""
    if isinstance(operators, tuple):
        for operator in operators:
            yield from overloads(operator)
    elif isinstance(operators, OpOverloadPacket):
        for name in operators.overloads():
            schema = getattr(operators, name)._schema
            if not schema.is_mutable and any("Tensor" in str(r.type) for r in schema.returns):
                yield getattr(operators, name)
    else:
        yield operators


def lowers(*operators: Operators) -> Callable[[E], E]:
    def register(entry: E) -> E:
        TABLE.update(dict.fromkeys(overloads(operators), entry))
        return entry

    return register


def entries(table: Mapping[Operators, Entry]) -> None:
    for operators, entry in table.items():
        lowers(operators)(entry)


def direct(table: Mapping[Operators, Callable[..., Lowered]]) -> None:
    """Entries for functions that take the operator's arguments, and have no use for the site."""

    def without_site(function: Callable[..., Lowered]) -> Entry:
        return lambda _, *arguments: function(*arguments)

    entries({operators: without_site(function) for operators, function in table.items()})


def lower(
    graph: Graph,
    op: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    result: Result | Sequence[Result | None],
) -> Lowered:
    """Add an operator to `graph`. After an UnsupportedError, the caller drops what was added."""
    if (entry := TABLE.get(op) or BY_NAME.get(op.name())) is None:
        raise UnsupportedError(f"docc has no lowering for {op}")
    site = Site(graph, [result] if isinstance(result, Result) else result)
    try:
        lowered = entry(site, *(_typed(op, x) for x in arguments_of(op, args, kwargs)))
    except GraphError as error:
        # Tracing lets some wrong operands pass. PyTorch has the last word on those.
        raise UnsupportedError(f"{op}: {error}") from error
    tensors = [lowered] if isinstance(lowered, Tensor) else lowered
    pairs = zip(tensors, site.results, strict=True)
    found = [None if x is None or wanted is None else fitted(op, x, wanted) for x, wanted in pairs]
    return found[0] if isinstance(result, Result) and found[0] is not None else found


def arguments_of(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    for position, formal in enumerate(op._schema.arguments):
        if formal.name in PLACEMENT:
            continue
        given = position < len(args)
        yield args[position] if given else kwargs.get(formal.name, formal.default_value)


def _typed(op: OpOverload, value: Any) -> Any:
    if isinstance(value, complex) or (isinstance(value, torch.dtype) and value not in DTYPES):
        raise UnsupportedError(f"{op}: docc has no type for {value}")
    return DTYPES[value] if isinstance(value, torch.dtype) else value


def fitted(op: OpOverload, x: Tensor, wanted: Result) -> Tensor:
    """With PyTorch's spelling of the shape, which knows which symbolic sizes are equal."""
    if x.rank != len(wanted.shape) or any(map(differ, x.shape, wanted.shape)):
        raise UnsupportedError(f"{op} gives {x}, but PyTorch expects {list(wanted.shape)}")
    x = convert(x, wanted.dtype)
    return Tensor(x.graph, x.field) if x.shape == wanted.shape else x.view(wanted.shape, x.at)
