"""From a functional ATen graph to an SDFG and the Python that surrounds it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import ForwardTokenAOTInput
from torch._subclasses.fake_tensor import unset_fake_temporarily

from docc.errors import UnsupportedError
from docc.ops import Tensor, selecting
from docc.pytorch.translate.host import Host, Imported, Slot, Step
from docc.pytorch.translate.layouts import is_dense, unshared
from docc.pytorch.translate.scope import OPAQUE, Scope, constants_of, fake, is_complex
from docc.pytorch.translate.sizes import Sizes
from docc.pytorch.translate.transfers import gpu_of, upload
from docc.sdfg import Container, Graph, Role
from docc.sdfg.measured import Measured, depends_on_data, upper_bound
from docc.sdfg.scalar import index
from docc.sdfg.symbolic import Size


class NeedsPyTorchError(UnsupportedError):
    def __init__(self, message: str, reasons: Mapping[fx.Node, str]) -> None:
        super().__init__(message)
        self.reasons = reasons


def import_graph(
    module: fx.GraphModule,
    name: str = "graph",
    *,
    parameters: Collection[int] = (),
    fresh: Mapping[int, torch.Tensor] | None = None,
    changes: Mapping[int, int] | None = None,
    standalone: bool = False,
    symbol_prefix: str = "s",
) -> Imported:
    """Translate a graph whose nodes carry fake values in `meta["val"]`.

    `parameters` are the positions of the arguments that seldom change. `fresh` maps the positions
    of the outputs that alias nothing in eager mode to fake tensors with eager's strides; by default
    the graph itself is asked. `changes` maps the position of each output that is an argument's new
    value to that argument's. A `standalone` graph runs without Python: each output is a row-major
    container, and operators that need PyTorch raise an error that names them all.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    arguments = [fake(node) for node in placeholders]
    sizes = Sizes(arguments, standalone, symbol_prefix)
    host = Host(len(placeholders), None if standalone else gpu_of(module))
    scope = Scope(Graph(name), sizes, host)

    for position, node in enumerate(placeholders):
        role = Role.PARAMETER if position in parameters else Role.INPUT
        scope.slots[node] = Slot(position)
        # A token only orders side effects. It is traced as a tensor, but arrives as None.
        token = isinstance(node.meta.get("desc"), ForwardTokenAOTInput)
        scope.values[node] = OPAQUE if token else _declare(scope, fake(node), Slot(position), role)
    for tensor in constants_of(module):
        slot = host.slot(tensor)
        scope.constants[id(tensor)] = slot, _declare(scope, tensor, slot, Role.PARAMETER, True)

    inputs = dict(zip(host.inputs, scope.graph.finish().inputs, strict=True))
    changing = {
        output: old
        for output, position in (changes or {}).items()
        if (old := inputs.get(Slot(position))) and is_dense(old.shape, old.layout)
        if not arguments[position].is_neg()
    }
    scope.graph.changing.update(container.name for container in changing.values())

    outputs = scope.translate(module)
    if standalone:
        _return_containers(scope, outputs)
    else:
        if fresh is None:
            fresh = unshared([fake(output) for output in outputs], arguments)
        host.results = [
            _result(scope, x, fresh.get(i), changing.get(i)) for i, x in enumerate(outputs)
        ]
    # A new value may take the old one's memory, unless Python goes on to read the old one.
    sent, read = dict(host.epilogue.received), {inputs.get(slot) for slot in host.slots_read()}
    for position, old in changing.items():
        if (new := sent.get(host.results[position])) and old not in read:
            scope.graph.containers[new.name] = replace(new, reuses=old.name)
    host.release_early()
    return Imported(scope.finish(), host, sizes.sources)


def _declare(scope: Scope, value: Any, slot: Slot, role: Role, is_constant: bool = False) -> Any:
    """The native value of an argument or a constant."""
    try:
        if not isinstance(value, torch.Tensor):
            return scope.number(value)
        result, strides = scope.result(value), scope.sizes.shape(value.stride())
    except UnsupportedError:
        return OPAQUE
    # `prepare` runs before any symbol has a value.
    static = all(isinstance(size, int) for size in (*result.shape, *strides))
    host, is_negated = scope.host, value.is_neg()
    if host.gpu is not None and value.is_cpu:
        is_negated = False
        if is_constant:
            with unset_fake_temporarily():
                slot = host.slot(upload(value, host.gpu))
        else:
            host.prologue.append(Step(host.slot(), upload, (slot, host.gpu)))
            slot, role = host.prologue[-1].target, Role.INPUT
    host.inputs.append(slot)
    container = scope.graph.declare(
        result.dtype, result.shape, role if static else Role.INPUT, strides
    )
    tensor = scope.tensor(container.field, value)
    # PyTorch puts off a negation by setting a bit on the tensor, and leaves the memory as it is.
    return scope.tensor((-tensor).field, value) if is_negated else tensor


def _result(scope: Scope, output: Any, fresh: torch.Tensor | None, old: Container | None) -> Slot:
    """A tensor of its own is written in place. A view is taken again of what it views.

    `old` is the argument whose new value it is, if any.
    """
    if not isinstance(output, fx.Node):
        return scope.host.slot(output)
    epilogue, value = scope.host.epilogue, scope.values[output]
    if old and isinstance(value, Tensor) and (value.dtype, value.shape) == (old.dtype, old.shape):
        return scope.send(value, old.strides, epilogue, Role.OUTPUT)
    if fresh is not None and isinstance(value, Tensor) and not scope.comes_from_pytorch(output):
        strides = scope.sizes.shape(fresh.stride())
        if is_dense(value.shape, strides) and scope.sizes.size(fresh.storage_offset()) == 0:
            sent = scope.send(value, strides, epilogue, Role.OUTPUT)
            return scope.on_its_device(output, sent, epilogue)
    return scope.fetch(output, epilogue, Role.OUTPUT)


def _return_containers(scope: Scope, outputs: Sequence[Any]) -> None:
    if scope.host.fallbacks:
        needed = Imported(scope.finish(), scope.host, {}).describe_fallbacks()
        raise NeedsPyTorchError(f"these operators need PyTorch to run: {needed}", scope.refused)
    for position, output in enumerate(outputs):
        if isinstance(output, fx.Node) and is_complex(output):
            raise UnsupportedError(
                f"output {position} is complex. Return its torch.view_as_real()."
            )
        if not isinstance(fake(output), torch.Tensor) or not isinstance(
            scope.values[output], Tensor
        ):
            raise UnsupportedError(f"output {position} is no tensor that docc can hold: {output}")
        slot = scope.send(
            _with_plain_extents(scope, scope.values[output]), None, scope.host.epilogue, Role.OUTPUT
        )
        scope.host.results.append(slot)


def _with_plain_extents(scope: Scope, output: Tensor) -> Tensor:
    """The runtime can report an extent that depends on data only if that is one symbol."""

    def plain(extent: Size) -> Size:
        most = upper_bound(extent)
        if isinstance(extent, Measured) or not depends_on_data(extent):
            return extent
        symbol = scope.sizes.measured(None, most)
        selecting.measure(scope.graph, {symbol: index(extent)})
        return symbol

    shape = tuple(map(plain, output.shape))
    return output if shape == output.shape else output.view(shape, output.at)
