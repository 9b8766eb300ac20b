"""From Dynamo's graph to an imported one, by way of AOT autograd.

AOT autograd decomposes the graph into ATen operators and makes it functional. Around each call it
writes mutated inputs back, and rebuilds the outputs that are views of inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.source import is_from_unspecialized_param_buffer_source
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import descriptors
from torch.utils._pytree import tree_leaves

from docc.errors import UnsupportedError
from docc.pytorch.importer import Imported, import_graph
from docc.pytorch.layouts import unshared
from docc.pytorch.lowerings import decompositions, whole_resampling
from docc.pytorch.overlap import guard_overlap
from docc.pytorch.scope import fake

Boxed = Callable[[list[Any]], list[Any]]

_MERGED = descriptors.ViewBaseAOTInput, descriptors.SyntheticBaseAOTInput
"""Inputs that overlap, one of them mutated, reach the ATen graph as the one tensor behind them."""


def trace(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    build: Callable[[Imported, set[torch.device]], Boxed],
) -> Callable[..., Any]:
    """`build` gets the imported graph and the devices of its tensors, and gives what runs it."""
    placeholders = module.graph.find_nodes(op="placeholder")
    outputs = [_example(x) for x in tree_leaves(module.graph.output_node().args[0])]
    if torch.is_grad_enabled() and any(_is_computed_with_gradient(x) for x in outputs):
        # Tracing the backward pass only to refuse it would take seconds.
        _refuse_gradients()
    fresh = unshared(outputs, map(_example, placeholders))
    settings = ExitStack()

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
        weights = {i for i, x in enumerate(placeholders) if _is_weight(x)} - mutated
        imported = import_graph(
            aten,
            parameters={i for i, x in enumerate(arguments) if _dynamo_position(x) in weights},
            # Decompositions keep values, but not always strides.
            fresh={
                position: fresh[result.idx]
                for position, result in enumerate(results)
                if isinstance(result, descriptors.PlainAOTOutput) and result.idx in fresh
            },
        )
        values = tree_leaves([fake(node) for node in aten.graph.nodes])
        run = build(imported, {x.device for x in values if isinstance(x, torch.Tensor)})
        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    compile_dynamo = aot_autograd(
        fw_compiler=_refuse_gradients,
        inference_compiler=compile_aten,
        decompositions=decompositions(),
    )
    with settings, whole_resampling():
        return compile_dynamo(module, inputs)


def _example(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _is_computed_with_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and not value._is_view()


def _refuse_gradients(*_: object) -> NoReturn:
    raise UnsupportedError(
        "docc compiles for inference, but this graph needs gradients. "
        "Call the model under torch.no_grad() or torch.inference_mode()."
    )


def _is_weight(placeholder: fx.Node) -> bool:
    """Whether an input is a parameter or a buffer.

    Dynamo's static inputs also include key-value caches and plain attributes. Those change a few
    elements at a time, which a sampled fingerprint would miss.
    """
    source = getattr(placeholder, "_dynamo_source", None)
    return isinstance(_example(placeholder), torch.nn.Parameter) or (
        source is not None and is_from_unspecialized_param_buffer_source(source)
    )


def _dynamo_position(argument: descriptors.AOTInput) -> int | None:
    """Which input of Dynamo's graph an input of the ATen graph stands for."""
    if isinstance(argument, _MERGED):
        return _dynamo_position(argument.base_of)
    if isinstance(argument, descriptors.SubclassGetAttrAOTInput):
        return _dynamo_position(argument.base)
    return argument.idx if isinstance(argument, descriptors.PlainAOTInput) else None
