"""Plays events on a model that docc runs, and on a twin that docc never sees."""

import copy
import functools
import json
import pickle
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from torch.export import Dim

import docc.pytorch
from docc.errors import InputError, UnsupportedError
from docc.runtime import GraphExecutor

from . import edits
from .calls import Fault, compare, inputs_of, left_open
from .events import Call, Edit, Ship

_FLATTER_ATTENTION = functools.partial(torch.nn.functional.scaled_dot_product_attention, scale=0.01)


class Stage:
    """What the sequences of one model share within a process."""

    def __init__(self, model, folder, target="openmp", patches_attention=False):
        self.model, self.folder, self.counts = model, Path(folder), Counter()
        self.patches_attention = patches_attention
        # Where changed inputs overlap at symbolic sizes, PyTorch's `as_strided` takes them apart.
        fallback = "warn" if "mutation" in model.traits else "error"
        self.options = {"target": target, "math": model.math, "fallback": fallback}
        self.options["on_compile"] = self._count_graph

    def _count_graph(self, report):
        self.counts[f"graphs {'from the cache' if report['cache_hit'] else 'compiled'}"] += 1

    def compile(self, module):
        """With `fullgraph`, Dynamo cannot quietly leave a call to eager mode."""
        settings = {"dynamic": self.model.dynamic, "fullgraph": True, "options": self.options}
        return torch.compile(module, backend="docc", **settings)

    def patch(self):
        if not self.patches_attention:
            return nullcontext()
        return mock.patch("torch.nn.functional.scaled_dot_product_attention", _FLATTER_ATTENTION)

    def export(self, module, path):
        example = inputs_of(self.model, Call("export", 3, 7))
        sizes = {d: Dim.DYNAMIC for d, n in enumerate(self.model.shape) if isinstance(n, str)}
        options = {"dynamic_shapes": (sizes, sizes), "math": self.model.math}
        docc.pytorch.export(module, example, path, **options)
        self.counts["exports"] += 1

    @functools.cached_property
    def exported(self):
        """The folder with the model's first weights, or None if export refuses the model."""
        path = self.folder / "export"
        try:
            if not path.exists():
                self.export(self.model.build(), path)
        except UnsupportedError:
            if "mutation" not in self.model.traits:
                raise
            return None
        return path


class Player:
    """One sequence, up to its end or to a new process. Use it under `model.mode()`."""

    def __init__(self, stage, weights=None):
        self.stage, self.model, self.counts = stage, stage.model, stage.counts
        self.ours, self.twin = (self._variables(weights) for _ in range(2))
        self.compiled = None, None
        self.executor, self.shipped = None, None
        self.earlier = []

    def _variables(self, weights):
        module = self.model.build()
        if weights is not None:
            module.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
        return {**vars(edits), "copy": copy, "np": np, "model": module, "aliases": {}}

    def play(self, event):
        if isinstance(event, Edit):
            self._edit(event)
        elif isinstance(event, Call) and event.through == "compile":
            self._call_compiled(event)
        elif not self._load_export():
            self.counts["left out: export refuses a model that changes its inputs"] += 1
        elif isinstance(event, Ship):
            self._ship(event.by)
        else:
            self._call_export(event)

    def finish(self):
        """Checks what the calls have left behind, and gives the weights."""
        for result, first in self.earlier:
            compare("by now, an earlier result", result, first, tolerance=0)
        ours, weights = (side["model"].state_dict() for side in (self.ours, self.twin))
        for name, weight in weights.items():
            compare(f"at the end, {name}", ours[name], weight)
        return {name: weight.numpy() for name, weight in weights.items()}

    def _edit(self, event):
        ours, twins = (_error_of(event.statement, side) for side in (self.ours, self.twin))
        if type(ours) is not type(twins):
            raise Fault(f"the edit raises {ours!r}, and without docc {twins!r}")
        self.counts["left out: PyTorch refuses the edit" if twins else event.kind] += 1

    def _call_compiled(self, call):
        if (module := self.ours["model"]) is not self.compiled[0]:
            self.compiled = module, self.stage.compile(module)
        # Under inference mode, AOT autograd fails on changed inputs that overlap at symbolic sizes.
        is_static = (
            self.model.inference and "mutation" in self.model.traits and call.alias != "none"
        )

        def run(*inputs):
            for x in inputs if is_static else ():
                torch._dynamo.mark_static(x)
            return self.compiled[1](*inputs)

        with self.stage.patch():
            self._check(call, run, self.twin["model"])

    def _call_export(self, call):
        def run(*inputs):
            given = [x.numpy() for x in inputs] if call.seed % 2 else inputs
            return [torch.from_numpy(x) for x in self.executor(*given)]

        try:
            self._check(call, run, self.shipped)
        except InputError:
            if call.batch:
                raise
            self.counts["refused by an export: a batch of 0"] += 1

    def _check(self, call, function, twin):
        ours, twins = (inputs_of(self.model, call) for _ in range(2))
        results, ignored = function(*ours), left_open(self.model, call, twin)
        for n, (got, want) in enumerate(zip(results, twin(*twins), strict=True)):
            compare(f"result {n}", got, want, ignored and ignored[n])
            self.earlier.append((got, got.clone()))
        for n, (got, want) in enumerate(zip(ours, twins, strict=True)):
            compare(f"after the call, input {n}", got, want, tolerance=0)
        self.counts.update(f"call {call.through}: {x}" for x in _features(self.model, call))

    def _load_export(self):
        if self.executor is None and self.stage.exported:
            self.executor, self.shipped = GraphExecutor(self.stage.exported), self.model.build()
        return self.executor is not None

    def _ship(self, by):
        self.counts[f"new weights for an export: {by}"] += 1
        ours, twins = (side["model"].state_dict() for side in (self.ours, self.twin))
        if by == "exporting again":
            path = self.stage.folder / "exported again"
            self.stage.export(self.ours["model"], path)
            self.executor = GraphExecutor(path)
            self.shipped.load_state_dict(twins)
            return
        # Buffers that `forward` changes are a session's state, which new weights leave alone.
        described = json.loads((self.stage.exported / "manifest.json").read_bytes())["params"]
        params = {
            x["name"]: ours[x["name"]] for x in described if x["name"] in ours and not x["state"]
        }
        if by == "arrays":
            params = {name: x.numpy() for name, x in params.items()}
        if by in ("file", "bytes"):
            contents = safetensors.torch.save({name: x.clone() for name, x in params.items()})
            with tempfile.NamedTemporaryFile(buffering=0) as file:
                file.write(contents)
                self.executor.load_params(file.name if by == "file" else contents)
        else:
            self.executor.load_params(params)
        if by == "pickle":
            self.executor = pickle.loads(pickle.dumps(self.executor))
        self.shipped.load_state_dict({name: twins[name] for name in params}, strict=False)


def _error_of(statement, variables):
    try:
        exec(statement, variables)
    except Exception as error:
        return error
    return None


def _features(model, call):
    yield "all"
    if call.batch < 2:
        yield f"a batch of {call.batch}"
    if call.layout != "dense":
        yield "odd strides or offsets"
    if call.alias != "none":
        yield "aliased inputs"
    if call.poison is not None:
        yield "a non-finite or huge value"
    if "mutation" in model.traits:
        yield "forward changes an input"
    if "state" in model.traits:
        yield "forward changes a buffer"
