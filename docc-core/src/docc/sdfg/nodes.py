"""The SDFG: what a program computes, with no word on how.

    SDFG      = name, symbols, containers, body: Node*
    Container = name, dtype, shape, role, strides, reuses, is_table
    Field     = axes, value: Expr                       an array given by a formula
    Node      = Map(axes, target, value, update)        target = value, for all values of the axes
              | Library(axes, target, value, operation, operands: Field*)
              | Extern(inputs, outputs, name, index)    a call that leaves docc
              | Native(inputs, outputs, name, source)   a call of a user's C function
              | Measure(input, symbol)                  a size that depends on data gets its value
              | Branch(inputs, outputs, condition, then: SDFG, otherwise: SDFG)
              | Loop(inputs, outputs, condition: SDFG, step: SDFG)

Each element of a container is written once, and all writes to a container come before its first
read. Several nodes may write a part each (concatenation). The one exception is a map with `update`
(scatter), which changes elements that earlier nodes wrote.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from docc.sdfg.dtypes import DType
from docc.sdfg.measured import Measured
from docc.sdfg.scalar import TRUE, Expr, Memlet, Var, memlets
from docc.sdfg.strides import flatten
from docc.sdfg.symbolic import Axis, Size, Symbol, hint, volume
from docc.sdfg.terms import substitute

if TYPE_CHECKING:
    from docc.sdfg.graph import Graph

Shape: TypeAlias = tuple[Size, ...]


class Role(enum.Enum):
    INPUT = "input"
    PARAMETER = "parameter"
    """An input that seldom changes, so that `prepare` may work on it ahead of time."""
    PACKED = "packed"
    """What `prepare` has computed from parameters."""
    OUTPUT = "output"
    TRANSIENT = "transient"

    @property
    def is_weight(self) -> bool:
        return self in (Role.PARAMETER, Role.PACKED)


@dataclass(frozen=True)
class Container:
    """An array. `strides` count elements, and are None until a pass chooses the layout."""

    name: str
    dtype: DType
    shape: Shape
    role: Role = Role.TRANSIENT
    strides: Shape | None = None
    reuses: str = ""
    """An input whose memory this takes over. On an output a front end allows that, and passes then
    settle it. Either way no value depends on it."""
    is_table: bool = False
    """Whether `quantize` may round it where it is looked up: it holds embeddings, not a mask."""

    def at(self, *indices: Size) -> Memlet:
        return Memlet(self.name, indices, self.dtype, TRUE)

    @property
    def field(self) -> Field:
        return Field.of(self.shape, self.at)

    @property
    def layout(self) -> Shape:
        assert self.strides is not None, f"{self.name} has no layout yet"
        return self.strides

    def offset(self, indices: Iterable[Size]) -> Size:
        return flatten(indices, self.layout)

    @property
    def bytes(self) -> Size:
        """From the first element to just past the last."""
        if 0 in self.shape:
            return 0
        return (self.offset(extent - 1 for extent in self.shape) + 1) * self.dtype.bytes


def axes_of(shape: Iterable[Size]) -> tuple[Axis, ...]:
    return tuple(Axis(f"i{d}", extent) for d, extent in enumerate(shape))


def positions(axes: Iterable[Axis]) -> tuple[Size, ...]:
    """The axes as indices: one that can only be zero is written so."""
    return tuple(0 if axis.extent == 1 else axis for axis in axes)


@dataclass(frozen=True)
class Field:
    """An array as a function of its indices. A view is a field whose value is one memlet."""

    axes: tuple[Axis, ...]
    value: Expr

    @staticmethod
    def of(shape: Iterable[Size], element: Callable[..., Expr]) -> Field:
        axes = axes_of(shape)
        return Field(axes, element(*positions(axes)))

    @property
    def shape(self) -> Shape:
        return tuple(axis.extent for axis in self.axes)

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def at(self, *indices: Size) -> Expr:
        return substitute(self.value, dict(zip(self.axes, indices, strict=True)))


@dataclass(frozen=True)
class Origin:
    """One of the front end's operators. Its place in the model is filled in only on request."""

    operator: str
    module: str = ""
    file: str = ""
    line: int = 0


