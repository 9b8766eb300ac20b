"""Rounds a quantised export's weights, with the kernels that its libraries have for new ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from docc.compiler import Options, round_ahead
from docc.exporter.libraries import compile_bundle
from docc.model import Entry, Model
from docc.plugins import default_target
from docc.runtime import abi
from docc.runtime.instance import Instance
from docc.runtime.tensors import Array
from docc.sdfg import Graph


def round_weights(
    model: Model, values: Mapping[str, Array], options: Options
) -> tuple[Model, dict[str, Array]]:
    """The model and the weights to export."""
    if not (model := round_ahead(model, options)).rounders:
        return model, {weight.names[0]: values[weight.names[0]] for weight in model.weights}

    # This machine may be unable to run the export's libraries, so one is built that only rounds.
    involved = {n for result, how in model.roundings.items() for n in (result, *how.sources)}
    weights = [w if n in involved else replace(w, shape=(0,)) for n, w in enumerate(model.weights)]
    idle = replace(model, entries=[Entry("forward", Graph("rounding").finish())], weights=weights)
    bundle, _ = compile_bundle(idle, [default_target("cpu")], Options(options.math))

    instance = Instance.create(abi.find_tables(bundle, "cpu", None), bundle.manifest, "cpu")
    empty = {w.names[0]: np.empty(0, w.dtype.numpy) for w in weights if w.shape == (0,)}
    sources = [*weights, *model.originals]
    instance.load_params(
        {x: values[x] for n in involved if (x := sources[n].names[0]) in values} | empty
    )
    made = instance.params()
    return model, {name: values.get(name, rounded) for name, rounded in made.items()}
