"""From an ExportedProgram to the SDFG, the names and the weights of an export.

The program is traced once more by AOT autograd, as torch.compile's graphs are, so that both reach
the importer with the same operators.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._functorch.aot_autograd import aot_export_module
from torch.export import ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.export.graph_signature import OutputKind

from docc.errors import UnsupportedError
from docc.exporter import Interface, Param
from docc.exporter.formulas import Value
from docc.pytorch.exporting.guards import conditions
from docc.pytorch.exporting.sizes import DynamicSizes
from docc.pytorch.exporting.sources import (
    Source,
    graph_arguments,
    inputs_of,
    leaf_paths,
    order_misleads,
    weights_of,
)
from docc.pytorch.importer import import_graph
from docc.pytorch.layouts import is_dense, memory_order
from docc.pytorch.lowerings import DTYPES, decompositions, whole_resampling
from docc.pytorch.scalars import dtype_of
from docc.pytorch.scope import fake
from docc.pytorch.sizes import Argument, Formula
from docc.runtime.tensors import Array, numpy_dtype


def describe(
    program: ExportedProgram, model: torch.nn.Module | None
) -> tuple[Interface, dict[str, Array]]:
    """`model` is what docc has just traced the program from, if it has."""
    inputs, weights = inputs_of(program), weights_of(program)
    sources = inputs + weights
    for source in sources:
        if source.example.dtype not in DTYPES or source.example.layout is not torch.strided:
            kind = f"{source.example.dtype}, {source.example.layout}"
            raise UnsupportedError(f"docc cannot hold {source.names[0]!r}, which is {kind}")
    _refuse_reading_storage(program, sources)
    sizes = DynamicSizes(program, inputs)
    fakes = [sizes.fake(source.example) for source in sources]
    aten, output_names = _decompose(program, sources, fakes, sizes)
    asserted = list(_take_size_assertions(aten, sizes))
    imported = import_graph(
        aten, "model", parameters=range(len(inputs), len(sources)), standalone=True
    )

    # Constants that only decomposing has made come after the arguments.
    arguments = [*sources, *sizes.values]
    held = imported.host.start(arguments)
    taken = [held[slot.index] for slot in imported.host.inputs]
    for n, value in enumerate(taken):
        if isinstance(value, torch.Tensor):
            taken[n] = Source([f"docc.constant{n}"], [], value, value, optional=True)
    pairs = list(zip(taken, imported.sdfg.inputs, strict=True))
    read = {name for node in imported.sdfg.body for name in node.reads}

    def formula(origin: object) -> Value:
        if isinstance(origin, Formula):
            return sizes.formula(origin.expression)
        assert isinstance(origin, Argument) and origin.method is None
        return sizes.dimensions[origin.position - len(sources)]

    interface = Interface(
        imported.sdfg,
        [(source.names[0], container) for source, container in pairs if source.value is None],
        list(zip(output_names, imported.sdfg.outputs, strict=True)),
        [
            Param(container, tuple(source.names), source.optional or container.name not in read)
            for source, container in pairs
            if source.value is not None
        ],
        sizes.dimensions,
        {symbol: formula(origin) for symbol, origin in imported.symbols.items()},
        [*conditions(program, model, inputs, sizes), *asserted],
        by_name_only=order_misleads(program, model, inputs),
    )
    return interface, {
        x.names[0]: _array(x.names[0], x.value) for x in taken if x.value is not None
    }


def _refuse_reading_storage(program: ExportedProgram, sources: Sequence[Source]) -> None:
    """An export gets each tensor without its storage, so `as_strided` must not depend on that."""
    placeholders = program.graph.find_nodes(op="placeholder")
    views = {
        placeholders[position]: source.names[0]
        for source in sources
        if not _fills_its_storage(source.example)
        for position in source.placeholders
    }
    for node in program.graph.nodes:
        if node.args and isinstance(base := node.args[0], fx.Node) and base in views:
            if str(node.target).startswith("aten.as_strided"):
                raise UnsupportedError(
                    f"{node.target} reads the storage of {views[base]!r}, which has an offset or "
                    "gaps there. Export with a .clone() of it."
                )
            if node.target is operator.getitem or getattr(node.target, "is_view", False):
                views[node] = views[base]


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    shape, strides = _hints(tensor.shape), _hints(tensor.stride())
    return _hints([tensor.storage_offset()]) == (0,) and is_dense(shape, strides)


def _hints(sizes: Sequence[Any]) -> tuple[int, ...]:
    values = (n.node.hint if isinstance(n, torch.SymInt) else n for n in sizes)
    return tuple(1 if value is None else int(value) for value in values)


def _as_traced(tensor: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    """In the example's order of memory, on which the program's views may depend."""
    order = memory_order(_hints(example.stride()))
    if order == sorted(order):
        return tensor
    return tensor.permute(order).contiguous().permute([*map(order.index, sorted(order))])


def _decompose(
    program: ExportedProgram,
    sources: Sequence[Source],
    fakes: Sequence[torch.Tensor],
    sizes: DynamicSizes,
) -> tuple[fx.GraphModule, list[str]]:
    """The functional ATen graph of the sources and then the dimensions, and its outputs' names."""
    specs = program.graph_signature.output_specs
    _refuse_changes([str(s.target) for s in specs if s.kind is not OutputKind.USER_OUTPUT])
    names: list[str] = []
    changed: list[str] = []

    class Flat(torch.nn.Module):
        def forward(self, *given: Any) -> tuple[torch.Tensor, ...]:
            tensors = [_as_traced(x, s.example) for x, s in zip(given, sources, strict=False)]
            results = program.graph_module(*graph_arguments(program, sources, tensors))
            changed[:] = [
                source.names[0]
                for source, x in zip(sources, tensors, strict=True)
                if has_data_mutation(x)
            ]
            paths = leaf_paths(program.call_spec.out_spec)
            named = [(p, x) for p, x in zip(paths, results, strict=True) if x is not None]
            names[:] = [_output_name(path) for path, _ in named]
            return tuple(_as_tensor(x) for _, x in named)

    # Choosing among PyTorch's own kernels would guard on sizes, as on a batch below 16.
    with sizes.mode, whole_resampling(), _ignore_backend_decomps():
        aten, _ = aot_export_module(
            Flat(), [*fakes, *sizes.values], trace_joint=False, decompositions=decompositions()
        )
    _refuse_changes(changed)
    assert isinstance(aten, fx.GraphModule)
    return aten, names


