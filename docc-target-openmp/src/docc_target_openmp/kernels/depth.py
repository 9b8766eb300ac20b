"""How the depth of a product is cut into chunks, whose weights stay in cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from docc.sdfg.nodes import Shape
from docc.sdfg.symbolic import Size, ceil_div, larger, round_up, smaller, volume
from docc_target_openmp.isa.microkernel import Tile
from docc_target_openmp.writer import Writer


def deepest_chunk(tile: Tile) -> int:
    """Each chunk costs a call, and adding its sums to the earlier ones. At half this depth, that
    takes 3% of a transformer's time. Deeper chunks gain nothing more, and floats lose accuracy."""
    return 512 if tile.dtype.is_float else 1024


@dataclass(frozen=True)
class Depth:
    """The depth as `runs` contiguous stretches of `run` elements each.

    A chunk is a piece of a long run, or `segments` short runs that lie `gap` apart.
    """

    runs: Size
    run: Size
    segments: Size
    gap: Size
    deepest: int

    @staticmethod
    def of(shape: Shape, strides: Sequence[Size | None], deepest: int) -> Depth:
        axes = [(n, step) for n, step in zip(shape, strides, strict=True) if n != 1]
        run: Size = 1
        while axes and axes[-1][1] == run:
            run = run * axes.pop()[0]
        runs = volume(extent for extent, _ in axes)
        if axes and isinstance(run, int) and run < deepest // 2:
            segments, gap = axes[-1]
            if gap is not None:
                return Depth(runs, run, segments, gap, deepest)
        return Depth(runs, run, 1, 0, deepest)

    @property
    def total(self) -> Size:
        return self.runs * self.run

    @property
    def pieces(self) -> Size:
        # A run of no elements still needs one call, which writes the zeros.
        return larger(ceil_div(self.run, self.deepest), 1)

    @property
    def chunks(self) -> Size:
        return self.runs // self.segments * self.pieces

    def longest_chunk(self, step: int) -> Size:
        """A bound, for memory that must be set aside before the sizes are known."""
        piece = ceil_div(self.run, self.pieces) if isinstance(self.run, int) else self.deepest
        return self.segments * round_up(piece, step)

    def bounds(self, writer: Writer, chunk: Size, step: int) -> tuple[Size, Size]:
        """Where in the depth a chunk starts, and the length of each of its segments."""
        group, piece = writer.indices(chunk, [self.runs // self.segments, self.pieces])
        longest = round_up(ceil_div(self.run, self.pieces), step)
        length = (
            longest
            if self.run == longest * self.pieces
            else smaller(longest, self.run - piece * longest)
        )
        start = group * self.segments * self.run + piece * longest
        return writer.body.size(start, self.total + 1, "depth"), length
