"""The tensors that an ExportedProgram takes, under the names that its user knows."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from docc.errors import UnsupportedError
from docc.pytorch.capture.compiled_modules import inner_name
from docc.pytorch.translate.scope import fake

_Path = tuple[str, ...]


@dataclass
class Source:
    """A tensor that the program takes: an input, or with `value` a weight."""

    names: list[str]
    placeholders: list[int]
    example: torch.Tensor
    value: torch.Tensor | None = None
    optional: bool = False
    paths: list[_Path] = field(default_factory=list)
    """For a weight, its place in each placeholder. That may be a wrapper, as torchao's are."""


def _examples(program: ExportedProgram) -> list[Any]:
    return [fake(node) for node in program.graph.find_nodes(op="placeholder")]


def user_positions(program: ExportedProgram) -> list[int]:
    specs = program.graph_signature.input_specs
    return [n for n, spec in enumerate(specs) if spec.kind is InputKind.USER_INPUT]


def leaf_paths(spec: Any) -> list[list[str]]:
    """For each leaf of a tree, the keys, fields and positions that lead to it."""
    if spec.is_leaf():
        return [[]]
    pairs = zip(_keys(spec), spec.children(), strict=True)
    return [[key, *path] for key, child in pairs for path in leaf_paths(child)]


def _keys(spec: Any) -> list[str]:
    """What the parts of one container are called.

    Only a container itself can say, so one is rebuilt around stand-ins for its parts. A registered
    class may not survive that. It often lists the names in its context, as a dict does.
    """
    count, kind = spec.num_children, pytree.SUPPORTED_NODES[spec.type]
    with suppress(Exception):
        assert kind.flatten_with_keys_fn is not None
        parts = [object() for _ in range(count)]
        keyed, _ = kind.flatten_with_keys_fn(kind.unflatten_fn(parts, spec.context))
        if [part for _, part in keyed] == parts:
            return [_key(entry) for entry, _ in keyed]
    names = spec.context if isinstance(spec.context, list | tuple) else ()
    named = all(isinstance(name, str) for name in names) and len(set(names)) == len(names) == count
    return list(names) if named else list(map(str, range(count)))


def _key(entry: object) -> str:
    match entry:
        case pytree.SequenceKey(key) | pytree.MappingKey(key) | pytree.GetAttrKey(key):
            return str(key)
    return str(entry)


def inputs_of(program: ExportedProgram) -> list[Source]:
    """Named after `forward`'s arguments. What is no tensor has become a constant of the program."""
    signature, examples = program.module_call_graph[0].signature, _examples(program)
    names = (signature and signature.forward_arg_names) or ()
    inputs = []
    for position, (group, key, *rest) in zip(
        user_positions(program), leaf_paths(program.call_spec.in_spec), strict=True
    ):
        if group == "0":
            key = names[int(key)] if int(key) < len(names) else f"input{key}"
        name, example = ".".join([key, *rest]), examples[position]
        if isinstance(example, torch.Tensor):
            inputs.append(Source([name], [position], example))
        elif isinstance(example, torch.SymInt) and not example.node.expr.is_number:
            raise UnsupportedError(f"the input {name!r} is a dynamic number. Make it a tensor.")
    return inputs


def order_misleads(
    program: ExportedProgram, model: torch.nn.Module | None, inputs: Sequence[Source]
) -> bool:
    """Whether a caller who follows the order of `forward`'s parameters could mix up the inputs.

    Keyword inputs have the order of the example. Within a nested dict, and within `**kwargs`, that
    is the only order there is.
    """
    paths = dict(zip(user_positions(program), leaf_paths(program.call_spec.in_spec), strict=True))
    placed = [(paths[source.placeholders[0]], source.example) for source in inputs]
    keywords = [(path[1], example) for path, example in placed if path[0] == "1"]
    if model is None:
        # A program has lost the order of the parameters. Only inputs of one kind can be mistaken.
        kinds = {(name, example.dtype, example.ndim) for name, example in keywords}
        return len({kind[1:] for kind in kinds}) < len(kinds)
    declared = list(inspect.signature(model.forward).parameters)
    places = [declared.index(name) if name in declared else len(declared) for name, _ in keywords]
    return places != sorted(places)


def weights_of(program: ExportedProgram) -> list[Source]:
    found: dict[object, Source] = {}
    for position, spec in enumerate(program.graph_signature.input_specs):
        if spec.kind is InputKind.USER_INPUT:
            continue
        name, state = spec.target or spec.arg.name, program.state_dict
        value = state[name] if name in state else program.constants.get(name)
        if not isinstance(value, torch.Tensor):
            raise UnsupportedError(
                f"the model hands an operator a {type(value).__name__}, {inner_name(name)!r}, "
                "which needs PyTorch. Give it tensors and numbers only."
            )
        for path, part in parts_of(value):
            shared = part.layout is torch.strided and part.data_ptr()
            key = (shared, part.dtype, part.shape, part.stride()) if shared else (name, path)
            source = found.setdefault(key, Source([], [], part, part, optional=True))
            source.names.append(".".join([inner_name(name), *path]))
            source.placeholders.append(position)
            source.paths.append(path)
            source.optional &= name not in state
    return list(found.values())


def parts_of(tensor: Any, path: _Path = ()) -> Iterator[tuple[_Path, torch.Tensor]]:
    """The plain tensors that a wrapper holds, by their attributes, or else the tensor itself."""
    if not is_traceable_wrapper_subclass(tensor):
        yield path, tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        yield from parts_of(getattr(tensor, name), (*path, name))


def wrapped(like: Any, parts: Mapping[_Path, torch.Tensor], path: _Path = ()) -> torch.Tensor:
    if path in parts:
        return parts[path]
    names, context = like.__tensor_flatten__()
    inner = {name: wrapped(getattr(like, name), parts, (*path, name)) for name in names}
    wrapper: torch.Tensor = like.__tensor_unflatten__(inner, context, like.shape, like.stride())
    return wrapper


def graph_arguments(
    program: ExportedProgram, sources: Sequence[Source], tensors: Sequence[torch.Tensor]
) -> list[Any]:
    """What the program's graph takes, given a tensor for each source."""
    arguments = [int(x.node.expr) if isinstance(x, torch.SymInt) else x for x in _examples(program)]
    parts: dict[int, dict[_Path, torch.Tensor]] = {}
    for source, tensor in zip(sources, tensors, strict=True):
        for n, position in enumerate(source.placeholders):
            parts.setdefault(position, {})[source.paths[n] if source.paths else ()] = tensor
    for position, given in parts.items():
        arguments[position] = wrapped(arguments[position], given)
    return arguments
