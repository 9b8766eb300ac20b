"""From Dynamo's graph to an imported one, by way of ATen operators.

AOT autograd decomposes the graph and makes it functional. Around each call it writes mutated
inputs back, and rebuilds the outputs that are views of inputs. Most graphs need neither, and are
called directly.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import descriptors
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils._pytree import tree_leaves

from docc.errors import UnsupportedError
from docc.pytorch.capture.identity import example
from docc.pytorch.capture.overlap import guard_overlap
from docc.pytorch.capture.places import mark_places
from docc.pytorch.capture.recall import Build, Traced
from docc.pytorch.capture.repeats import decompose_repeats
from docc.pytorch.lowerings import decompositions, whole_operators
from docc.pytorch.translate.excluding import excluding
from docc.pytorch.translate.host import Boxed
from docc.pytorch.translate.importer import import_graph
from docc.pytorch.translate.layouts import unshared
from docc.pytorch.translate.scope import fake

# torch 2.11 would drop the check that makes `torch.linalg` raise, because it has no result.
fx.node.has_side_effect(torch.ops.aten._linalg_check_errors.default)

_MERGED = descriptors.ViewBaseAOTInput, descriptors.SyntheticBaseAOTInput
"""Inputs that overlap, one of them mutated, reach the ATen graph as the one tensor behind them."""


def import_repeats(module: fx.GraphModule, weights: set[int]) -> Traced | None:
    """The quick way, for a graph that `repeats` takes and that needs no fallback."""
    if (aten := decompose_repeats(module)) is None:
        return None
    outputs = _outputs(module)
    fresh = unshared(outputs, map(example, module.graph.find_nodes(op="placeholder")))
    imported = import_graph(aten, parameters=weights, fresh=fresh)
    dynamic = {
        position: dimensions
        for position, x in enumerate(outputs)
        if isinstance(x, torch.Tensor)
        and (dimensions := {d for d, n in enumerate(x.shape) if not is_concrete_int(n)})
    }
    return None if imported.fallbacks else Traced(imported, devices_of(aten), dynamic)


def decompose(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    weights: set[int],
    build: Build,
    names: Mapping[int, str] | None,
    excluded: set[int],
) -> tuple[Callable[..., Any], Traced | None]:
    placeholders = module.graph.find_nodes(op="placeholder")
    outputs = _outputs(module)
    if torch.is_grad_enabled() and any(_is_computed_with_gradient(x) for x in outputs):
        # Tracing the backward pass only to refuse it would take seconds.
        _refuse_gradients()
    fresh = unshared(outputs, map(example, placeholders))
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
        steady = weights - mutated
        if names is not None:
            mark_places(aten, names)
        imported = import_graph(
            aten,
            parameters={i for i, x in enumerate(arguments) if _dynamo_position(x) in steady},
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
            traced = Traced(imported, devices, dynamic)
            direct.append((traced.calling(run), traced))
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


def devices_of(module: fx.GraphModule) -> set[torch.device]:
    """As in eager mode, a CPU tensor without dimensions may take part in work on any device."""
    results = set(tree_leaves(module.graph.output_node().args))
    tensors = ((node, fake(node)) for node in module.graph.nodes)
    return {
        x.device
        for node, x in tensors
        if isinstance(x, torch.Tensor) and (x.ndim or not x.is_cpu or node in results)
    }


def _outputs(module: fx.GraphModule) -> list[Any]:
    return [example(x) for x in tree_leaves(module.graph.output_node().args[0])]


def _only_computes(effects: ViewAndMutationMeta) -> bool:
    """Whether a graph changes neither its inputs nor the gradient mode, and returns no input."""
    new = OutputType.non_alias, OutputType.unsafe_view_alias
    return (
        effects.grad_enabled_mutation is None
        and not any(x.mutates_data or x.mutates_metadata for x in effects.input_info)
        and all(x.output_type in new for x in effects.output_info)
    )


def _is_computed_with_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and not value._is_view()


def _refuse_gradients(*_: object) -> NoReturn:
    raise UnsupportedError(
        "docc compiles for inference, but this graph needs gradients. "
        "Call the model under torch.no_grad() or torch.inference_mode()."
    )


def _dynamo_position(argument: descriptors.AOTInput) -> int | None:
    """Which input of Dynamo's graph an input of the ATen graph stands for."""
    if isinstance(argument, _MERGED):
        return _dynamo_position(argument.base_of)
    if isinstance(argument, descriptors.SubclassGetAttrAOTInput):
        return _dynamo_position(argument.base)
    return argument.idx if isinstance(argument, descriptors.PlainAOTInput) else None
