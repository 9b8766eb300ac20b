"""Shares the tiles of a matrix product among threads.

Tiles are numbered by batch, block of rows, band of columns, and row within the block, and each
thread starts on an equal run of that order. With one block, threads then split the bands and each
reads only its own weights; with many, they split the rows. A band is several panels wide, or
narrower if the team would otherwise have too few tiles to share.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from docc.codegen import loops
from docc.codegen.body import Body
from docc.sdfg.scalar import index
from docc.sdfg.symbolic import Size, ceil_div, hint, larger, smaller
from docc_target_openmp.writer import Writer

_SHORTEST_STRIP = 5
"""In tiles. A shorter part of a strip would spend its time waiting for the weights."""
_FEWEST_TILES = 6
"""For each thread, where narrower bands can give it so many."""


@dataclass(frozen=True)
class Strip:
    """The tiles from `first` to before `last` of one band, in the block that starts at `base`."""

    batch: Size
    panel: Size
    panels: Size
    base: Size
    first: Size
    last: Size
    tiles: Size


def balanced_block(tiles: Size, largest: int) -> int:
    """A block size that leaves no small block at the end."""
    if not isinstance(tiles, int):
        return largest
    return hint(ceil_div(tiles, ceil_div(tiles, largest)))


@contextmanager
def strips(
    writer: Writer, batches: Size, tiles: Size, block: int, panels: Size, widest: int, cycles: Size
) -> Iterator[Strip]:
    body, most = writer.body, batches * tiles * panels
    band, bands = _bands(writer, panels, widest, most)
    count, grain = batches * tiles * bands, min(block, hint(tiles)) or 1
    with writer.shares(count, cycles, grain, min(grain, _SHORTEST_STRIP), most) as (begin, end):
        cursor = body.variable(index(begin), "cursor")
        with body.repeat():
            with body.when(cursor >= index(end)):
                body.add(loops.Break())
            at = body.size(cursor, count, "at")
            batch, tile = writer.indices(at // bands, [batches, tiles])
            base = body.size(tile // block * block, tiles, "base")
            height = _count(body, smaller(block, tiles - base), block)
            within = body.size(at - (batch * tiles + base) * bands, block * panels, "within")
            panel = body.size(within // height * band, panels, "panel")
            taken = _count(body, smaller(band, panels - panel), widest)
            first = body.size(base + within % height, tiles, "first")
            last = body.size(smaller(base + height, first + end - at), tiles + 1, "last")
            yield Strip(batch, panel, taken, base, first, last, _count(body, last - first, block))
            body.assign(cursor, index(at + last - first))


def _bands(writer: Writer, panels: Size, widest: int, tiles: Size) -> tuple[Size, Size]:
    """How many panels a band has, and how many bands there are. `tiles` is over all panels."""
    if widest == 1:
        return 1, panels
    fair = tiles // (writer.threads * _FEWEST_TILES)
    fewest = ceil_div(panels, larger(smaller(fair, widest), 1))
    band = _count(writer.body, ceil_div(panels, fewest), widest)
    return band, _count(writer.body, ceil_div(panels, band), panels)


def _count(body: Body, value: Size, most: Size) -> Size:
    """Name an integer from 1 to `most`."""
    return 1 if most == 1 else body.size(value - 1, most, "extra") + 1
