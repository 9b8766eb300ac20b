"""From an ExportedProgram to a functional ATen graph.

The program is traced once more by AOT autograd, as torch.compile's graphs are, so that both reach
the importer with the same operators.
"""

from __future__ import annotations

import logging
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._functorch.aot_autograd import aot_export_module
from torch.export import ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.export.graph_signature import OutputKind

from docc.errors import UnsupportedError
from docc.pytorch.capture.compiled_modules import inner_name
from docc.pytorch.capture.overlap import share_memory
from docc.pytorch.exporting import guards
from docc.pytorch.exporting.copies import doubtful_copies
from docc.pytorch.exporting.obstacles import Obstacle, of_copies, refuse
from docc.pytorch.exporting.size_one import size_oblivious
from docc.pytorch.exporting.sizes import DynamicSizes, solved, warn_of_fixed_sizes
from docc.pytorch.exporting.slices import GuardedSlices
from docc.pytorch.exporting.sources import (
    Source,
    graph_arguments,
    inputs_of,
    leaf_paths,
    order_misleads,
    weights_of,
)
from docc.pytorch.lowerings import DTYPES, counts_from_zero, decompositions, whole_operators
from docc.pytorch.lowerings.composites import checks_as_assertions
from docc.pytorch.lowerings.decomposition import in_any_number_of_groups
from docc.pytorch.translate.layouts import is_dense, memory_order
from docc.pytorch.translate.scalars import dtype_of
from docc.pytorch.translate.scope import fake


@dataclass(frozen=True)
class Traced:
    """A graph, and all else that an export needs to make an entry of it."""

    inputs: list[Source]
    weights: list[Source]
    sizes: DynamicSizes
    aten: fx.GraphModule
    """Takes the inputs, the weights and the dimensions. Gives the new values of the weights that
    change, and then the results that are not None, each as a tensor."""
    changed: list[int]
    """The positions of those weights."""
    outputs: list[str]
    """The names of the results."""
    by_name_only: bool
    conditions: list[sympy.Basic]
    obstacles: list[Obstacle]
    """All but the operators that need PyTorch. The method is of no use unless there are none."""


@dataclass(frozen=True)
class Method(Traced):
    """One path through a method of a model."""

    program: ExportedProgram
    module: torch.nn.Module | None
    """What docc has traced the program from, if it has."""
    results: list[type]
    """The type of each of the program's results."""

    @property
    def signature(self) -> list[tuple[str, torch.dtype, int]]:
        """What all paths must share: the name, type and rank of each output."""
        results = self.aten.graph.output_node().args[0]
        assert isinstance(results, Sequence)
        fakes = map(fake, results[len(results) - len(self.outputs) :])
        return [(name, x.dtype, x.ndim) for name, x in zip(self.outputs, fakes, strict=True)]


def trace_program(program: ExportedProgram) -> Method:
    """For one whose module is not at hand, and which so has one path."""
    with compile_lock, size_oblivious():
        sizes = DynamicSizes.of(program)
        method = trace_method(program, sizes, None)
        facts = [*guards.of_model(program, sizes), *method.conditions]
    warn_of_fixed_sizes(
        [
            f"{sizes.dimensions[fact.lhs].name} = {fact.rhs}"
            for fact in dict.fromkeys(facts)
            if isinstance(fact, sympy.Eq) and fact.lhs.is_Symbol and fact.rhs.is_Integer
        ]
    )
    if copies := doubtful_copies(program):
        logging.getLogger("docc").warning(
            "docc: a write shows through %s only at the sizes where that gives a view. This export "
            "refuses those that are laid out otherwise than its example. Give docc.pytorch.export "
            "the module itself, or .clone() the result.",
            copies[0].target,
        )
    return replace(method, conditions=facts)


