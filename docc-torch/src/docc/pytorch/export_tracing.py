"""From an ExportedProgram to the SDFG, the names and the weights of an export.

The program is traced once more by AOT autograd, as torch.compile's graphs are, so that both reach
the importer with the same operators.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._functorch.aot_autograd import aot_export_module
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from docc.errors import UnsupportedError
from docc.exporter import Interface, Param
from docc.exporter.formulas import Value
from docc.pytorch.export_sizes import DynamicSizes
from docc.pytorch.importer import import_graph
from docc.pytorch.layouts import memory_order
from docc.pytorch.lowerings import DTYPES, decompositions, whole_resampling
from docc.pytorch.scalars import dtype_of
from docc.pytorch.scope import fake
from docc.pytorch.sizes import Argument, Formula
from docc.runtime.tensors import Array, numpy_dtype


@dataclass
class _Source:
    """A tensor that the program takes: an input, or with `value` a weight."""

    names: list[str]
    placeholders: list[int]
    example: torch.Tensor
    value: torch.Tensor | None = None
    optional: bool = False


def describe(program: ExportedProgram, exact_ranges: bool) -> tuple[Interface, dict[str, Array]]:
    inputs, weights = _inputs(program), _weights(program)
    sources = inputs + weights
    for source in sources:
        if source.example.dtype not in DTYPES or source.example.layout is not torch.strided:
            kind = f"{source.example.dtype}, {source.example.layout}"
            raise UnsupportedError(f"docc cannot hold {source.names[0]!r}, which is {kind}")
    sizes = DynamicSizes(program, [(x.names[0], x.example) for x in inputs], exact_ranges)
    fakes = [sizes.fake(source.example) for source in sources]
    _replay_guards(program, _arguments(program, sources, fakes))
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
            taken[n] = _Source([f"docc.constant{n}"], [], value, value, optional=True)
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
        [*sizes.conditions(), *asserted],
    )
    return interface, {
        x.names[0]: _array(x.names[0], x.value) for x in taken if x.value is not None
    }


def _examples(program: ExportedProgram) -> list[Any]:
    return [fake(node) for node in program.graph.find_nodes(op="placeholder")]


def _user_positions(program: ExportedProgram) -> list[int]:
    specs = program.graph_signature.input_specs
    return [n for n, spec in enumerate(specs) if spec.kind is InputKind.USER_INPUT]


def _paths(spec: Any) -> list[list[str]]:
    """For each leaf of a tree, the keys, fields and positions that lead to it."""
    tree = pytree.tree_unflatten(list(range(spec.num_leaves)), spec)
    return [list(map(_key, path)) for path, _ in pytree.tree_flatten_with_path(tree)[0]]


def _key(entry: object) -> str:
    match entry:
        case pytree.SequenceKey(key) | pytree.MappingKey(key) | pytree.GetAttrKey(key):
            return str(key)
    return str(entry)


def _inputs(program: ExportedProgram) -> list[_Source]:
    """Named after `forward`'s arguments. What is no tensor has become a constant of the program."""
    signature, examples = program.module_call_graph[0].signature, _examples(program)
    names = (signature and signature.forward_arg_names) or ()
    inputs = []
    for position, (group, key, *rest) in zip(
        _user_positions(program), _paths(program.call_spec.in_spec), strict=True
    ):
        if group == "0":
            key = names[int(key)] if int(key) < len(names) else f"input{key}"
        name, example = ".".join([key, *rest]), examples[position]
        if isinstance(example, torch.Tensor):
            inputs.append(_Source([name], [position], example))
        elif isinstance(example, torch.SymInt) and not example.node.expr.is_number:
            raise UnsupportedError(f"the input {name!r} is a dynamic number. Make it a tensor.")
    return inputs


def _weights(program: ExportedProgram) -> list[_Source]:
    found: dict[object, _Source] = {}
    for position, spec in enumerate(program.graph_signature.input_specs):
        if spec.kind is InputKind.USER_INPUT:
            continue
        name, state = spec.target or spec.arg.name, program.state_dict
        value = state[name] if name in state else program.constants.get(name)
        if not isinstance(value, torch.Tensor):
            raise UnsupportedError(f"{name!r} is an object or an effect that needs PyTorch")
        shared = value.layout is torch.strided and value.data_ptr()
        key = (shared, value.dtype, value.shape, value.stride()) if shared else name
        source = found.setdefault(key, _Source([], [], value, value, optional=True))
        source.names.append(name)
        source.placeholders.append(position)
        source.optional &= name not in state
    return list(found.values())


def _arguments(
    program: ExportedProgram, sources: Sequence[_Source], tensors: Sequence[torch.Tensor]
) -> list[Any]:
    """What the program's graph takes, given a tensor for each source."""
    arguments = [int(x.node.expr) if isinstance(x, torch.SymInt) else x for x in _examples(program)]
    for source, tensor in zip(sources, tensors, strict=True):
        for position in source.placeholders:
            arguments[position] = tensor
    return arguments


def _replay_guards(program: ExportedProgram, arguments: Sequence[Any]) -> None:
    """The model's Python may have branched on a size. Checking that again records it."""
    if not program._guards_code:
        return
    check: Callable[..., None] | None = getattr(program.module(), "_guards_fn", None)
    if check is None:
        raise UnsupportedError("the program has conditions on its shapes, but no example_inputs")
    check(*(arguments[position] for position in _user_positions(program)))


def _as_traced(tensor: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    """In the example's order of memory, on which the program's views may depend."""
    steps = (n.node.hint or 1 if isinstance(n, torch.SymInt) else n for n in example.stride())
    order = memory_order(tuple(steps))
    if order == sorted(order):
        return tensor
    return tensor.permute(order).contiguous().permute([*map(order.index, sorted(order))])


def _decompose(
    program: ExportedProgram,
    sources: Sequence[_Source],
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
            results = program.graph_module(*_arguments(program, sources, tensors))
            changed[:] = [
                source.names[0]
                for source, x in zip(sources, tensors, strict=True)
                if has_data_mutation(x)
            ]
            paths = _paths(program.call_spec.out_spec)
            named = [(p, x) for p, x in zip(paths, results, strict=True) if x is not None]
            names[:] = [_output_name(path) for path, _ in named]
            return tuple(_as_tensor(x) for _, x in named)

    with sizes.mode, whole_resampling():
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
