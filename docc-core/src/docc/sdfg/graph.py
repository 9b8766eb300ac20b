"""An SDFG under construction. Front ends fill an empty one; passes refill a copy."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from docc.sdfg.dtypes import DType
from docc.sdfg.nodes import (
    SDFG,
    Container,
    Field,
    Library,
    Map,
    Node,
    Operation,
    Origin,
    Role,
    Shape,
    axes_of,
    positions,
    result_of,
)
from docc.sdfg.scalar import narrow
from docc.sdfg.strides import dense_strides
from docc.sdfg.symbolic import Size, Symbol
from docc.sdfg.terms import replace_terms


class Graph:
    def __init__(self, name: str, symbols: Iterable[Symbol] = ()) -> None:
        self.name = name
        self.symbols = list(symbols)
        self.containers: dict[str, Container] = {}
        self.body: list[Node] = []
        self.origin: tuple[Origin, ...] = ()
        """Given to each node that is added without one."""
        self.changing: set[str] = set()
        """Inputs that the caller lets the graph change, and their updated copies. Only a hint."""

    @staticmethod
    def refilling(sdfg: SDFG) -> Graph:
        """The containers of `sdfg`, and no nodes yet."""
        graph = Graph(sdfg.name, sdfg.symbols)
        graph.containers.update(sdfg.containers)
        return graph

    def finish(self) -> SDFG:
        return SDFG(self.name, tuple(self.symbols), self.containers, ()).with_body(self.body)

    def declare(
        self,
        dtype: DType,
        shape: Iterable[Size],
        role: Role = Role.TRANSIENT,
        strides: Shape | None = None,
    ) -> Container:
        """A new container. Arguments are row-major unless `strides` says otherwise."""
        shape = tuple(shape)
        if strides is None and role is not Role.TRANSIENT:
            strides = dense_strides(shape)
        number = len(self.containers)
        while (name := f"{role.value[0]}{number}".replace("i", "x")) in self.containers:
            number += 1
        self.containers[name] = Container(name, dtype, shape, role, strides)
        return self.containers[name]

    def add(self, node: Node) -> None:
        self.body.append(node if node.origin else replace(node, origin=self.origin))

    def store(
        self, field: Field, role: Role = Role.TRANSIENT, strides: Shape | None = None
    ) -> Container:
        """Compute a field into a new container."""
        container = self.declare(field.dtype, field.shape, role, strides)
        self.add(Map(field.axes, container.at(*positions(field.axes)), field.value))
        return container

    def pack(self, field: Field, order: Iterable[int] | None = None) -> Field:
        """A view of a dense copy, whose dimensions lie in memory in `order`."""
        return self.store(field, strides=dense_strides(field.shape, order)).field

    def call(
        self, operation: Operation, operands: Sequence[Field], shape: Shape, dtype: DType
    ) -> Field:
        """Add a library node, and give a view of its result."""
        container, axes, result = self.declare(dtype, shape), axes_of(shape), result_of(dtype)
        target = container.at(*positions(axes))
        self.add(Library(axes, target, narrow(result, dtype), operation, tuple(operands), result))
        return container.field

    def finish_with(self, node: Library, result: Field) -> None:
        """Add the map that applies the epilogue of `node` to a result computed another way."""
        value = replace_terms(node.value, {node.result: result.at(*positions(node.axes))})
        self.add(Map(node.axes, node.target, value, origin=node.origin))

    def expand(self, node: Library) -> None:
        """Add the reference expansion of a library node."""
        self.origin = node.origin
        self.finish_with(node, node.operation.expand(self, *node.operands))
