"""The translation of one FX graph, node by node.

A node's value may exist on two sides. `values` has it as native code sees it: a tensor of
`docc.ops`, a complex pair of those, a size, a scalar expression or a list. It is OPAQUE where docc
cannot hold it, as with a complex input or a shape that depends on data. `slots` has it as Python
sees it, and is filled only on demand: Python receives whole tensors in eager's layout and takes
views of them itself, so aliasing and strides come out as in eager mode.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from docc import ops
from docc.errors import UnsupportedError
from docc.ops import selecting
from docc.ops.fourier import Complex
from docc.pytorch.lowerings import DTYPES, PARTS, Result, lower, lower_complex
from docc.pytorch.translate import control_flow, measuring
from docc.pytorch.translate.host import Fallback, Handover, Host, Slot, Step
from docc.pytorch.translate.layouts import writable_strides
from docc.pytorch.translate.scalars import ITEM, dtype_of, element, scalar
from docc.pytorch.translate.sizes import Sizes
from docc.pytorch.translate.transfers import download
from docc.sdfg import SDFG, Container, Extern, Field, Graph, Origin, Role, Shape
from docc.sdfg.dtypes import boolean, int64
from docc.sdfg.measured import upper_bound
from docc.sdfg.scalar import TRUE, Expr, const
from docc.sdfg.symbolic import Sym, evaluate

OPAQUE: Any = object()

_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_READERS = (
    torch.ops.aten.sym_size,
    torch.ops.aten.sym_stride,
    torch.ops.aten.sym_numel,
    torch.ops.aten.sym_storage_offset,
    torch.ops.aten.item,
    torch.ops.aten._local_scalar_dense,
)
_CHECKED_WHILE_TRACING = (
    torch.ops.aten._assert_tensor_metadata.default,
    torch.ops.aten.sym_constrain_range_for_size.default,
)


def fake(node: object) -> Any:
    """What tracing knew of a node's value."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def is_complex(node: fx.Node) -> bool:
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in tree_leaves(fake(node)))


def constants_of(*modules: fx.GraphModule) -> list[torch.Tensor]:
    """The tensors that these graphs, and those nested in them, hold as attributes."""

    def found(module: fx.GraphModule) -> Iterator[torch.Tensor]:
        for node in module.graph.find_nodes(op="get_attr"):
            value = operator.attrgetter(node.target)(module)
            if isinstance(value, fx.GraphModule):
                yield from found(value)
            elif isinstance(value, torch.Tensor):
                yield value

    return list({id(tensor): tensor for module in modules for tensor in found(module)}.values())


def operator_name(node: fx.Node) -> str:
    if isinstance(node.target, HigherOrderOperator):
        # Mutating and effectful operators arrive wrapped, and the user knows only the inner name.
        wrapped = (str(arg) for arg in node.args if isinstance(arg, OpOverload))
        return next(wrapped, node.target.name())
    return str(node.target) if isinstance(node.target, OpOverload) else node.name


