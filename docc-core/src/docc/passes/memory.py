"""Place the transients in one workspace, so that those never live together share bytes.

    a = f(x); b = g(a); c = h(b); y = k(c)          a and c at offset 0, b after them

The largest are placed first, each in the lowest gap that its lifetime leaves. Sizes that are not
multiples of one another, such as `64 * n` and `n * n`, cannot be compared, and get separate areas.

Better than a gap is the middle of a larger transient. Each half of a team of threads writes its own
half of both, so no cache line has to come from another die only to be overwritten.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from docc.runtime.memory import ALIGNMENT
from docc.sdfg.measured import upper_bound
from docc.sdfg.nodes import SDFG, MemoryPlan, Role
from docc.sdfg.symbolic import Size, larger, round_up, terms

_MIDDLES = 8
"""How many are tried. Few large transients live at once."""


def plan_memory(sdfg: SDFG) -> SDFG:
    return replace(sdfg, memory=_plan(sdfg), packers=tuple(map(plan_memory, sdfg.packers)))


def _plan(sdfg: SDFG) -> MemoryPlan:
    lives = _lifetimes(sdfg)
    areas: dict[Size, dict[str, int]] = defaultdict(dict)
    for container in sdfg.having(Role.TRANSIENT):
        if container.reuses:
            continue
        size = round_up(larger(upper_bound(container.bytes), 0), ALIGNMENT)
        count = math.gcd(*terms(size).values()) or 1
        areas[size // count][container.name] = count
    offsets: dict[str, Size] = {}
    tops: list[Size] = [0] * (len(sdfg.body) + len(sdfg.undo))
    base: Size = 0
    for unit, counts in areas.items():
        ends: dict[int, int] = defaultdict(int)
        for name, start in _starts(counts, lives).items():
            offsets[name] = base + start * unit
            for position in lives[name]:
                ends[position] = max(ends[position], start + counts[name])
        in_bytes = {end: base + end * unit for end in set(ends.values())}
        for position, end in ends.items():
            tops[position] = in_bytes[end]
        base = in_bytes[max(in_bytes)]
    return MemoryPlan(offsets, tops)


def _lifetimes(sdfg: SDFG) -> dict[str, range]:
    lives: dict[str, range] = {}
    for position, node in enumerate((*sdfg.body, *sdfg.undo)):
        for name in (*node.reads, *node.writes):
            lives[name] = range(lives[name].start if name in lives else position, position + 1)
    return lives


def _starts(sizes: dict[str, int], lives: dict[str, range]) -> dict[str, int]:
    starts: dict[str, int] = {}
    middles: list[int] = []
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        size, spans = sizes[name], {span for position in lives[name] for span in taken[position]}
        centred = ((middle - size // 2) // ALIGNMENT * ALIGNMENT for middle in middles)
        free = (x for x in centred if all(high <= x or x + size <= low for low, high in spans))
        if (start := next(free, None)) is None:
            start = _lowest_gap(size, spans)
            middles = [*middles, start + size // 2][:_MIDDLES]
        starts[name] = start
        for position in lives[name]:
            taken[position].append((start, start + size))
    return starts


def _lowest_gap(size: int, spans: set[tuple[int, int]]) -> int:
    start = 0
    for low, high in sorted(spans):
        if low >= start + size:
            break
        start = max(start, high)
    return start