def trace_method(
    program: ExportedProgram,
    sizes: DynamicSizes,
    module: torch.nn.Module | None,
    keeps_strides: bool = False,
) -> Method:
    """With the conditions of its operators only.

    Inputs are row-major. So are the weights, unless it `keeps_strides`.
    """
    inputs, weights = inputs_of(program), weights_of(program)
    sources = inputs + weights
    obstacles = [*_unknown_types(program, sources)]
    if any(source.example.layout is not torch.strided for source in sources):
        refuse(obstacles)
    obstacles += _reads_of_storage(program, sources)
    handed_back = _handed_back(program, inputs) if module is None else []
    copies = doubtful_copies(program)
    obstacles += of_copies(copies)
    # Only guards tell at which sizes such a copy is one.
    with size_oblivious(not copies):
        fakes = [sizes.fake(x.example) for x in inputs]
        fakes += [
            sizes.fake(x.example, x.example.stride() if keeps_strides else None) for x in weights
        ]
        aten, changed, results = _decompose(program, sources, fakes, sizes, handed_back)
        obstacles += _impossible_changes(
            program, [sources[position] for position in changed], weights
        )
        asserted = list(take_size_assertions(aten, sizes))
        facts = [*guards.of_operators(program, sizes, bool(copies)), *asserted]
    positions = [position - len(inputs) for position in changed if position >= len(inputs)]
    paths = zip(leaf_paths(program.call_spec.out_spec), results, strict=True)
    kinds = [(_output_name(path), kind) for path, kind in paths if kind is not type(None)]
    outputs, advice = [name for name, _ in kinds], "Return tensors and numbers only."
    obstacles += [Obstacle(f"the output {x!r} is text", advice) for x, kind in kinds if kind is str]
    misleads = order_misleads(program, module, inputs)
    traced = inputs, weights, sizes, aten, positions, outputs, misleads, facts, obstacles
    return Method(*traced, program, module, results)


def _output_name(path: Sequence[str]) -> str:
    name = ".".join(path or ["0"])
    return f"output{name}" if not path or path[0].isdigit() else name


def _users(program: ExportedProgram, source: Source) -> list[fx.Node]:
    placeholders = program.graph.find_nodes(op="placeholder")
    return [user for position in source.placeholders for user in placeholders[position].users]


def _handed_back(program: ExportedProgram, inputs: Sequence[Source]) -> list[int]:
    """The inputs that a program changes and also returns, as it does with a static cache.

    Its user cannot rewrite it, so it changes a copy, and the caller gets that.
    """
    placeholders, returned = program.graph.find_nodes(op="placeholder"), set()
    for result in program.graph.output_node().all_input_nodes:
        node: Any = result
        while re.fullmatch(r"aten\.(\w*[^_]_|to)\.\w+", str(node.target)):
            returned.add(node := node.args[0])
    return [n for n, x in enumerate(inputs) if placeholders[x.placeholders[0]] in returned]


def _unknown_types(program: ExportedProgram, sources: Sequence[Source]) -> Iterator[Obstacle]:
    for source in sources:
        if source.example.dtype not in DTYPES or source.example.layout is not torch.strided:
            kind = f"{source.example.dtype}, {source.example.layout}"
            yield Obstacle(
                f"docc cannot hold {source.names[0]!r}, which is {kind}",
                "Make it a dense tensor of floats, integers or bools.",
                next(iter(_users(program, source)), None),
            )


