"""A model, as a front end describes it.

    Model  = weights: Weight*, entries: Entry*
    Weight = names, dtype, shape                  held once by a loaded model
    Entry  = name, sdfg, inputs, outputs,         one method
             weights, dimensions, conditions

Entries of one name are the paths of a method that branches on sizes. Their inputs and outputs have
the same names, types and ranks. A call takes the first path that its shapes fit.

A weight for which some entry has an output is state. Each session owns a copy of it, which starts
from the weight's value. State may also grow: it starts with no rows, an entry gives it back with
more, and how many a session has is one of that entry's dimensions.

A quantised export holds rounded weights. The floats that they stand for are its `originals`: a user
may give those, and its `rounders` then make the weights of them. A weight that nothing reads is
an original too. `storing.py` arranges that.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from docc.errors import GraphError, UnsupportedError
from docc.passes.prepare import recipe
from docc.runtime.abi import MAX_RANK
from docc.sdfg import SDFG, Container, Shape
from docc.sdfg.dtypes import DType, boolean
from docc.sdfg.scalar import TRUE, Expr, Op, index
from docc.sdfg.symbolic import Remainder, Size, Symbol


@dataclass(frozen=True)
class Weight:
    names: tuple[str, ...]
    """Tied weights have several. The weights file uses the first."""
    dtype: DType
    shape: Shape
    optional: bool = False
    """New weights may leave it out, as a state dict leaves out constants."""
    capacity: int = 0
    """For state that grows along its first axis: the most rows, which conditions must ensure."""


GROWING_STATE = -1
"""In the place of an input, for the dimension that counts the rows of all state that grows."""


@dataclass(frozen=True)
class Rounding:
    """How one weight is made."""

    rounder: int
    sources: tuple[int, ...]
    """The rounder's inputs: earlier weights, and originals, which are numbered after the last."""


@dataclass(frozen=True)
class Dimension:
    """A dynamic size. One input shows it: `shape[axis] == scale * size + offset`."""

    name: str
    input: int
    axis: int
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class Entry:
    """The containers that it names are row-major. Whoever launches it supplies any others."""

    name: str
    sdfg: SDFG
    inputs: Sequence[tuple[str, Container]] = ()
    outputs: Sequence[tuple[str, Container]] = ()
    weights: Mapping[str, int] = field(default_factory=dict)
    """Which of the model's weights a container is. An output among them is that one's new value."""
    dimensions: Mapping[Symbol, Dimension] = field(default_factory=dict)
    derived: Mapping[Symbol, Expr] = field(default_factory=dict)
    """The SDFG's symbols that are no dimensions, as formulas of those."""
    conditions: Sequence[Expr] = ()
    """What the dimensions must satisfy, beside the bounds of all symbols."""
    by_name_only: bool = False
    """Whether a caller could expect the inputs in another order."""
    refusals: Mapping[Expr, str] = field(default_factory=dict)
    """For some requirements, what it means to a user that a call does not meet them."""
    vocabularies: Mapping[int, int] = field(default_factory=dict)
    """For each input that holds int64 tokens, how many exist. It explains a bad index."""

    @property
    def requirements(self) -> list[Expr]:
        """The generated code relies on all of these. Bounds come first: the rest assume them."""
        symbols = [*self.dimensions, *self.derived]
        bounds = [bound for symbol in symbols for bound in _bounds(symbol)]
        return [x for x in dict.fromkeys([*bounds, *self.conditions]) if x is not TRUE]


def requirement(name: str, a: Size, b: Size) -> Expr:
    """A comparison that stays as it is, even where the bounds of its symbols would settle it."""
    return Op(name, (index(a), index(b)), boolean)


def _bounds(symbol: Symbol) -> Iterator[Expr]:
    if math.isfinite(symbol.low):
        yield requirement("le", int(symbol.low), symbol)
    if math.isfinite(symbol.high):
        yield requirement("le", symbol, int(symbol.high))
    if symbol.multiple_of > 1:
        yield requirement("eq", Remainder(symbol, symbol.multiple_of), 0)


