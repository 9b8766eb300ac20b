"""Place the transients in one workspace, so that those never live together share bytes.

    a = f(x); b = g(a); c = h(b); y = k(c)          a and c at offset 0, b after them

The largest are placed first, each in the lowest gap that its lifetime leaves. Sizes that are not
multiples of one another, such as `64 * n` and `n * n`, cannot be compared, and get separate areas.
"""

from __future__ import annotations

import math
from collections import defaultdict

from docc.runtime.memory import ALIGNMENT
from docc.sdfg.nodes import SDFG, Role
from docc.sdfg.symbolic import Size, larger, round_up, terms


def plan_memory(sdfg: SDFG) -> tuple[dict[str, Size], Size]:
    """The offset of each transient, and the size of the whole, in bytes."""
    lives = _lifetimes(sdfg)
    areas: dict[Size, dict[str, int]] = defaultdict(dict)
    for container in sdfg.having(Role.TRANSIENT):
        size = round_up(larger(container.bytes, 0), ALIGNMENT)
        count = math.gcd(*terms(size).values()) or 1
        areas[size // count][container.name] = count
    offsets: dict[str, Size] = {}
    top: Size = 0
    for unit, counts in areas.items():
        starts = _first_fit(counts, lives)
        offsets.update((name, top + start * unit) for name, start in starts.items())
        top = top + max(starts[name] + counts[name] for name in counts) * unit
    return offsets, top


def _lifetimes(sdfg: SDFG) -> dict[str, range]:
    lives: dict[str, range] = {}
    for position, node in enumerate(sdfg.body):
        for name in (*node.reads, *node.writes):
            lives[name] = range(lives[name].start if name in lives else position, position + 1)
    return lives


def _first_fit(sizes: dict[str, int], lives: dict[str, range]) -> dict[str, int]:
    starts: dict[str, int] = {}
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        start = 0
        for low, high in sorted({span for position in lives[name] for span in taken[position]}):
            if low >= start + sizes[name]:
                break
            start = max(start, high)
        starts[name] = start
        for position in lives[name]:
            taken[position].append((start, start + sizes[name]))
    return starts
