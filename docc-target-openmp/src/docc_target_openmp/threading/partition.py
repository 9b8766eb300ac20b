"""Shares the tiles of a matrix product among threads.

Tiles are numbered by batch, block of rows, panel of columns, and row within the block, and each
thread starts on an equal run of that order. With one block, threads then split the panels and each
reads only its own weights; with many, they split the rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from docc.codegen import loops
from docc.sdfg.scalar import index
from docc.sdfg.symbolic import Size, ceil_div, hint, smaller
from docc_target_openmp.writer import Writer

_SHORTEST_STRIP = 5
"""In tiles. A shorter part of a strip would spend its time waiting for the weights."""


@dataclass(frozen=True)
class Strip:
    """The tiles from `first` to before `last` of one panel, in the block that starts at `base`."""

    batch: Size
    panel: Size
    base: Size
    first: Size
    last: Size


def balanced_block(tiles: Size, largest: int) -> int:
    """A block size that leaves no small block at the end."""
    if not isinstance(tiles, int):
        return largest
    return hint(ceil_div(tiles, ceil_div(tiles, largest)))


@contextmanager
def strips(
    writer: Writer, batches: Size, tiles: Size, block: int, panels: Size, cycles: Size
) -> Iterator[Strip]:
    body, count = writer.body, batches * tiles * panels
    grain = min(block, hint(tiles)) or 1
    with writer.shares(count, cycles, grain, min(grain, _SHORTEST_STRIP)) as (begin, end):
        cursor = body.variable(index(begin), "cursor")
        with body.repeat():
            with body.when(cursor >= index(end)):
                body.add(loops.Break())
            at = body.size(cursor, count, "at")
            batch, tile = writer.indices(at // panels, [batches, tiles])
            base = body.size(tile // block * block, tiles, "base")
            height = body.size(smaller(block, tiles - base) - 1, block, "extra") + 1
            within = body.size(at - (batch * tiles + base) * panels, block * panels, "within")
            panel = body.size(within // height, panels, "panel")
            first = body.size(base + within % height, tiles, "first")
            last = body.size(smaller(base + height, first + end - at), tiles + 1, "last")
            yield Strip(batch, panel, base, first, last)
            body.assign(cursor, index(at + last - first))