@dataclass(frozen=True)
class Slots:
    """The one list of buffers that a call has: all arguments, and then all packed ones."""

    of: Sequence[Mapping[str, int]]
    """For each entry and then each rounder, the positions of its containers but the transients."""
    packers: Sequence[tuple[int, SDFG]]
    """What fills each packed buffer, and the entry that it is from."""
    recipes: Sequence[str]
    """Of each packer."""
    count: int


@dataclass(frozen=True)
class Model:
    entries: Sequence[Entry]
    weights: Sequence[Weight] = ()
    originals: Sequence[Weight] = ()
    rounders: Sequence[SDFG] = ()
    roundings: Mapping[int, Rounding] = field(default_factory=dict)
    """By the number of the weight."""

    def __post_init__(self) -> None:
        _check_names("entry", [(name, ()) for name in self.paths])
        weights = *self.weights, *self.originals
        _check_names("weight", [(name, w.shape) for w in weights for name in w.names])
        for entry in self.entries:
            _check_names("input", [(name, c.shape) for name, c in entry.inputs])
            _check_names("output", [(name, c.shape) for name, c in entry.outputs])
        assert len({symbol.name for symbol in self.symbols}) == len(self.symbols)

    @staticmethod
    def of(sdfg: SDFG) -> Model:
        """For a caller that checks its own buffers and passes them all."""
        return Model([Entry("forward", sdfg)])

    @property
    def name(self) -> str:
        return self.entries[0].sdfg.name

    @cached_property
    def paths(self) -> dict[str, list[int]]:
        """The positions of the entries of each name."""
        found: dict[str, list[int]] = {}
        for number, entry in enumerate(self.entries):
            found.setdefault(entry.name, []).append(number)
        return found

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """In the order of a call's sizes."""
        return tuple(dict.fromkeys(s for entry in self.entries for s in entry.sdfg.symbols))

    @cached_property
    def state(self) -> set[int]:
        """The weights that some entry changes."""
        written = ((entry, c.name) for entry in self.entries for c in entry.sdfg.outputs)
        return {entry.weights[name] for entry, name in written if name in entry.weights}

    def with_sdfgs(self, change: Callable[[SDFG], SDFG]) -> Model:
        return replace(self, entries=[replace(e, sdfg=change(e.sdfg)) for e in self.entries])

    @cached_property
    def slots(self) -> Slots:
        """Entries that pack the same weights in the same way share the buffer."""
        positions: list[dict[str, int]] = []
        for sdfg in (*(entry.sdfg for entry in self.entries), *self.rounders):
            start = sum(map(len, positions))
            positions.append({c.name: n for n, c in enumerate(sdfg.arguments, start)})
        first = sum(map(len, positions))
        packers: dict[tuple[str, object], tuple[int, SDFG]] = {}
        places: dict[object, int] = {}
        for number, entry in enumerate(self.entries):
            for packer in entry.sdfg.packers:
                sources = [entry.weights.get(c.name, (number, c.name)) for c in packer.inputs]
                key = recipe(packer), tuple(sources)
                packers.setdefault(key, (number, packer))
                positions[number][packer.outputs[0].name] = places.setdefault(
                    key, first + len(places)
                )
        recipes = [text for text, _ in packers]
        return Slots(positions, list(packers.values()), recipes, first + len(packers))


def _check_names(kind: str, named: Iterable[tuple[str, Shape]]) -> None:
    uses = Counter[str]()
    for name, shape in named:
        uses[name] += 1
        if uses[name] > 1:
            raise GraphError(f"two {kind}s are called {name!r}")
        if "\0" in name or name.encode(errors="replace").decode() != name or name == "__metadata__":
            raise GraphError(f"{name!r} cannot be the name of an exported {kind}")
        if len(shape) > MAX_RANK:
            raise UnsupportedError(
                f"the {kind} {name!r} has {len(shape)} dimensions, and the limit is {MAX_RANK}"
            )