REARRANGE = "rearrange"
"""The operator in the origin of a map that only lays out an operand as a plan wants it."""


@dataclass(frozen=True)
class Computation:
    """A node that gives each element of its target a value."""

    axes: tuple[Axis, ...]
    target: Memlet
    value: Expr
    origin: tuple[Origin, ...] = field(default=(), kw_only=True, compare=False)
    """The operators that went into this node. A library node's own comes first."""

    @property
    def shape(self) -> Shape:
        return tuple(axis.extent for axis in self.axes)

    @property
    def expressions(self) -> tuple[Any, ...]:
        """All that the node evaluates."""
        return *self.target.parts, self.value

    @cached_property
    def memlets(self) -> list[Memlet]:
        return memlets(*self.expressions)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(access.container for access in self.memlets))

    @property
    def writes(self) -> tuple[str, ...]:
        return (self.target.container,)

    def rewritten(self, change: Callable[[Any], Any]) -> Self:
        """With `change` applied to the target and to each expression."""
        return replace(self, target=change(self.target), value=change(self.value))

    def over(self, axes: tuple[Axis, ...], indices: Sequence[Size]) -> Self:
        """The same elements, visited by other axes. `indices` gives the old axes by the new."""
        values = dict(zip(self.axes, indices, strict=True))
        target, value = substitute(self.target, values), substitute(self.value, values)
        return replace(self, axes=axes, target=target, value=value)


@dataclass(frozen=True)
class Map(Computation):
    """The axes are parallel, and the `Reduce` terms of the value are the map's stages.

    With `update`, the axes run in order and the value meets the element that is there: "set"
    replaces it, and "add", "mul", "max" and "min" combine the two. A false guard skips the write.
    """

    update: str | None = None

    @property
    def work(self) -> int:
        return hint(volume(self.shape))


class Operation(ABC):
    """What a library node computes. Subclasses are frozen dataclasses."""

    @abstractmethod
    def expand(self, graph: Graph, *operands: Field) -> Field:
        """The reference meaning. It may add maps and simpler library nodes to `graph`."""

    def preferred_order(self, rank: int) -> Sequence[int]:
        """The result's axes from the outermost in memory inwards, as kernels like to write it."""
        return range(rank)

    def scalable(self, rank: int) -> tuple[int, int, int] | None:
        """(result axis, operand, its axis), if scaling that operand along it scales the result."""
        return None

    def products(self, shape: Shape, *operands: Field) -> Size:
        """How many multiply-adds the definition needs for a result of this shape."""
        return 0


def result_of(dtype: DType) -> Var:
    """Stands for the operation's own result in the value of a library node."""
    return Var("result", dtype.arithmetic)


@dataclass(frozen=True)
class Library(Computation):
    """The axes run over the operation's result; the value is the epilogue applied to it."""

    operation: Operation
    operands: tuple[Field, ...]
    result: Var
    plan: str = field(default="", kw_only=True, compare=False)
    """For reports: the name of the plan that made this node."""
    products: Size = field(default=0, kw_only=True, compare=False)
    """For reports: the multiply-adds that the plan needs."""

    @property
    def expressions(self) -> tuple[Any, ...]:
        return *(operand.value for operand in self.operands), *super().expressions

    def rewritten(self, change: Callable[[Any], Any]) -> Self:
        operands = tuple(Field(operand.axes, change(operand.value)) for operand in self.operands)
        return replace(super().rewritten(change), operands=operands)


@dataclass(frozen=True)
class Call:
    """A node that takes and gives whole containers, whose layouts are fixed."""

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    origin: tuple[Origin, ...] = field(default=(), kw_only=True, compare=False)

    @property
    def bindings(self) -> list[tuple[SDFG, tuple[str, ...]]]:
        """Each nested SDFG, with the containers that are its arguments."""
        return []

    def with_nested(self, change: Callable[[SDFG], SDFG]) -> Self:
        return self


