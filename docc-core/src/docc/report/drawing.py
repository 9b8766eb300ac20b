"""Where things go in the page's two pictures."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from docc.report.records import Array, GraphRecord, Kernel

BOX, PITCH = 44, 70
"""In pixels: the height of a node, and from the top of one to the next."""
_LANE, _WIDEST_GUTTER, _BEND = 12, 150, 6
_DEEPEST = 8


@dataclass(frozen=True)
class Span:
    """Steps that follow one another inside one module."""

    path: tuple[str, ...]
    start: float
    seconds: float


def module_spans(kernels: Sequence[Kernel]) -> list[list[Span]]:
    """The rows of a flame chart, from the outermost modules inwards."""
    starts = itertools.accumulate((kernel.seconds for kernel in kernels), initial=0.0)
    steps = [
        Span(tuple(filter(None, k.module.split("."))), start, k.seconds)
        for k, start in zip(kernels, starts, strict=False)
    ]

    def row(depth: int) -> Iterator[Span]:
        for path, run in itertools.groupby(steps, lambda step: step.path[:depth]):
            inside = list(run)
            if len(path) == depth:
                yield Span(path, inside[0].start, sum(step.seconds for step in inside))

    return [spans for depth in range(1, _DEEPEST + 1) if (spans := list(row(depth)))]


@dataclass(frozen=True)
class Row:
    """A node of the drawing: a kernel with its number, or else an input or an output."""

    reads: Sequence[Array]
    writes: Sequence[Array]
    kernel: Kernel | None = None
    number: int = 0


@dataclass(frozen=True)
class Edge:
    source: int
    target: int
    path: str
    """In the notation of SVG."""


@dataclass(frozen=True)
class Drawing:
    """The nodes lie in one column, in the order in which they run.

    An edge to the next node goes straight down. Any other takes a lane of the gutter on the left.
    """

    rows: list[Row]
    edges: list[Edge]
    gutter: int


def draw(graph: GraphRecord) -> Drawing:
    rows = list(_rows(graph))
    writers: dict[str, list[int]] = defaultdict(list)
    links: dict[tuple[int, int], None] = {}
    for at, row in enumerate(rows):
        links |= {(source, at): None for array in row.reads for source in writers[array.name]}
        for array in row.writes:
            writers[array.name].append(at)

    lanes = _lanes({source: target for source, target in links if target > source + 1})
    count = max(lanes.values(), default=0) + 1
    spacing = min(_LANE, _WIDEST_GUTTER / count)
    gutter = round(spacing * count) + 14

    def path(source: int, target: int) -> str:
        top, bottom = source * PITCH + BOX, target * PITCH
        if target == source + 1:
            return f"M{gutter + 22} {top}V{bottom}"
        x, leaves, arrives = round(gutter - 20 - lanes[source] * spacing), top - 13, bottom + 13
        out = f"M{gutter} {leaves}H{x + _BEND}Q{x} {leaves} {x} {leaves + _BEND}"
        return f"{out}V{arrives - _BEND}Q{x} {arrives} {x + _BEND} {arrives}H{gutter}"

    return Drawing(rows, [Edge(*link, path(*link)) for link in links], gutter)


def _rows(graph: GraphRecord) -> Iterator[Row]:
    """An input comes just before its first reader, and an output just after its last writer."""
    unseen = set(graph.inputs)
    last = {array: n for n, kernel in enumerate(graph.kernels) for array in kernel.writes}
    for number, kernel in enumerate(graph.kernels):
        yield from (Row((), [array]) for array in dict.fromkeys(kernel.reads) if array in unseen)
        unseen.difference_update(kernel.reads)
        yield Row(kernel.reads, kernel.writes, kernel, number)
        yield from (Row([array], ()) for array in graph.outputs if last.get(array) == number)


def _lanes(ends: dict[int, int]) -> dict[int, int]:
    """A lane for the edges from each row, given their last target. Short ones keep inside."""
    lanes: dict[int, int] = {}
    for source in sorted(ends, key=lambda source: ends[source] - source):
        taken = {n for other, n in lanes.items() if other < ends[source] and source < ends[other]}
        lanes[source] = next(lane for lane in itertools.count() if lane not in taken)
    return lanes
