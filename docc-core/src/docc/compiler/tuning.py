"""`tune=True`: choose among the plans for a library node by timing each one alone."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from docc.compiler.cache import cached
from docc.compiler.keys import digest
from docc.compiler.progress import stage
from docc.passes.implement import Chooser, Plan, Site, cheapest
from docc.passes.simplify import renamed
from docc.plugins.target import Target
from docc.runtime.cpus import available_cpus
from docc.sdfg import SDFG, Container, Role
from docc.sdfg.scalar import may_fault
from docc.sdfg.symbolic import hint

if TYPE_CHECKING:
    from docc.compiler.driver import Compiled

_TRIES = 9
_EVICTING_BYTES = 64 << 20
"""In a whole model, other layers push a node's weights out of the caches between its calls."""


class Tuner:
    """`build` compiles an SDFG with a given way of choosing plans, under a name for that way."""

    def __init__(self, target: Target, build: Callable[[SDFG, Chooser, str], Compiled]) -> None:
        self._target, self._build = target, build
        self._threads = available_cpus()

    def choose(self, site: Site, plans: Sequence[Plan]) -> Plan:
        # Made-up operands could be out of range as indices.
        if len(plans) == 1 or may_fault(*site.node.expressions):
            return cheapest(site, plans)
        sdfg, named = _alone(site), {plan.name: plan for plan in plans}

        def race(folder: Path) -> None:
            stage(f"tuning {type(site.node.operation).__name__.lower()} {list(site.node.shape)}")
            times = {name: self._time(sdfg, name) for name in named}
            (folder / "winner.txt").write_text(min(times, key=times.__getitem__), "utf-8")

        sizes = [symbol.hint for symbol in sdfg.symbols]
        key = digest(repr((sdfg, sizes, sorted(named), self._threads)), self._target.fingerprint())
        files, _ = cached(key, race)
        return named[files["winner.txt"].decode()]

    def _time(self, sdfg: SDFG, name: str) -> float:
        def insist(site: Site, plans: Sequence[Plan]) -> Plan:
            return cheapest(site, [plan for plan in plans if plan.name == name] or plans)

        compiled = self._build(sdfg, insist, name)
        launcher, evicting = compiled.load(), np.ones(_EVICTING_BYTES, np.uint8)
        arrays = [_ones(container) for container in sdfg.arguments]
        sizes = [*(array.nbytes for array in arrays), *(p.bytes for p in compiled.signature.packed)]
        buffers = [launcher.allocate(size) for size in sizes]
        addresses = [buffer.address for buffer in buffers]
        for address, array in zip(addresses, arrays, strict=False):
            launcher.copy_in(address, array)
        launcher.prepare(addresses, self._threads)
        times = []
        for _ in range(_TRIES):
            evicting.max()
            started = time.perf_counter()
            launcher.run(addresses, [symbol.hint for symbol in sdfg.symbols], self._threads)
            times.append(time.perf_counter() - started)
        return min(times)


def _alone(site: Site) -> SDFG:
    """The node as a program of its own, named alike wherever it occurs."""
    node = site.node
    names = {name: f"c{n}" for n, name in enumerate((*node.reads, *node.writes))}

    def argument(name: str) -> Container:
        given = Role.PARAMETER if name in site.constants else Role.INPUT
        role = Role.OUTPUT if name in node.writes else given
        return replace(site.sdfg.containers[name], name=names[name], role=role)

    containers = {new: argument(old) for old, new in names.items()}
    return SDFG("trial", site.sdfg.symbols, containers, (renamed(node, names),))


def _ones(container: Container) -> np.ndarray:
    return np.ones(hint(container.bytes) // container.dtype.bytes, container.dtype.numpy)
