"""What a traced program computes, in a form that can be compared with another trace's.

Two traces of one computation differ in how they spell sizes, in their names, and in operators that
do nothing at one of the shapes. A listing has none of these.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._ops import HigherOrderOperator
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from docc.pytorch.translate.scope import fake

aten = torch.ops.aten
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_SAME_VALUES = aten.alias.default, aten.contiguous.default
_CHECKS = (
    aten._assert_scalar.default,
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range_for_size.default,
)
_ASSIGNED: dict[object, int] = {aten.copy_.default: 1, aten.index_put_.default: 2}
"""The position of the value among each assignment's arguments."""
_ENDLESS = 2**63 - 1


def listing(program: ExportedProgram, sizes: Mapping[sympy.Symbol, Any]) -> list[Any]:
    """The operators in order, with `sizes` in place of the symbols of the inputs' shapes."""
    lister = _Lister(sizes)
    specs = enumerate(program.graph_signature.input_specs)
    results = lister.run(program.graph_module, [_origin(program, *spec) for spec in specs])
    return [*lister.steps, results, program.call_spec.out_spec]


def _origin(program: ExportedProgram, position: int, spec: InputSpec) -> object:
    if spec.kind is InputKind.USER_INPUT:
        # Constants come before the inputs, and one trace may have more of them.
        return "input", position - len(program.graph_signature.input_specs)
    if spec.kind is not InputKind.CONSTANT_TENSOR:
        return "weight", spec.target
    value = program.constants[spec.target or ""]
    assert isinstance(value, torch.Tensor)
    content = value.detach().cpu().flatten().clone().view(torch.uint8).numpy().tobytes()
    return "constant", value.dtype, value.shape, content


class _Lister:
    def __init__(self, sizes: Mapping[sympy.Symbol, Any]) -> None:
        self.steps: list[Any] = []
        self._sizes = sizes

    def run(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        """List a graph's operators. A value is a size, an argument, or the number of its step."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in module.graph.nodes:
            if (size := self._size(fake(node))) is not None:
                values[node] = size
            elif node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                values[node] = self._call(node, *_plain((node.args, node.kwargs), values))
        return _plain(module.graph.output_node().args[0], values)

    def _size(self, value: object) -> Any:
        """None unless `value` is a number that the shapes of the inputs decide."""
        if isinstance(value, int):
            return value
        if not isinstance(value, _SYMBOLIC):
            return None
        expression = value.node.expr
        if not expression.free_symbols <= self._sizes.keys():
            return None
        size = sympy.sympify(expression.xreplace(self._sizes))
        kind = value.node.pytype
        return size if size.free_symbols else kind(size)

    def _call(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        target = node.target
        if target in _CHECKS:
            return None
        if isinstance(fake(node), _SYMBOLIC):
            # No step, since a number that only checks read is no part of the computation.
            return target, fx.node.map_aggregate((args, kwargs), _exactly)
        if target in _SAME_VALUES or (target is aten.slice.Tensor and self._whole(node, *args)):
            return args[0]
        if target is aten.expand.default and _only_keeps(args[1], fake(node.args[0]).ndim):
            return args[0]
        if self._only_shapes_an_assigned_value(node):
            return args[0]
        if target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if target is torch.ops.higher_order.cond and isinstance(args[0], bool):
            return self.run(args[1 if args[0] else 2], args[3])
        if isinstance(target, HigherOrderOperator):
            args = self._nested(target, node.args, args)
        # Numbers that Python takes for equal, as 1 and 1.0 or 0.0 and -0.0, may compute otherwise.
        self.steps.append((target, fx.node.map_aggregate((args, kwargs), _exactly)))
        return "step", len(self.steps)

    def _only_shapes_an_assigned_value(self, node: fx.Node) -> bool:
        """`x[i] = v` drops the leading sizes of 1 from `v`, and expands it, to no effect."""
        if node.target is aten.view.default:
            before, after = ([*map(self._size, fake(x).shape)] for x in (node.args[0], node))
            if None in before or [1] * (len(before) - len(after)) + after != before:
                return False
        elif node.target is not aten.expand.default:
            return False
        return bool(node.users) and all(
            node is user.args[_ASSIGNED[user.target]] and user.args.count(node) == 1
            if user.target in _ASSIGNED
            else self._only_shapes_an_assigned_value(user)
            for user in node.users
        )

    def _whole(self, node: fx.Node, _: Any, *bounds: Any) -> bool:
        defaults: list[Any] = [0, None, None, 1]
        dim, start, end, step = [*bounds, *defaults[len(bounds) :]]
        extent = self._size(fake(node.args[0]).shape[dim])
        return not node.kwargs and not start and step == 1 and end in (None, _ENDLESS, extent)

    def _nested(self, target: object, nodes: Sequence[Any], args: list[Any]) -> list[Any]:
        """The graphs of a loop or a branch take its symbolic sizes as extra operands."""
        if target is torch.ops.higher_order.cond or target is torch.ops.higher_order.while_loop:
            pairs = zip(nodes[-1], args[-1], strict=True)
            args = [*args[:-1], [x for node, x in pairs if self._size(fake(node)) is None]]
        return [self._body(x) if isinstance(x, fx.GraphModule) else x for x in args]

    def _body(self, module: fx.GraphModule) -> list[Any]:
        lister, arguments, count = _Lister(self._sizes), [], 0
        for node in module.graph.find_nodes(op="placeholder"):
            count += self._size(fake(node)) is None
            arguments.append(("operand", count))
        results = lister.run(module, arguments)
        return [*lister.steps, results]


def _only_keeps(expanded: Sequence[Any], rank: int) -> bool:
    return len(expanded) == rank and all(size in (-1, 1) for size in expanded)


def _plain(argument: Any, values: Mapping[fx.Node, Any]) -> Any:
    if isinstance(argument, list | tuple):
        return [_plain(x, values) for x in argument]
    if isinstance(argument, dict):
        return {key: _plain(x, values) for key, x in argument.items()}
    return values[argument] if isinstance(argument, fx.Node) else argument


def _exactly(value: Any) -> Any:
    return repr(value) if isinstance(value, bool | float | complex) else value
