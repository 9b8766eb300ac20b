"""`torch.cond` and `while_loop` as the SDFG's branch and loop.

The nested graphs take and give row-major containers. Sizes need no passing: all graphs of one
SDFG share its symbols.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from docc import ops
from docc.errors import UnsupportedError
from docc.pytorch.lowerings import Result
from docc.sdfg import SDFG, Branch, Container, Field, Loop, Role
from docc.sdfg.dtypes import boolean
from docc.sdfg.scalar import Expr, as_expr, cast
from docc.sdfg.symbolic import dense_strides

if TYPE_CHECKING:
    from docc.pytorch.scope import Scope


def _cond(
    scope: Scope,
    results: Sequence[Result | None],
    predicate: Any,
    then: fx.GraphModule,
    otherwise: fx.GraphModule,
    operands: Sequence[Any],
) -> list[Container]:
    truth = scope.graph.store(_truth(predicate), strides=())
    passed = _Passed(scope, operands, then, otherwise)
    outputs = [_declare(scope, result) for result in results]
    branches = passed.nest("then", then, outputs), passed.nest("otherwise", otherwise, outputs)
    scope.graph.add(Branch(_names([truth, *passed.containers]), _names(outputs), *branches))
    return outputs


def _while_loop(
    scope: Scope,
    results: Sequence[Result | None],
    condition: fx.GraphModule,
    step: fx.GraphModule,
    carried: Sequence[Any],
    rest: Sequence[Any],
) -> list[Container]:
    passed = _Passed(scope, [*carried, *rest], condition, step)
    state, stepped = ([_declare(scope, result) for result in results] for _ in range(2))
    truth = _declare(scope, Result(boolean, ()))
    graphs = passed.nest("condition", condition, [truth]), passed.nest("step", step, stepped)
    scope.graph.add(Loop(_names(passed.containers), _names([*state, *stepped, truth]), *graphs))
    return state


LOWERINGS: dict[object, Callable[..., list[Container]]] = {
    torch.ops.higher_order.cond: _cond,
    torch.ops.higher_order.while_loop: _while_loop,
}


class _Passed:
    """What an operator's nested graphs take: its operands, then the constants in those graphs."""

    def __init__(self, scope: Scope, operands: Sequence[Any], *modules: fx.GraphModule) -> None:
        if any(isinstance(operand, Expr) for operand in operands):
            raise UnsupportedError("an operand is a float or a bool")
        self.scope, self.operands = scope, operands
        self.constants = scope.constants_in(*modules)
        values = [*operands, *(value for _, value in self.constants.values())]
        self.containers = [
            scope.graph.store(value.field, strides=dense_strides(value.shape))
            for value in values
            if isinstance(value, ops.Tensor)
        ]

    def nest(self, name: str, module: fx.GraphModule, outputs: Sequence[Container]) -> SDFG:
        inner = self.scope.nested(name)

        def receive(value: Any) -> Any:
            if not isinstance(value, ops.Tensor):
                return value
            container = inner.graph.declare(value.dtype, value.shape, Role.INPUT)
            return ops.Tensor(inner.graph, container.field, value.strides, value.offset)

        placeholders = module.graph.find_nodes(op="placeholder")
        inner.values.update(zip(placeholders, map(receive, self.operands), strict=True))
        inner.constants = {key: (slot, receive(x)) for key, (slot, x) in self.constants.items()}
        for value, container in zip(inner.native(inner.translate(module)), outputs, strict=True):
            field = _truth(value) if name == "condition" else value.field
            if field.shape != container.shape:
                raise UnsupportedError("the shape of a result depends on the path taken")
            inner.graph.store(field, Role.OUTPUT)
        return inner.finish()


def _truth(value: Any) -> Field:
    if isinstance(value, ops.Tensor):
        value = value.field.at(*[0] * len(value.shape))
    return Field((), cast(as_expr(value, boolean), boolean))


def _declare(scope: Scope, result: Result | None) -> Container:
    if result is None:
        raise UnsupportedError("a result is no tensor")
    return scope.graph.declare(result.dtype, result.shape, strides=dense_strides(result.shape))


def _names(containers: Sequence[Container]) -> tuple[str, ...]:
    return tuple(container.name for container in containers)