def _reads_of_storage(program: ExportedProgram, sources: Sequence[Source]) -> Iterator[Obstacle]:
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
                yield Obstacle(
                    f"{node.target} reads the storage of {views[base]!r}, which has an offset or "
                    "gaps there",
                    "Export with a .clone() of it.",
                    node,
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
    if order == sorted(order) or _hints(tensor.stride()) == _hints(example.stride()):
        return tensor
    return tensor.permute(order).contiguous().permute([*map(order.index, sorted(order))])


def _decompose(
    program: ExportedProgram,
    sources: Sequence[Source],
    fakes: Sequence[torch.Tensor],
    sizes: DynamicSizes,
    copied: Sequence[int],
) -> tuple[fx.GraphModule, list[int], list[type]]:
    """The graph, the positions of the sources that it changes, and the types of its results."""
    specs = program.graph_signature.output_specs
    named = {name: n for n, source in enumerate(sources) for name in source.names}
    placeholders = program.graph.find_nodes(op="placeholder")
    by_node = {placeholders[p].name: n for n, x in enumerate(sources) for p in x.placeholders}
    kinds: list[type] = []
    interpreter = fx.Interpreter(program.graph_module)

    def flat(*given: Any) -> tuple[torch.Tensor, ...]:
        given = tuple(x.clone() if n in copied else x for n, x in enumerate(given))
        tensors = [_as_traced(x, s.example) for x, s in zip(given, sources, strict=False)]
        arguments = graph_arguments(program, sources, tensors)
        # Through an interpreter, each new node gets the module and the line of its source.
        with GuardedSlices(), fx.traceback.preserve_node_meta():
            values = interpreter.run(*arguments, enable_io_processing=False)
        results, updates = [], []
        for spec, value in zip(specs, values, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(value)
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                updates.append((by_node[str(spec.target)], value))
            elif inner_name(str(spec.target)) in named:
                updates.append((named[inner_name(str(spec.target))], value))
            else:
                raise UnsupportedError(f"{spec.arg.name!r} is an effect that needs PyTorch")
        kinds[:] = map(type, results)
        if updates:
            # A functional program gives new values, while its results may still view the old.
            results = [x.clone() if isinstance(x, torch.Tensor) else x for x in results]
        for position, value in [(position, value.clone()) for position, value in updates]:
            tensors[position].copy_(value)
        for original, x in zip(given, tensors, strict=False):
            if x is not original and has_data_mutation(x):
                original.copy_(x)
        return tuple(_as_tensor(x) for x in results if x is not None)

    return *functional_graph(flat, fakes, sizes), kinds


def functional_graph(
    function: Callable[..., Any], fakes: Sequence[torch.Tensor], sizes: DynamicSizes
) -> tuple[fx.GraphModule, list[int]]:
    """`function` takes the tensors and then the sizes. Also gives the positions that it changes."""

    class Flat(torch.nn.Module):
        def forward(self, *given: Any) -> Any:
            return function(*given)

    table = decompositions() | {torch.ops.aten.convolution.default: in_any_number_of_groups}
    # Choosing among PyTorch's own kernels would guard on sizes, as on a batch below 16.
    with (
        sizes.mode,
        whole_operators(),
        counts_from_zero(),
        checks_as_assertions(),
        _ignore_backend_decomps(),
    ):
        aten, signature = aot_export_module(
            Flat(), [*fakes, *sizes.values], trace_joint=False, decompositions=table
        )
    assert isinstance(aten, fx.GraphModule)
    changed = map(signature.user_inputs.index, signature.user_inputs_to_mutate.values())
    return aten, list(changed)


def _as_tensor(result: Any) -> torch.Tensor:
    if isinstance(result, torch.Tensor):
        return result
    if isinstance(result, str):
        return torch.zeros(())  # It is refused, along with whatever else stands in the way.
    return torch.scalar_tensor(result, dtype=getattr(torch, dtype_of(result).name))


def _impossible_changes(
    program: ExportedProgram, changed: Sequence[Source], weights: Sequence[Source]
) -> Iterator[Obstacle]:
    for source in changed:
        name, value, users = source.names[0], source.value, _users(program, source)
        norm = next((x for x in users if re.search("(batch|instance)_norm", str(x.target))), None)
        writer = next(filter(fx.Node.is_impure, users), next(iter(users), None))
        if value is None:
            yield Obstacle(
                f"the model changes its input {name!r}, which only torch.compile can do",
                "Make that a buffer, or let the model return the new values.",
                writer,
            )
        elif norm:
            yield Obstacle(
                "a norm is in training mode, and changes its running statistics",
                "Call .eval() on the model.",
                norm,
            )
        else:
            yield from overlap(source, weights, writer)


def overlap(changed: Source, weights: Sequence[Source], writer: fx.Node | None) -> list[Obstacle]:
    """State has memory of its own, so a write to it would not show in a tensor that views it."""
    return [
        Obstacle(
            f"the model changes {changed.names[0]!r}, which shares memory with {other.names[0]!r}",
            "Keep one buffer, and take views of it in the method.",
            writer,
        )
        for other in weights
        if other is not changed and share_memory(changed.example, other.example)
    ]


def take_size_assertions(aten: fx.GraphModule, sizes: DynamicSizes) -> Iterator[sympy.Basic]:
    """Those about the shapes of the inputs are checked before a call, and leave the graph."""
    target = torch.ops.aten._assert_scalar.default
    for node in aten.graph.find_nodes(op="call_function", target=target):
        # Its `expr` would take for granted what is asserted of data.
        fact = fake(node.args[0])
        if isinstance(fact, torch.SymBool) and sizes.knows(fact.node._expr):
            aten.graph.erase_node(node)
            yield solved(fact.node.expr)
