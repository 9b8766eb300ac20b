"""What a model's users are told about it: the part of the manifest that all targets share."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from docc.model.model import Entry, Model, Weight
from docc.runtime.manifest import identify, identify_entries
from docc.sdfg import Container
from docc.sdfg.formulas import spelt
from docc.sdfg.measured import Measured
from docc.sdfg.scalar import Expr
from docc.sdfg.symbolic import Size, hint


def text_of(entry: Entry, formula: Size | Expr) -> str:
    names = {symbol: dimension.name for symbol, dimension in entry.dimensions.items()}
    measured = (s for s in entry.sdfg.symbols if isinstance(s, Measured))
    names |= {symbol: f"count{n}" for n, symbol in enumerate(measured)}
    return spelt(formula, {**names, **entry.derived})


def describe(model: Model) -> dict[str, Any]:
    first, *others = map(_entry, model.entries)
    graph = repr((model.entries, first, others, model.originals, model.rounders, model.roundings))
    description = {
        "graph": hashlib.sha256(graph.encode()).hexdigest()[:32],
        **first,
        "more_entries": others,
        "params": [
            {**_weight(weight), "optional": weight.optional, "state": number in model.state}
            for number, weight in enumerate(model.weights)
        ],
        "originals": list(map(_weight, model.originals)),
    }
    ids = {"model_id": identify(description), "entries_id": identify_entries(description)}
    return {**ids, **description}


def _weight(weight: Weight) -> dict[str, Any]:
    name, *aliases = weight.names
    return {"name": name, "dtype": weight.dtype.name, "shape": [*weight.shape], "aliases": aliases}


def _entry(entry: Entry) -> dict[str, Any]:
    def specs(named: Sequence[tuple[str, Container]]) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "dtype": container.dtype.name,
                "shape": [n if isinstance(n, int) else text_of(entry, n) for n in container.shape],
            }
            for name, container in named
        ]

    examples = [list(map(hint, container.shape)) for _, container in entry.inputs]
    return {
        "name": entry.name,
        "by_name_only": entry.by_name_only,
        "inputs": [
            {**spec, "example_shape": shape}
            for spec, shape in zip(specs(entry.inputs), examples, strict=True)
        ],
        "outputs": specs(entry.outputs),
        "conditions": list(dict.fromkeys(text_of(entry, x) for x in entry.requirements)),
    }
