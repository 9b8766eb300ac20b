"""Imported graphs on disk, so that the next process skips AOT autograd and the importer.

Tracing may narrow the sizes for which a graph is valid, and Dynamo then guards on that. An entry
therefore keeps those conditions. It is used only where they hold, and hands them to Dynamo again.
Graphs that differ in nothing but these conditions, or in the functions that PyTorch's modules held,
are numbered variants of one key.
"""

from __future__ import annotations

import io
import itertools
import logging
import operator
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from docc.compiler.cache import cached, lookup
from docc.compiler.keys import digest
from docc.pytorch.capture.identity import Identity
from docc.pytorch.translate.host import Boxed, Imported

_FILE = "traced.pickle"

Build = Callable[[Imported, set[torch.device]], Boxed]
"""Gets the imported graph and the devices of its tensors, and gives what runs it."""

# A mark on an output tells Dynamo that a later graph should take these dimensions as symbolic.
_mark_dynamic = (
    getattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices", None)
    or vars(runtime_wrappers)["maybe_mark_dynamic_helper"]  # Its name in torch 2.11.
)


@dataclass(frozen=True)
class Traced:
    """A graph that needs nothing of AOT autograd around its calls."""

    imported: Imported
    devices: set[torch.device]
    dynamic: dict[int, set[int]]
    """The symbolic dimensions of each output that has any."""

    def calling(self, run: Boxed) -> Callable[..., Any]:
        """What Dynamo is to call."""
        dynamic = self.dynamic

        def call(*args: Any) -> list[Any]:
            outputs = run(args)
            for position, dimensions in dynamic.items():
                _mark_dynamic(outputs[position], dimensions)
            return outputs

        return call


class Shelf:
    """The entries for one graph. Make it before tracing, to learn what tracing assumes."""

    def __init__(self, identity: Identity, shapes: ShapeEnv) -> None:
        self._key = f"traced-{digest(identity.text, modules=[__name__])}"
        self._namespaces, self._shapes = identity.namespaces, shapes
        self._guards, self._asserts = len(shapes.guards), shapes.num_deferred_runtime_asserts
        self._ranges = dict(shapes.var_to_range)
        self._variant = 0

    def recall(self) -> Traced | None:
        for self._variant in itertools.count():
            if (files := lookup(f"{self._key}-{self._variant}")) is None:
                break
            with io.BytesIO(files[_FILE]) as file:
                theirs = pickle.load(file)
                if any(theirs.get(name, ours) != ours for name, ours in self._namespaces.items()):
                    continue
                conditions = pickle.load(file)
                example = self._shapes.backed_var_to_val
                if all(condition.xreplace(example) is sympy.true for condition in conditions):
                    traced: Traced = pickle.load(file)
                    for condition in conditions:
                        self._shapes.evaluate_expr(condition)
                    return traced
        return None

    def keep(self, traced: Traced) -> None:
        conditions = self._conditions()
        if self._shapes.num_deferred_runtime_asserts != self._asserts or not all(
            condition.free_symbols <= self._ranges.keys() for condition in conditions
        ):
            return
        file = io.BytesIO()
        try:
            for part in (self._namespaces, conditions, traced):
                _Pickler(file).dump(part)
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
            logging.getLogger("docc").debug("the traced graph cannot be kept: %s", error)
            return

        def fill(folder: Path) -> None:
            (folder / _FILE).write_bytes(file.getvalue())

        cached(f"{self._key}-{self._variant}", fill)

    def _conditions(self) -> list[Any]:
        conditions = [guard.expr for guard in self._shapes.guards[self._guards :]]
        for symbol, before in self._ranges.items():
            now = self._shapes.var_to_range[symbol]
            conditions += [symbol >= now.lower] if now.lower != before.lower else []
            conditions += [symbol <= now.upper] if now.upper != before.upper else []
        return conditions


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        return (_operator, (str(value),)) if isinstance(value, OpOverload) else NotImplemented


def _operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)
