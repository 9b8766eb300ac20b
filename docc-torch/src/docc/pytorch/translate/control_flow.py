"""`torch.cond` and `while_loop` as the SDFG's branch and loop.

The nested graphs take and give row-major containers, in which a number has no dimensions. Sizes
need no passing: all graphs of one SDFG share its symbols.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from docc import ops
from docc.errors import UnsupportedError
from docc.pytorch.translate.scalars import dtype_of, element
from docc.sdfg import SDFG, Branch, Container, Field, Graph, Loop, Role
from docc.sdfg.dtypes import boolean, int64
from docc.sdfg.scalar import Expr
from docc.sdfg.strides import dense_strides

if TYPE_CHECKING:
    from docc.pytorch.translate.scope import Scope


def _cond(
    scope: Scope,
    results: Sequence[Any],
    predicate: Any,
    then: fx.GraphModule,
    otherwise: fx.GraphModule,
    operands: Sequence[Any],
) -> list[Any]:
    truth = _store(scope.graph, element(predicate, boolean))
    passed = _Passed(scope, operands, then, otherwise)
    outputs = [_declare(scope, result) for result in results]
    branches = passed.nest("then", then, outputs), passed.nest("otherwise", otherwise, outputs)
    scope.graph.add(Branch(_names([truth, *passed.containers]), _names(outputs), *branches))
    return _values(scope, outputs, results)


def _while_loop(
    scope: Scope,
    results: Sequence[Any],
    condition: fx.GraphModule,
    step: fx.GraphModule,
    carried: Sequence[Any],
    rest: Sequence[Any],
) -> list[Any]:
    # A number that the loop changes is data, even if it starts as a size.
    carried = [x if isinstance(x, ops.Tensor) else element(x, int64) for x in carried]
    passed = _Passed(scope, [*carried, *rest], condition, step)
    state, stepped = ([_declare(scope, result) for result in results] for _ in range(2))
    truth = _declare(scope, True)
    graphs = passed.nest("condition", condition, [truth]), passed.nest("step", step, stepped)
    scope.graph.add(Loop(_names(passed.containers), _names([*state, *stepped, truth]), *graphs))
    return _values(scope, state, results)


LOWERINGS: dict[object, Callable[..., list[Any]]] = {
    torch.ops.higher_order.cond: _cond,
    torch.ops.higher_order.while_loop: _while_loop,
}
"""Each takes the scope, the operator's fake results and the native values of its arguments."""


class _Passed:
    """What an operator's nested graphs take: its operands, then the constants in those graphs."""

    def __init__(self, scope: Scope, operands: Sequence[Any], *modules: fx.GraphModule) -> None:
        self.scope, self.operands = scope, operands
        self.constants = scope.constants_in(*modules)
        values = [*operands, *(value for _, value in self.constants.values())]
        self.containers = [
            _store(scope.graph, value) for value in values if isinstance(value, ops.Tensor | Expr)
        ]

    def nest(self, name: str, module: fx.GraphModule, outputs: Sequence[Container]) -> SDFG:
        inner = self.scope.nested(name)

        def receive(value: Any) -> Any:
            if isinstance(value, Expr):
                return inner.graph.declare(value.dtype, (), Role.INPUT).at()
            if isinstance(value, ops.Tensor):
                container = inner.graph.declare(value.dtype, value.shape, Role.INPUT)
                return replace(value, graph=inner.graph, field=container.field)
            return value

        placeholders = module.graph.find_nodes(op="placeholder")
        inner.values.update(zip(placeholders, map(receive, self.operands), strict=True))
        inner.constants = {key: (slot, receive(x)) for key, (slot, x) in self.constants.items()}
        for value, container in zip(inner.native(inner.translate(module)), outputs, strict=True):
            if not container.shape:
                value = element(value, container.dtype)
            elif value.shape != container.shape:
                raise UnsupportedError("the shape of a result depends on the path taken")
            _store(inner.graph, value, Role.OUTPUT)
        return inner.finish()


def _store(graph: Graph, value: ops.Tensor | Expr, role: Role = Role.TRANSIENT) -> Container:
    field = Field((), value) if isinstance(value, Expr) else value.field
    return graph.store(field, role, dense_strides(field.shape))


def _declare(scope: Scope, value: object) -> Container:
    if isinstance(value, int | torch.SymInt):
        return scope.graph.declare(dtype_of(value), (), strides=())
    result = scope.result(value)
    return scope.graph.declare(result.dtype, result.shape, strides=dense_strides(result.shape))


def _values(scope: Scope, containers: Sequence[Container], fakes: Sequence[Any]) -> list[Any]:
    return [
        scope.tensor(container.field, x) if isinstance(x, torch.Tensor) else container.at()
        for container, x in zip(containers, fakes, strict=True)
    ]


def _names(containers: Sequence[Container]) -> tuple[str, ...]:
    return tuple(container.name for container in containers)
