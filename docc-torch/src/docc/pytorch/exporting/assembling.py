"""From traced methods to the `Model` and the weights of an export."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import sympy
import torch

from docc.errors import UnsupportedError
from docc.model import Entry, Model, Weight
from docc.pytorch.exporting.formulas import Formulas
from docc.pytorch.exporting.obstacles import (
    Obstacle,
    of_complex_outputs,
    of_measures,
    of_operators,
    refuse,
)
from docc.pytorch.exporting.seeding import new_generator, seeded
from docc.pytorch.exporting.sources import Source
from docc.pytorch.exporting.tracing import Traced, overlap
from docc.pytorch.lowerings import DTYPES
from docc.pytorch.translate.host import Imported
from docc.pytorch.translate.importer import NeedsPyTorchError, import_graph
from docc.pytorch.translate.sizes import Argument, Formula
from docc.runtime.tensors import Array, numpy_dtype


def assemble(
    methods: Mapping[str, Sequence[Traced]], gpus: Sequence[str] = ()
) -> tuple[Model, dict[str, Array]]:
    """Each method has one path, or several. `gpus` are the names of such targets."""
    table, generator = _WeightTable(), new_generator()
    paths = [(name, seeded(path, generator)) for name, each in methods.items() for path in each]
    numbers = [[table.add(x, name) for x in path.weights] for name, path in paths]
    state = {own[n] for own, (_, path) in zip(numbers, paths, strict=True) for n in path.changed}
    imported, obstacles = [], [x for _, path in paths for x in path.obstacles]
    for position, (_, path) in enumerate(paths):
        obstacles += [x for name in gpus for x in of_measures(path.aten, name)]
        obstacles += (unheld := [*of_complex_outputs(path.aten, path.outputs)])
        own_state = {n for n, number in enumerate(numbers[position]) if number in state}
        try:
            imported.append(
                import_method(path, own_state, True, f"e{position}s" if position else "s")
            )
        except NeedsPyTorchError as error:
            obstacles += of_operators(error.reasons)
        except UnsupportedError as error:
            obstacles += [] if unheld else [Obstacle(str(error), "")]
    refuse(obstacles)
    # One method may change what another reads through a view.
    refuse([x for n in sorted(state) for x in overlap(table.sources[n], table.sources, None)])
    entries = [
        _exported_entry(name, path, imported[position], numbers[position], table)
        for position, (name, path) in enumerate(paths)
    ]
    read = {
        entry.weights.get(name)
        for entry in entries
        for node in entry.sdfg.body
        for name in node.reads
    }
    weights = [
        Weight(
            tuple(x.names),
            DTYPES[x.example.dtype],
            tuple(x.example.shape),
            x.optional or n not in read or n in state,
        )
        for n, x in enumerate(table.sources)
    ]
    return Model(entries, weights), {x.names[0]: _array(x) for x in table.sources}


def import_method(
    method: Traced, state: set[int], standalone: bool, symbol_prefix: str = "s"
) -> Imported:
    """`state` has the positions of its weights that it or another method changes."""
    first = len(method.inputs)
    return import_graph(
        method.aten,
        "model",
        parameters=[first + n for n in range(len(method.weights)) if n not in state],
        changes={output: first + n for output, n in enumerate(method.changed)},
        standalone=standalone,
        symbol_prefix=symbol_prefix,
    )


def checking_entry(name: str, method: Traced, imported: Imported) -> Entry:
    """An entry that knows its inputs and their conditions, but neither outputs nor weights."""
    formulas = Formulas(method.sizes.dimensions, method.sizes.ranges)
    symbols = list(method.sizes.dimensions)

    def definition(origin: object) -> sympy.Basic:
        if isinstance(origin, Formula):
            return origin.expression
        assert isinstance(origin, Argument) and origin.method is None
        return symbols[origin.position - len(method.inputs) - len(method.weights)]

    return Entry(
        name,
        imported.sdfg,
        [(x.names[0], c) for x, c in zip(method.inputs, imported.sdfg.inputs, strict=False)],
        dimensions=formulas.dimensions,
        derived={s: formulas.of(definition(origin)) for s, origin in imported.symbols.items()},
        conditions=list(map(formulas.of, method.conditions)),
    )


def _exported_entry(
    name: str, method: Traced, imported: Imported, numbers: list[int], table: _WeightTable
) -> Entry:
    host, sdfg = imported.host, imported.sdfg

    # Constants that only decomposing has made come after the arguments.
    first, slots = (
        len(method.inputs),
        host.start([None] * len(method.aten.graph.find_nodes(op="placeholder"))),
    )
    constants = [slots[slot.index] for slot in host.inputs[first + len(numbers) :]]
    made = [Source([f"docc.constant{n}"], [], x, x, optional=True) for n, x in enumerate(constants)]
    held = [*numbers, *(table.add(source, name) for source in made)]
    weights = dict(zip((c.name for c in sdfg.inputs[first:]), held, strict=True))
    weights |= {c.name: numbers[n] for c, n in zip(sdfg.outputs, method.changed, strict=False)}
    return replace(
        checking_entry(name, method, imported),
        outputs=list(zip(method.outputs, sdfg.outputs[len(method.changed) :], strict=True)),
        weights=weights,
        by_name_only=method.by_name_only,
    )


class _WeightTable:
    """The weights of all methods, each once."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self._numbers: dict[object, int] = {}
        self._names: set[str] = set()

    def add(self, source: Source, entry: str) -> int:
        """Gives its position. A weight is known by its memory: tracing makes up some names."""
        x = source.example
        place = x.untyped_storage(), x.storage_offset(), x.shape, x.stride(), x.dtype, x.is_neg()
        if place not in self._numbers:
            names = [self._unused(name, entry) for name in source.names]
            self._numbers[place] = len(self.sources)
            self._names.update(names)
            self.sources.append(replace(source, names=names))
        return self._numbers[place]

    def _unused(self, name: str, entry: str) -> str:
        return self._unused(f"{entry}.{name}", entry) if name in self._names else name


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().cpu().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def _array(source: Source) -> Array:
    tensor = source.example
    if tensor.is_meta or type(tensor.data) is not torch.Tensor:
        raise UnsupportedError(f"the weight {source.names[0]!r} has no plain values to save")
    # `.numpy()` would mark the model's own storage as one that cannot be resized.
    content: Array = np.from_dlpack(_bytes(tensor))
    return content.view(numpy_dtype(DTYPES[tensor.dtype].name)).reshape(tensor.shape)
