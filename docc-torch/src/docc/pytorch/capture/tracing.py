"""From Dynamo's graph to an imported one, by way of AOT autograd.

AOT autograd decomposes the graph into ATen operators and makes it functional. Around each call it
writes mutated inputs back, and rebuilds the outputs that are views of inputs. Most graphs need
neither: they are called directly, and kept on disk for the next process.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.source import is_from_unspecialized_param_buffer_source
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import descriptors, runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch._guards import TracingContext
from torch.utils._pytree import tree_leaves

from docc.errors import UnsupportedError
from docc.pytorch.capture.identity import identify
from docc.pytorch.capture.overlap import guard_offsets, guard_overlap
from docc.pytorch.capture.places import mark_places, weight_name
from docc.pytorch.capture.recall import Shelf, Traced
from docc.pytorch.lowerings import decompositions, whole_operators
from docc.pytorch.translate.excluding import excluding, matching
from docc.pytorch.translate.host import Boxed
from docc.pytorch.translate.importer import Imported, import_graph
from docc.pytorch.translate.layouts import unshared
from docc.pytorch.translate.scope import fake

Build = Callable[[Imported, set[torch.device]], Boxed]
"""Gets the imported graph and the devices of its tensors, and gives what runs it."""

# A mark on an output tells Dynamo that a later graph should take these dimensions as symbolic.
_mark_dynamic = (
    getattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices", None)
    or vars(runtime_wrappers)["maybe_mark_dynamic_helper"]  # Its name in torch 2.11.
)

# torch 2.11 would drop the check that makes `torch.linalg` raise, because it has no result.
fx.node.has_side_effect(torch.ops.aten._linalg_check_errors.default)

_MERGED = descriptors.ViewBaseAOTInput, descriptors.SyntheticBaseAOTInput
"""Inputs that overlap, one of them mutated, reach the ATen graph as the one tensor behind them."""


def trace(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    build: Build,
    names: Mapping[int, str] | None = None,
    exclude: Sequence[str] = (),
) -> Callable[..., Any]:
    """With `names` for `mark_places`, each origin has its place in the model."""
    guard_offsets(module, inputs)
    # A kept graph serves every model that computes the same, so it must name none of them.
    shelf = _shelf_for(module, inputs) if names is None and not exclude else None
    if shelf is not None and (traced := shelf.recall()) is not None:
        return _direct(build(traced.imported, traced.devices), traced.dynamic)
    function, traced = _decompose(module, inputs, build, names, _excluded(module, inputs, exclude))
    if shelf is not None and traced is not None:
        shelf.keep(traced)
    return function


def devices_of(module: fx.GraphModule) -> set[torch.device]:
    """As in eager mode, a CPU tensor without dimensions may take part in work on any device."""
    results = set(tree_leaves(module.graph.output_node().args))
    tensors = ((node, fake(node)) for node in module.graph.nodes)
    return {
        x.device
        for node, x in tensors
        if isinstance(x, torch.Tensor) and (x.ndim or not x.is_cpu or node in results)
    }


def _shelf_for(module: fx.GraphModule, inputs: Sequence[Any]) -> Shelf | None:
    context = TracingContext.try_get()
    shapes = context.fake_mode.shape_env if context and context.fake_mode else None
    if shapes is None or (identity := identify(module, shapes, _weights(module, inputs))) is None:
        return None
    return Shelf(identity, shapes)


def _direct(run: Boxed, dynamic: dict[int, set[int]]) -> Callable[..., Any]:
    def call(*args: Any) -> list[Any]:
        outputs = run(args)
        for position, dimensions in dynamic.items():
            _mark_dynamic(outputs[position], dimensions)
        return outputs

    return call


def _decompose(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    build: Build,
    names: Mapping[int, str] | None,
    excluded: set[int],
) -> tuple[Callable[..., Any], Traced | None]:
    placeholders = module.graph.find_nodes(op="placeholder")
    outputs = [_example(x) for x in tree_leaves(module.graph.output_node().args[0])]
    if torch.is_grad_enabled() and any(_is_computed_with_gradient(x) for x in outputs):
        # Tracing the backward pass only to refuse it would take seconds.
        _refuse_gradients()
    fresh = unshared(outputs, map(_example, placeholders))
    settings = ExitStack()
    direct: list[tuple[Callable[..., Any], Traced]] = []

    def compile_aten(aten: fx.GraphModule, _: Sequence[Any]) -> Boxed:
        arguments = [node.meta["desc"] for node in aten.graph.find_nodes(op="placeholder")]
        results = aten.graph.output_node().meta["desc"]
        mutated = {
            _dynamo_position(result.mutated_input)
            for result in results
            if isinstance(result, descriptors.InputMutationAOTOutput)
        }
        guard_overlap(module, inputs, mutated)
        if any(isinstance(argument, _MERGED) for argument in arguments):
            # It would replay an output's views on the base of the input that they were taken of.
            settings.enter_context(aot_config.patch(view_replay_for_aliased_outputs=False))
        weights = _weights(module, inputs) - mutated
        if names is not None:
            mark_places(aten, names)
        imported = import_graph(
            aten,
            parameters={i for i, x in enumerate(arguments) if _dynamo_position(x) in weights},
            changes={
                position: arguments.index(result.mutated_input)
                for position, result in enumerate(results)
                if isinstance(result, descriptors.InputMutationAOTOutput)
                and isinstance(result.mutated_input, descriptors.PlainAOTInput)
            },
            # Decompositions keep values, but not always strides.
            fresh={
                position: fresh[result.idx]
                for position, result in enumerate(results)
                if isinstance(result, descriptors.PlainAOTOutput) and result.idx in fresh
            },
        )
        positions = [i for i, x in enumerate(arguments) if _dynamo_position(x) in excluded]
        imported, devices = excluding(imported, positions), devices_of(aten)
        run = build(imported, devices)
        effects = TracingContext.get().fw_metadata
        if (
            effects is not None
            and _only_computes(effects)
            and arguments == [*map(descriptors.PlainAOTInput, range(len(placeholders)))]
            and results == [*map(descriptors.PlainAOTOutput, range(len(outputs)))]
            # Fallbacks must run with autocast and gradients switched off.
            and not imported.fallbacks
        ):
            infos = enumerate(effects.output_info)
            dynamic = {n: info.dynamic_dims for n, info in infos if info.dynamic_dims}
            direct.append((_direct(run, dynamic), Traced(imported, devices, dynamic)))
        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    compile_dynamo = aot_autograd(
        fw_compiler=_refuse_gradients,
        inference_compiler=compile_aten,
        decompositions=decompositions(),
    )
    with settings, whole_operators():
        wrapped = compile_dynamo(module, inputs)
    return direct.pop() if direct else (wrapped, None)


def _only_computes(effects: ViewAndMutationMeta) -> bool:
    """Whether a graph changes neither its inputs nor the gradient mode, and returns no input."""
    new = OutputType.non_alias, OutputType.unsafe_view_alias
    return (
        effects.grad_enabled_mutation is None
        and not any(x.mutates_data or x.mutates_metadata for x in effects.input_info)
        and all(x.output_type in new for x in effects.output_info)
    )


def _example(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _is_computed_with_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and not value._is_view()


def _refuse_gradients(*_: object) -> NoReturn:
    raise UnsupportedError(
        "docc compiles for inference, but this graph needs gradients. "
        "Call the model under torch.no_grad() or torch.inference_mode()."
    )


def _weights(module: fx.GraphModule, inputs: Sequence[Any]) -> set[int]:
    pairs = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    return {position for position, pair in enumerate(pairs) if _is_weight(*pair)}


def _excluded(module: fx.GraphModule, inputs: Sequence[Any], patterns: Sequence[str]) -> set[int]:
    """A graph knows its weights only by the way to them from its own function's variables."""
    placeholders = module.graph.find_nodes(op="placeholder")
    weights = _weights(module, inputs) if patterns else ()
    names = {weight_name(placeholders[position]): position for position in weights}
    advice = (
        f" in this graph, whose weights have names such as {min(names, default='')!r}. A graph "
        "break may have cut the model into parts. Mend that, or use docc.pytorch.compile."
    )
    return matching(patterns, names, advice) if names else set()


def _is_weight(placeholder: fx.Node, value: object) -> bool:
    """Whether an input is a parameter or a buffer.

    Dynamo's static inputs also include key-value caches and plain attributes. Those change
    between calls, and would be packed again for each. So do the buffers of a cache that was made in
    inference mode.
    """
    source = getattr(placeholder, "_dynamo_source", None)
    return isinstance(_example(placeholder), torch.nn.Parameter) or (
        source is not None
        and is_from_unspecialized_param_buffer_source(source)
        and isinstance(value, torch.Tensor)
        and not value.is_inference()
    )


def _dynamo_position(argument: descriptors.AOTInput) -> int | None:
    """Which input of Dynamo's graph an input of the ATen graph stands for."""
    if isinstance(argument, _MERGED):
        return _dynamo_position(argument.base_of)
    if isinstance(argument, descriptors.SubclassGetAttrAOTInput):
        return _dynamo_position(argument.base)
    return argument.idx if isinstance(argument, descriptors.PlainAOTInput) else None