def _output_name(path: Sequence[str]) -> str:
    name = ".".join(path or ["0"])
    return f"output{name}" if not path or path[0].isdigit() else name


def _as_tensor(result: Any) -> torch.Tensor:
    if isinstance(result, torch.Tensor):
        return result
    if isinstance(result, str):
        raise UnsupportedError(f"the output {result!r} is no tensor and no number")
    return torch.scalar_tensor(result, dtype=getattr(torch, dtype_of(result).name))


def _refuse_changes(names: Sequence[str]) -> None:
    if names:
        raise UnsupportedError(
            f"an exported model cannot change its inputs or weights, but this one changes "
            f"{', '.join(names[:5])}{' and more' * (len(names) > 5)}. Call .eval() on it if it is "
            "in training mode, or let it return the new values."
        )


def _take_size_assertions(aten: fx.GraphModule, sizes: DynamicSizes) -> Iterator[Value]:
    """Those about the shapes of the inputs are checked before a call, and leave the graph."""
    target = torch.ops.aten._assert_scalar.default
    for node in aten.graph.find_nodes(op="call_function", target=target):
        fact = fake(node.args[0])
        if isinstance(fact, torch.SymBool) and sizes.knows(fact.node.expr):
            aten.graph.erase_node(node)
            yield sizes.formula(fact.node.expr)


def _array(name: str, tensor: torch.Tensor) -> Array:
    if tensor.is_meta or type(tensor.data) is not torch.Tensor:
        raise UnsupportedError(f"the weight {name!r} has no plain values to save")
    dense = tensor.detach().cpu().resolve_neg().contiguous()
    content = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
    return content.view(numpy_dtype(DTYPES[tensor.dtype].name)).reshape(tensor.shape)
