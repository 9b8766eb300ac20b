"""Gives a method that draws random numbers the generator's state, as a buffer that it changes.

    y = randn(n)

becomes

    y = draw(state, 0, "normal", [0, 1]);  state += [0, 1]
"""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import fx

from docc.pytorch.exporting.obstacles import Obstacle, is_dropout, is_random
from docc.pytorch.exporting.sources import Source
from docc.pytorch.exporting.tracing import Method, Traced
from docc.pytorch.lowerings.random import distribution_of
from docc.pytorch.translate.scope import is_complex

_STATE = "docc.random"
"""The runtime's `seed` knows it by this name."""


def new_generator() -> Source:
    state = torch.zeros(2, dtype=torch.int64)
    return Source([_STATE], [], state, state, optional=True)


def seeded(method: Traced, generator: Source) -> Traced:
    if not any(map(is_random, method.aten.graph.nodes)):
        return method
    method = replace(method, aten=fx.GraphModule(method.aten, copy.deepcopy(method.aten.graph)))
    graph, aten = method.aten.graph, torch.ops.aten
    # Models that skip layers in training draw a number in any mode, and then leave it unused.
    for node in [x for x in graph.nodes if is_random(x) and not x.users]:
        graph.erase_node(node)
    draws = {x: found for x in graph.nodes if (found := _distribution(x))}
    if not draws:
        return method
    with graph.inserting_before(list(graph.nodes)[len(method.inputs) + len(method.weights)]):
        state = graph.placeholder("random_state")
    for number, (node, found) in enumerate(draws.items()):
        node.target = torch.ops.docc.draw.default
        node.args, node.kwargs = (state, number, *found), {}
    with graph.inserting_before(output := graph.output_node()):
        step = graph.call_function(aten.arange.start_step, (0, 2))
        advanced = graph.call_function(aten.add.Tensor, (state, step))
    for node in (state, step, advanced):
        node.meta["val"] = method.sizes.fake(generator.example)
    output.args = ((advanced, *output.args[0]),)  # type: ignore[misc]
    weights, changed = [*method.weights, generator], [len(method.weights), *method.changed]
    return replace(method, weights=weights, changed=changed)


def unless_it_seeds(trace: Callable[[], list[Method]]) -> list[Method]:
    """A graph shows neither `manual_seed` nor `fork_rng`, after which numbers come again."""
    real, uses, tracer = torch.default_generator, [], threading.get_ident()
    others = vars(torch)["__getattr__"]

    class Watched(torch.Generator):
        def __getattribute__(self, name: str) -> Any:
            if threading.get_ident() == tracer:
                uses.append(name == "manual_seed" or (name == "set_state" and _model_is_calling()))
            return getattr(real, name)

    def attribute(name: str) -> Any:
        """Other threads may draw from the generator, so they must get the real one."""
        if name != "default_generator":
            return others(name)
        return watched if threading.get_ident() == tracer else real

    with (
        patch.object(torch.random, "default_generator", Watched()) as watched,
        patch.object(torch, "__getattr__", attribute),
        patch.object(torch, "default_generator", real),  # Puts it back.
        warnings.catch_warnings(),
    ):
        del torch.default_generator
        # PyTorch reads its own deprecated attributes, and mutes that only for its own modules.
        warnings.filterwarnings("ignore", ".* is deprecated", module=__name__)
        paths = trace()
    what = "the model seeds PyTorch's generator or sets it back, which tracing does not record"
    advice = "Draw these numbers once, into a buffer. Or seed the session."
    for path in paths if any(uses) else ():
        drawn = (x for x in path.aten.graph.nodes if is_random(x) and x.users)
        path.obstacles.extend(Obstacle(what, advice, node) for node in drawn)
    return paths


def _model_is_calling() -> bool:
    """Tracing sets the generator back too."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next(
        x for x in files if x not in (__file__, torch.random.__file__, contextlib.__file__)
    )
    return not Path(caller).is_relative_to(Path(torch.__file__).parent)


def _distribution(node: fx.Node) -> tuple[str, list[object]] | None:
    if is_complex(node) or is_dropout(node):
        return None
    return distribution_of(node.target, node.args, node.kwargs)