class Scope:
    def __init__(self, graph: Graph, sizes: Sizes, host: Host) -> None:
        self.graph, self.sizes, self.host = graph, sizes, host
        self.values: dict[fx.Node, Any] = {}
        self.slots: dict[fx.Node, Slot] = {}
        self.constants: dict[int, tuple[Slot, Any]] = {}
        """Both sides of each tensor attribute, by its `id`."""
        self.refused: dict[fx.Node, str] = {}
        """Why each operator that is left to PyTorch is, in nested graphs too."""

    def nested(self, name: str) -> Scope:
        inner = Scope(Graph(f"{self.graph.name}_{name}"), self.sizes, self.host)
        inner.refused = self.refused
        return inner

    def constants_in(self, *modules: fx.GraphModule) -> dict[int, tuple[Slot, Any]]:
        return {id(tensor): self.constants[id(tensor)] for tensor in constants_of(*modules)}

    def translate(self, module: fx.GraphModule) -> list[Any]:
        """Add the nodes of a graph whose placeholders have values, and give its outputs."""
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self._attribute(node, operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                self.graph.origin = (Origin(operator_name(node), *node.meta.get("docc_place", ())),)
                self._call(node)
            elif node.op not in ("placeholder", "output"):
                raise UnsupportedError(f"expected a graph of ATen operators, but found {node.op}")
        self.graph.origin = ()
        return tree_leaves(module.graph.output_node().args[0])

    def finish(self) -> SDFG:
        """The SDFG, whose externs hand back only what native code goes on to read."""
        read = {name for node in self.graph.body for name in node.reads}
        for position, node in enumerate(self.graph.body):
            if isinstance(node, Extern):
                call = self.host.fallbacks[node.index]
                call.returned = [(i, c) for i, c in call.returned if c.name in read]
                writes = tuple(container.name for _, container in call.returned)
                self.graph.body[position] = replace(node, writes=writes)
        self.graph.symbols = list(self.sizes.symbols)
        return self.graph.finish()

    # From fake values to native ones

    def result(self, value: object) -> Result:
        if not isinstance(value, torch.Tensor):
            raise UnsupportedError("a result is no tensor")
        if value.dtype not in DTYPES:
            raise UnsupportedError(f"docc has no {value.dtype}")
        if value.layout is not torch.strided:
            raise UnsupportedError(f"docc has no {value.layout}")
        if value._is_zerotensor():
            raise UnsupportedError("an operand has no memory")
        shape = self.sizes.shape(value.shape)
        for extent in shape:
            upper_bound(extent)  # Planning memory would raise this too, but knows no source line.
        return Result(DTYPES[value.dtype], shape)

    def tensor(self, field: Field, value: torch.Tensor) -> ops.Tensor:
        """`field`, with the place in memory that it has in eager mode."""
        place = (*value.stride(), value.storage_offset())
        if self.sizes.standalone and any(map(free_unbacked_symbols, place)):
            return ops.Tensor(self.graph, field)
        strides, offset = self.sizes.shape(value.stride()), self.sizes.size(value.storage_offset())
        return ops.Tensor(self.graph, field, strides=strides, offset=offset)

    def number(self, value: object) -> Any:
        """A size, or a float or bool that tracing has settled."""
        if isinstance(value, torch.SymInt):
            return self.sizes.size(value)
        if isinstance(value, torch.SymFloat) and value.node.expr.is_number:
            return float(value.node.expr)
        if isinstance(value, torch.SymBool) and not value.node.expr.free_symbols:
            return bool(value.node.expr)
        if isinstance(value, int | float):
            return value
        raise UnsupportedError("a value exists only in Python")

    def native(self, arguments: Any) -> Any:
        """`arguments`, with each node's native value in its place."""

        def value(node: fx.Node) -> Any:
            if self.values[node] is OPAQUE:
                if isinstance(fake(node), torch.Tensor):
                    self.result(fake(node))  # Its error gives the precise reason.
                raise UnsupportedError("an operand exists only in Python")
            if isinstance(self.values[node], Sym):
                self.sizes.check_fit(fake(node))
            return self.values[node]

        return fx.map_arg(arguments, value)

    # Nodes

    def _attribute(self, node: fx.Node, value: object) -> None:
        if not isinstance(value, torch.Tensor):
            self.values[node] = value
            return
        self.slots[node], self.values[node] = self.constants[id(value)]
        literal = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
        if literal and value.ndim == 0 and self.values[node] is not OPAQUE:
            # Passes can reason about a number that the source code spells out.
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                number = const(value.item(), DTYPES[value.dtype])
            self.values[node] = self.tensor(Field((), number), value)

    def _call(self, node: fx.Node) -> None:
        if node.target is operator.getitem:
            whole, position = node.args
            assert isinstance(whole, fx.Node)
            parts = self.values[whole]
            self.values[node] = OPAQUE if parts is OPAQUE else parts[position]
            return
        graph, host = self.graph, self.host
        nodes, containers, fallbacks = len(graph.body), len(graph.containers), len(host.fallbacks)
        try:
            self.values[node] = self._lower(node)
        except UnsupportedError as error:
            del graph.body[nodes:], host.fallbacks[fallbacks:]
            while len(graph.containers) > containers:
                graph.containers.popitem()
            self.values[node] = OPAQUE
            if not _only_describes(node):
                self._fall_back(node, str(error))

    def _lower(self, node: fx.Node) -> Any:
        value: Any = () if fake(node) is None else fake(node)
        if node.target in _CHECKED_WHILE_TRACING:
            return None
        if isinstance(value, _SCALARS):
            return self._scalar(node, value)
        args, kwargs = self.native((node.args, node.kwargs))
        if node.target is torch.ops.aten._assert_scalar.default and (
            args[0] is True or args[0] is TRUE
        ):
            return None
        if node.target is torch.ops.aten._assert_scalar.default and self.sizes.standalone:
            return selecting.require(self.graph, element(args[0], boolean))
        if any(map(is_complex, (node, *node.all_input_nodes))):
            return self._complex(node, args, kwargs)
        if node.target in control_flow.LOWERINGS:
            return control_flow.LOWERINGS[node.target](self, value, *args, **kwargs)
        if not isinstance(node.target, OpOverload):
            raise UnsupportedError("docc has no lowering for it")
        integers = (isinstance(x, Expr) and x.dtype is int64 for x in tree_leaves((args, kwargs)))
        if any(integers) and not measuring.takes_no_size(node.target):
            raise UnsupportedError("a size or a position depends on data")
        lowered: Any = None
        if self.sizes.standalone:
            call = node.target, args, kwargs, value
            lowered = measuring.lower_by_data(self.graph, self.sizes, *call)
        several = isinstance(value, list | tuple)
        fakes = list(value) if several else [value]
        # Attention on a GPU also gives the lengths of its sequences, for the backward pass.
        absent = (type(None), int, torch.SymInt)
        results: Any = [None if isinstance(x, absent) else self.result(x) for x in fakes]
        if lowered is None:
            wanted = results if several else results[0]
            lowered = lower(self.graph, node.target, args, kwargs, wanted)
        tensors = [
            None if tensor is None else self.tensor(tensor.field, x)
            for tensor, x in zip(lowered if several else [lowered], fakes, strict=True)
        ]
        return tensors if several else tensors[0]

    def _complex(self, node: fx.Node, args: Any, kwargs: Any) -> Complex | ops.Tensor:
        value = fake(node)
        if any(isinstance(x, Expr) for x in tree_leaves((args, kwargs))):
            raise UnsupportedError("a number that meets complex ones depends on data")
        if isinstance(value, torch.Tensor) and value.dtype in PARTS:
            self.sizes.shape(value.stride())  # Python may ask for it in this layout.
            result = Result(PARTS[value.dtype], self.sizes.shape(value.shape))
        else:
            result = self.result(value)
        lowered = lower_complex(self.graph, node.target, args, kwargs, result)
        return lowered if isinstance(lowered, Complex) else self.tensor(lowered.field, value)

    def _scalar(self, node: fx.Node, value: object) -> Any:
        if not _only_describes(node):
            raise UnsupportedError("docc has no lowering for it")
        if node.target in ITEM and self.sizes.standalone and dtype_of(value) is int64:
            self._measure_item(node, value)
        if node.target in ITEM and self.sizes.standalone and dtype_of(value) is boolean:
            # Once it is asserted, tracing takes it for true.
            return scalar(node.target, self.native(node.args), boolean)
        try:
            return self.number(value)
        except UnsupportedError:
            return scalar(node.target, self.native(node.args), dtype_of(value))

    def _measure_item(self, node: fx.Node, value: Any) -> None:
        is_equated = not isinstance(value, torch.SymInt) or self.sizes.knows(value.node.expr)
        if is_equated or (self.sizes.is_new(value) and measuring.used_as_size(node)):
            item = scalar(node.target, self.native(node.args), int64)
            most = measuring.stated_limit(self.sizes, value)
            measuring.settle(self.graph, self.sizes, value, item, most)

    def _fall_back(self, node: fx.Node, reason: str) -> None:
        handover, value = Handover(), fake(node)
        self._replay(node, handover, Role.TRANSIENT)
        several = isinstance(value, list | tuple)
        returned: list[tuple[int, Container]] = []
        results = []
        for position, x in enumerate(value if several else [value]):
            container = self._container_for(x)
            results.append(OPAQUE if container is None else self.tensor(container.field, x))
            if container is not None:
                returned.append((position, container))
        self.values[node] = results if several else results[0]
        name, index = operator_name(node), len(self.host.fallbacks)
        reason = reason.removeprefix(f"{name}: ").replace(name, "it")
        self.refused[node] = reason
        self.host.fallbacks.append(Fallback(name, reason, handover, returned))
        reads = tuple(container.name for _, container in handover.received)
        self.graph.add(Extern(reads, (), name, index))

    def _container_for(self, value: Any) -> Container | None:
        try:
            result, strides = self.result(value), self.sizes.shape(value.stride())
            self.sizes.size(value.storage_offset())
        except UnsupportedError:
            return None
        strides = writable_strides(result.shape, strides)
        return self.graph.declare(result.dtype, result.shape, strides=strides)

    # From native values to Python

    def fetch(self, node: fx.Node, handover: Handover, role: Role) -> Slot:
        """The slot in which Python has the value of `node` once `handover` has run."""
        if node not in self.slots:
            value = self.values[node]
            if isinstance(value, Sym):
                self.slots[node] = self.host.slot()
                handover.steps.append(Step(self.slots[node], evaluate, (value, self.host.sizes)))
            elif value is None or isinstance(value, int | float) or node.op == "get_attr":
                self.slots[node] = self.host.slot(value)
            elif isinstance(value, Expr):
                held = self.send(ops.Tensor(self.graph, Field((), value)), (), handover, role)
                self.slots[node] = self.host.slot()
                handover.steps.append(Step(self.slots[node], torch.Tensor.item, (held,)))
            elif isinstance(value, ops.Tensor) and not (
                _is_view(node) or self.comes_from_pytorch(node)
            ):
                assert value.strides is not None
                strides = writable_strides(value.shape, value.strides)
                held = self.send(value, strides, handover, role)
                self.slots[node] = self.on_its_device(node, held, handover)
            elif isinstance(value, Complex) and not _is_view(node):
                strides = writable_strides(value.shape, self.sizes.shape(fake(node).stride()))
                held = self.send(
                    value.interleaved(), (*(2 * x for x in strides), 1), handover, role
                )
                held = self.on_its_device(node, held, handover)
                self.slots[node] = self.host.slot()
                handover.steps.append(Step(self.slots[node], _as_complex, (held,)))
            else:
                self._replay(node, handover, role)
        return self.slots[node]

    def send(self, value: ops.Tensor, strides: Shape | None, to: Handover, role: Role) -> Slot:
        slot = self.host.slot()
        to.received.append((slot, self.graph.store(value.field, role, strides)))
        return slot

    def on_its_device(self, node: fx.Node, sent: Slot, to: Handover) -> Slot:
        if self.host.gpu is None or not fake(node).is_cpu:
            return sent
        to.steps.append(Step(slot := self.host.slot(), download, (sent,)))
        return slot

    def comes_from_pytorch(self, node: fx.Node) -> bool:
        return _producer(node) in self.refused

    def _replay(self, node: fx.Node, handover: Handover, role: Role) -> None:
        assert callable(node.target)
        fetch: Any = partial(self.fetch, handover=handover, role=role)
        args, kwargs = fx.map_arg((node.args, node.kwargs), fetch)
        self.slots[node] = self.host.slot()
        handover.steps.append(Step(self.slots[node], node.target, args, kwargs))


def _as_complex(parts: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(parts).detach()


def _producer(node: fx.Node) -> fx.Node:
    return _producer(node.all_input_nodes[0]) if node.target is operator.getitem else node


def _is_view(node: fx.Node) -> bool:
    target = _producer(node).target
    return isinstance(target, OpOverload) and target.is_view


def _only_describes(node: fx.Node) -> bool:
    """Whether a node is arithmetic on numbers, or reads one off a tensor.

    Python evaluates such a node when and if it needs the value, which is no fallback.
    """
    if isinstance(node.target, OpOverload):
        return node.target.overloadpacket in _READERS
    return isinstance(fake(node), _SCALARS) and not isinstance(node.target, HigherOrderOperator)