@dataclass(frozen=True)
class Extern(Call):
    """Calls back the host, which knows what `index` means. Externs run in order, and all run."""

    name: str
    index: int


@dataclass(frozen=True)
class Native(Call):
    """Calls `int name(void **buffers)`, which has no effect but on its outputs, and gives a status.

    `source` defines it, and is linked in. The name ends in a hash of the source and the flags.
    """

    name: str
    source: str = field(repr=False)
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Measure(Call):
    """Reads one int64, which `symbol` is from here on. A call goes no further after a fault, so
    with no symbol it guards what follows by the checks that computed its input."""

    symbol: Measured | None


@dataclass(frozen=True)
class Branch(Call):
    """The first input is a bool. It picks the SDFG that turns the others into the outputs."""

    then: SDFG
    otherwise: SDFG

    @property
    def bindings(self) -> list[tuple[SDFG, tuple[str, ...]]]:
        return [(inner, self.reads[1:] + self.writes) for inner in (self.then, self.otherwise)]

    def with_nested(self, change: Callable[[SDFG], SDFG]) -> Self:
        return replace(self, then=change(self.then), otherwise=change(self.otherwise))


@dataclass(frozen=True)
class Loop(Call):
    """`while condition(state, rest): state = step(state, rest)`.

    It reads the first state, then the rest. It writes the last state, then as many containers
    again that hold a step's result, then the condition's bool. A result of the step may reuse the
    part of the state that it replaces.
    """

    condition: SDFG
    step: SDFG

    @property
    def state(self) -> tuple[str, ...]:
        return self.writes[: len(self.writes) // 2]

    @property
    def stepped(self) -> tuple[str, ...]:
        return self.writes[len(self.state) : -1]

    @property
    def bindings(self) -> list[tuple[SDFG, tuple[str, ...]]]:
        inputs = self.state + self.reads[len(self.state) :]
        return [(self.condition, inputs + self.writes[-1:]), (self.step, inputs + self.stepped)]

    def with_nested(self, change: Callable[[SDFG], SDFG]) -> Self:
        return replace(self, condition=change(self.condition), step=change(self.step))


Node: TypeAlias = Map | Library | Extern | Native | Measure | Branch | Loop


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes from the start of the workspace."""

    offsets: Mapping[str, Size]
    tops: Sequence[Size]
    """For each node of the body and then of `undo`, where the transients that live during it end.
    The rest is its own to use."""


@dataclass(frozen=True, eq=False, repr=False)
class SDFG:
    """Callers pass the symbols' values, and one buffer for each of `arguments`."""

    name: str
    symbols: tuple[Symbol, ...]
    containers: Mapping[str, Container]
    body: tuple[Node, ...]

    # The last passes add these.
    undo: tuple[Map, ...] = ()
    """For each update in place, a map that writes back what was there."""
    packers: tuple[SDFG, ...] = ()
    """Each computes one packed container."""
    memory: MemoryPlan | None = None

    def having(self, *roles: Role) -> list[Container]:
        return [container for container in self.containers.values() if container.role in roles]

    @property
    def inputs(self) -> list[Container]:
        return self.having(Role.INPUT, Role.PARAMETER)

    @property
    def outputs(self) -> list[Container]:
        return self.having(Role.OUTPUT)

    @property
    def arguments(self) -> list[Container]:
        return self.inputs + self.outputs

    def with_body(self, body: Iterable[Node]) -> SDFG:
        """With these nodes, and without the transients that none of them writes."""
        nodes = tuple(body)
        written = {name for node in nodes for name in node.writes}
        containers = {
            name: container
            for name, container in self.containers.items()
            if name in written or container.role is not Role.TRANSIENT
        }
        return replace(self, containers=containers, body=nodes)

    def __repr__(self) -> str:
        from docc.sdfg.printer import print_sdfg

        return print_sdfg(self)
