"""Hold a weight in its rounded form, where that is smaller and nothing else reads the floats.

    parameter w;  steps = max(|w|) / 127;  q = round(w / steps);  totals = sum(q);  y = f(x, q, ...)

becomes

    rounders:  steps = max(|w|) / 127      q = round(w / steps)
    entry:     parameter steps, q;  totals = sum(q);  y = f(x, q, ...)

Only sizes decide where the cut lies, so it serves any scheme of rounding. No target has seen the
graph yet, and so all of an export's libraries take the same weights.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from docc.model.model import Entry, Model, Rounding, Weight
from docc.passes.prepare import anonymous, producer_of
from docc.passes.simplify import remove_dead_nodes, renamed
from docc.passes.usage import Usage, constants
from docc.sdfg import SDFG, Container, Graph, Role
from docc.sdfg.strides import dense_strides
from docc.sdfg.symbolic import hint, volume


def with_rounded_weights(model: Model, keeps_floats: bool) -> Model:
    """`model` has been through `quantize`, but no pass of a target. Unread weights are dropped."""
    model = model.with_sdfgs(remove_dead_nodes)
    weights = enumerate(model.weights)
    fixed = {n for n, w in weights if w.optional or (keeps_floats and w.dtype.is_float)}
    cuts, kept = _cuts(model, fixed | model.state)
    pairs = list(zip(model.entries, cuts, strict=True))
    originals = {n for entry, cut in pairs for n in weights_behind(entry, cut)} - fixed
    read = {e.weights.get(x) for e in model.entries for node in e.sdfg.body for x in node.reads}
    unread = set(range(len(model.weights))) - read - model.state

    # An original that an entry reads too is stored as a copy. Under its own name, a user could
    # change it and leave what was rounded with it as it is.
    table = _Table(model.weights)
    entries = [
        table.cut(entry, cut | _containers(entry, originals & kept), originals | unread)
        for entry, cut in pairs
    ]
    return table.model(entries, sorted(originals | unread))


def _cuts(model: Model, kept: set[int]) -> tuple[list[set[str]], set[int]]:
    """The containers to store for each entry, and the weights that are needed besides."""
    cuts, read = [], set(kept)
    for entry in model.entries:
        stored, needed = _cut(entry.sdfg, _containers(entry, kept))
        cuts.append(stored)
        read |= {number for name, number in entry.weights.items() if name in needed}
    # What one entry needs as floats costs the others nothing.
    return (cuts, kept) if read == kept else _cuts(model, read)


def _cut(sdfg: SDFG, kept: set[str]) -> tuple[set[str], set[str]]:
    """From the last constant to the first: it is stored if what it is made of would cost more."""

    def size(names: Iterable[str]) -> int:
        return sum(_bytes(sdfg.containers[name]) for name in names if name not in needed)

    usage, ahead = Usage(sdfg), constants(sdfg) - {c.name for c in sdfg.inputs}
    running = [node for node in sdfg.body if not ahead.intersection(node.writes)]
    stored, needed = set(), kept | {name for node in running for name in node.reads}
    for name in sorted(ahead, key=lambda name: -max(usage.writers[name])):
        if name in needed:
            reads = {read for at in usage.writers[name] for read in usage.nodes[at].reads}
            sources = (c.name for c in producer_of(usage, name, needed).inputs)
            if min(size(reads), size(sources)) > _bytes(sdfg.containers[name]):
                stored.add(name)
            else:
                needed |= reads
    return stored, needed


def weights_behind(entry: Entry, names: Iterable[str]) -> set[int]:
    usage = Usage(entry.sdfg)
    return {entry.weights[c.name] for name in names for c in producer_of(usage, name).inputs}


def _containers(entry: Entry, weights: Collection[int]) -> set[str]:
    return {name for name, number in entry.weights.items() if number in weights}


def _bytes(array: Container | Weight) -> int:
    return hint(volume(array.shape)) * array.dtype.bytes


def _with_dense_copies(sdfg: SDFG, stored: set[str]) -> tuple[SDFG, list[str]]:
    """Later nodes get the values of `stored` from row-major copies, which it gives in order."""
    graph, usage = Graph.refilling(sdfg), Usage(sdfg)
    names: dict[str, str] = {}
    copies = []

    def add_copy(old: Container) -> None:
        new = graph.store(old.field, strides=dense_strides(old.shape))
        copies.append(new.name)
        if old.strides not in (None, new.strides):
            new = graph.store(new.field, strides=old.strides)
        names[old.name] = new.name

    for container in sdfg.inputs:
        if container.name in stored:
            add_copy(container)
    for position, node in enumerate(sdfg.body):
        graph.add(renamed(node, names))
        for name in stored.intersection(node.writes):
            if position == max(usage.writers[name]):
                add_copy(sdfg.containers[name])
    return graph.finish(), copies


class _Table:
    """The model's weights and then the rounded forms, each once for all entries."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._weights = list(weights)
        self._namesakes = list(weights)
        """For each, the largest of the model's own weights that goes into it."""
        self._rounders: dict[str, SDFG] = {}
        self._made: dict[tuple[str, tuple[int, ...]], int] = {}

    def cut(self, entry: Entry, stored: set[str], originals: set[int]) -> Entry:
        sdfg, forms = _with_dense_copies(entry.sdfg, stored)
        usage, numbers = Usage(sdfg), dict(entry.weights)
        for name in forms:
            rounder = producer_of(usage, name, forms)
            numbers[name] = self._add(rounder, [numbers[c.name] for c in rounder.inputs])
        gone = _containers(entry, originals)
        containers = {
            name: replace(c, role=Role.PARAMETER) if name in forms else c
            for name, c in sdfg.containers.items()
            if name not in gone
        }
        body = tuple(node for node in sdfg.body if not any(name in forms for name in node.writes))
        return replace(
            entry,
            sdfg=remove_dead_nodes(replace(sdfg, containers=containers, body=body)),
            weights={name: number for name, number in numbers.items() if name not in gone},
        )

    def _add(self, rounder: SDFG, sources: Sequence[int]) -> int:
        given = {c.name: replace(c, role=Role.INPUT) for c in rounder.inputs}
        rounder = anonymous(replace(rounder, containers={**rounder.containers, **given}))
        key = (recipe := repr(rounder)), tuple(sources)
        if key not in self._made:
            self._rounders.setdefault(recipe, rounder)
            self._made[key] = len(self._weights)
            # With this in its name, a form that was rounded in another way is never taken for it.
            way = repr((recipe, [self._weights[number].names[0] for number in sources]))
            mark = hashlib.sha256(way.encode()).hexdigest()[:8]
            namesake, (result,) = (
                max((self._namesakes[n] for n in sources), key=_bytes),
                rounder.outputs,
            )
            name = f"{namesake.names[0]}.{result.dtype}.{mark}"
            self._weights.append(Weight((name,), result.dtype, result.shape))
            self._namesakes.append(namesake)
        return self._made[key]

    def model(self, entries: Sequence[Entry], originals: Sequence[int]) -> Model:
        held = sorted(set(range(len(self._weights))).difference(originals))
        moved = {old: new for new, old in enumerate([*held, *originals])}
        rounders = {recipe: number for number, recipe in enumerate(self._rounders)}
        return Model(
            [replace(e, weights={c: moved[n] for c, n in e.weights.items()}) for e in entries],
            [self._weights[number] for number in held],
            [self._weights[number] for number in originals],
            list(self._rounders.values()),
            {
                moved[result]: Rounding(rounders[recipe], tuple(moved[n] for n in sources))
                for (recipe, sources), result in self._made.items()
            },
        )
