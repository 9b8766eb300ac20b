"""From Dynamo's graph to what runs it. A graph that was traced before comes from the disk."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.source import is_from_unspecialized_param_buffer_source
from torch._guards import TracingContext

from docc.pytorch.capture.identity import example, identify
from docc.pytorch.capture.overlap import guard_offsets
from docc.pytorch.capture.places import weight_name
from docc.pytorch.capture.recall import Build, Shelf
from docc.pytorch.translate.excluding import matching


def trace(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    build: Build,
    names: Mapping[int, str] | None = None,
    exclude: Sequence[str] = (),
) -> Callable[..., Any]:
    """With `names` for `mark_places`, each origin has its place in the model."""
    guard_offsets(module, inputs)
    weights = _weights(module, inputs)
    # A kept graph serves every model that computes the same, so it must name none of them.
    shelf = _shelf_for(module, weights) if names is None and not exclude else None
    if shelf is not None and (traced := shelf.recall()):
        return traced.calling(build(traced.imported, traced.devices))

    from docc.pytorch.capture import decomposing  # The import takes longer than recalling does.

    if shelf is not None and (traced := decomposing.import_repeats(module, weights)):
        function = traced.calling(build(traced.imported, traced.devices))
    else:
        excluded = _excluded(module, weights, exclude)
        function, traced = decomposing.decompose(module, inputs, weights, build, names, excluded)
    if shelf is not None and traced is not None:
        shelf.keep(traced)
    return function


def _shelf_for(module: fx.GraphModule, weights: set[int]) -> Shelf | None:
    context = TracingContext.try_get()
    shapes = context.fake_mode.shape_env if context and context.fake_mode else None
    if shapes is None or (identity := identify(module, shapes, weights)) is None:
        return None
    return Shelf(identity, shapes)


def _weights(module: fx.GraphModule, inputs: Sequence[Any]) -> set[int]:
    pairs = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    return {position for position, pair in enumerate(pairs) if _is_weight(*pair)}


def _excluded(module: fx.GraphModule, weights: set[int], patterns: Sequence[str]) -> set[int]:
    """A graph knows its weights only by the way to them from its own function's variables."""
    placeholders = module.graph.find_nodes(op="placeholder")
    names = {weight_name(placeholders[position]): position for position in weights if patterns}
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
    return isinstance(example(placeholder), torch.nn.Parameter) or (
        source is not None
        and is_from_unspecialized_param_buffer_source(source)
        and isinstance(value, torch.Tensor)
        and not value.is_inference()
    )
