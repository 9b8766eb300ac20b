"""What a caller sees of an SDFG: names, and the shapes that it accepts."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from docc.errors import GraphError, UnsupportedError
from docc.exporter.formulas import Dimension, Formula, Value, formula_of
from docc.runtime.abi import MAX_RANK
from docc.runtime.manifest import identify
from docc.sdfg import SDFG, Container
from docc.sdfg.symbolic import Symbol, hint


@dataclass(frozen=True)
class Param:
    container: Container
    names: tuple[str, ...]
    """Tied weights have several. The weights file uses the first."""
    optional: bool = False
    """New weights may leave it out, as a state dict leaves out constants."""


@dataclass(frozen=True)
class Interface:
    """Each argument of the SDFG is row-major, and is one of the inputs, outputs or params."""

    sdfg: SDFG
    inputs: Sequence[tuple[str, Container]]
    outputs: Sequence[tuple[str, Container]]
    params: Sequence[Param]
    dimensions: Sequence[Dimension]
    symbols: Mapping[Symbol, Value]
    conditions: Sequence[Value] = ()
    """What must hold for a call, beside the bounds of the symbols."""
    by_name_only: bool = False
    """A caller may well expect the inputs in another order, so a call must name them."""

    def __post_init__(self) -> None:
        weights = [(name, param.container) for param in self.params for name in param.names]
        for kind, named in ("input", self.inputs), ("output", self.outputs), ("weight", weights):
            uses = Counter(name for name, _ in named)
            for name, container in named:
                if uses[name] > 1:
                    raise GraphError(f"two {kind}s are called {name!r}")
                unwritable = "\0" in name or name.encode(errors="replace").decode() != name
                if unwritable or name == "__metadata__":
                    raise GraphError(f"{name!r} cannot be the name of an exported {kind}")
                if len(container.shape) > MAX_RANK:
                    raise UnsupportedError(
                        f"the {kind} {name!r} has {len(container.shape)} dimensions, "
                        f"and the limit is {MAX_RANK}"
                    )

    def shape(self, container: Container) -> list[Value]:
        return [formula_of(extent, self.symbols) for extent in container.shape]

    def requirements(self) -> list[Value]:
        """The generated code relies on all of these."""

        def bounds(symbol: Symbol, value: Value) -> Iterator[Value]:
            if math.isfinite(symbol.low):
                yield Formula("le", (int(symbol.low), value))
            if math.isfinite(symbol.high):
                yield Formula("le", (value, int(symbol.high)))
            if symbol.multiple_of > 1:
                yield Formula("eq", (Formula("mod", (value, symbol.multiple_of)), 0))

        implied = [bound for s in self.sdfg.symbols for bound in bounds(s, self.symbols[s])]
        return list(dict.fromkeys([*implied, *self.conditions]))

    def spec(self, name: str, container: Container) -> dict[str, Any]:
        shape = [n if isinstance(n, int) else str(n) for n in self.shape(container)]
        return {"name": name, "dtype": container.dtype.name, "shape": shape}

    def describe(self) -> dict[str, Any]:
        """The part of the manifest that all targets share."""
        containers = [c for _, c in (*self.inputs, *self.outputs)]
        wiring = [c.name for c in (*containers, *(param.container for param in self.params))]
        graph = repr((self.sdfg, wiring, [self.symbols[symbol] for symbol in self.sdfg.symbols]))
        description = {
            "graph": hashlib.sha256(graph.encode()).hexdigest()[:32],
            "inputs": [
                {**self.spec(name, c), "example_shape": list(map(hint, c.shape))}
                for name, c in self.inputs
            ],
            "outputs": [self.spec(name, container) for name, container in self.outputs],
            "conditions": list(map(str, self.requirements())),
            "params": [
                {
                    **self.spec(param.names[0], param.container),
                    "aliases": list(param.names[1:]),
                    "optional": param.optional,
                }
                for param in self.params
            ],
        }
        return {"model_id": identify(description), **description}
