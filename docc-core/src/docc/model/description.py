"""What a model's users are told about it: the part of the manifest that all targets share."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from docc.model.model import Entry, Model, Weight
from docc.runtime.manifest import identify, identify_entries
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
    methods = ([model.entries[number] for number in numbers] for numbers in model.paths.values())
    first, *others = map(_method, methods)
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


def _method(paths: Sequence[Entry]) -> dict[str, Any]:
    first = paths[0]

    def extents(side: str, position: int) -> Iterable[dict[int | str, None]]:
        """For each axis of an input or an output, what it is on the different paths."""
        shapes = (
            [n if isinstance(n, int) else text_of(path, n) for n in container.shape]
            for path in paths
            for _, container in [getattr(path, side)[position]]
        )
        return map(dict.fromkeys, zip(*shapes, strict=True))

    # The first path is the most general. Others may have a number, or another size that is equal.
    inputs = [
        {
            "name": name,
            "dtype": container.dtype.name,
            "shape": [
                next((x for x in each if isinstance(x, str)), None) or _either(each)
                for each in extents("inputs", position)
            ],
            "example_shape": list(map(hint, container.shape)),
        }
        for position, (name, container) in enumerate(first.inputs)
    ]
    outputs = [
        {
            "name": name,
            "dtype": c.dtype.name,
            "shape": [*map(_either, extents("outputs", position))],
        }
        for position, (name, c) in enumerate(first.outputs)
    ]
    needs = [[*dict.fromkeys(text_of(path, x) for x in path.requirements)] for path in paths]
    common = [text for text in needs[0] if all(text in own for own in needs)]
    rests = [[text for text in own if text not in common] for own in needs]
    return {
        "name": first.name,
        "by_name_only": first.by_name_only,
        "inputs": inputs,
        "outputs": outputs,
        "conditions": common,
        **({"paths": rests} if len(paths) > 1 else {}),
    }


def _either(choices: Iterable[int | str]) -> int | str:
    first, *others = choices
    return " or ".join(map(str, (first, *others))) if others else first
