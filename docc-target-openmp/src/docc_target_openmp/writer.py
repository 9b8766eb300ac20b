"""What every CPU kernel is written with: a function body, a share of the work, and scratch."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from docc.codegen.body import Body
from docc.codegen.loops import Break, Handle, Pointer, address_of, intrinsic
from docc.passes.implement import Planned
from docc.runtime.memory import ALIGNMENT
from docc.sdfg.dtypes import DType, boolean, float32, int64
from docc.sdfg.nodes import Field
from docc.sdfg.scalar import FALSE, TRUE, Expr, Memlet, all_of, const, op, select, within
from docc.sdfg.strides import unflatten
from docc.sdfg.symbolic import Size, hint, round_up, volume
from docc_target_openmp.isa.cpu import Cpu

TEAM = Handle("team", "docc_team *")

StoreCallback = Callable[[Sequence[Size], Expr], None]
"""Takes the indices and the value of one element of a result, and writes its epilogue."""

_WORTH_SHARING = 2000
"""In cycles. Less work is done by one thread sooner than several could meet at a barrier."""
_WORTH_BALANCING = 20_000
"""Less work than this is cut into equal parts, and no thread helps another."""
_WORTH_SHARING_A_MAP = 16_000
"""Where sizes vary. Small maps come in runs, which one thread does with no barriers between."""
_GAP = 4096
"""Unused bytes before a thread's scratch, or a neighbour's prefetcher takes its first lines."""


class Writer:
    def __init__(self, body: Body, cpu: Cpu, is_map: bool = False) -> None:
        self.body, self.cpu = body, cpu
        self._least_cycles = _WORTH_SHARING_A_MAP if is_map else _WORTH_SHARING
        self.scratch_bytes: Size = 0
        self.is_shared: Expr = FALSE
        """For which sizes the kernel needs the team. For others, one thread is a team alone."""
        self.shared_cycles: Size = 0

    def scratch(self, dtype: DType, count: Size, name: str, is_common: Expr = FALSE) -> Pointer:
        """Memory of this thread's own, for what is too large or too variable for the stack.

        What `is_common` is the same for all threads. They `wait` before they read another's part.
        """
        start = _GAP if self.scratch_bytes == 0 else self.scratch_bytes
        self.scratch_bytes = start + round_up(count * dtype.bytes, ALIGNMENT)
        return self.body.pointer(intrinsic("docc_scratch", TEAM, is_common, start), dtype, name)

    @property
    def threads(self) -> Size:
        """How many run this kernel."""
        return self.body.size(intrinsic("docc_others", TEAM, dtype=int64), 1 << 20, "others") + 1

    def wait(self) -> None:
        self.body.call("docc_wait", TEAM)

    def lanes(self, most: int, count: Size) -> AbstractContextManager[Size]:
        """The vector loop of an epilogue. Its length is `count`, which is at `most` so much."""
        is_even = count % (2 * self.cpu.lanes(float32)) == 0
        return self.body.loop(most, "paired" if is_even else "simd", "lane", stop=count)

    def zeros(self, dtype: DType, count: int) -> Pointer:
        zeros = self.scratch(dtype, count, "zeros")
        with self.body.loop(count, "simd") as i:
            self.body.store(zeros.at(i), const(0, dtype))
        return zeros

    def list_address(self, entry: Memlet, image: Field, at: Sequence[Size], zeros: Pointer) -> None:
        """Note where an element of [n, *pixels, c] lies. A pixel in the padding gets `zeros`."""
        inside = all_of(map(within, at[1:-1], image.shape[1:-1]))
        self.body.store(entry, either(inside, address_of(image.at(*at)), zeros))

    @contextmanager
    def shares(
        self, count: Size, cycles: Size, grain: int = 1, least: int = 1, most: Size | None = None
    ) -> Iterator[tuple[Size, Size]]:
        """Each range of `count` items that falls to this thread. All take about `cycles`.

        Ranges are best cut at multiples of `grain`, and best have `least` items or more.
        A count that the kernel itself computes needs the bound `most`. A single item falls to
        every thread, unless an earlier loop was shared.
        """
        body, most = self.body, count if most is None else most

        def ends(name: str, *arguments: Size) -> tuple[Size, Size]:
            first, last = (
                body.size(
                    intrinsic(name.format(end), TEAM, *arguments, dtype=int64), count + 1, end
                )
                for end in ("first", "last")
            )
            return first, last

        is_small = count == 1 or (isinstance(cycles, int) and cycles < _WORTH_SHARING)
        if is_small and self.is_shared is FALSE:
            yield 0, count
            return
        worth = TRUE if isinstance(cycles, int) else op("le", self._least_cycles, cycles)
        self.is_shared |= worth & op("lt", 1, most)
        self.shared_cycles = self.shared_cycles + cycles
        if isinstance(cycles, int) and cycles < _WORTH_BALANCING:
            yield ends("docc_{}", count)
            return
        least = max(least, _WORTH_SHARING * hint(most) // max(hint(cycles), 1))
        with body.repeat():
            with body.when(~intrinsic("docc_claim", TEAM, count, grain, least, dtype=boolean)):
                body.add(Break())
            yield ends("docc_{}_claimed")

    @contextmanager
    def shared_loops(self, shape: Sequence[Size], cycles: Size) -> Iterator[tuple[Size, ...]]:
        """This thread's part of a nest of loops."""
        with (
            self.shares(volume(shape), cycles) as (first, last),
            self.body.loop(volume(shape), "rolled", "item", start=first, stop=last) as item,
        ):
            yield self.indices(item, shape)

    def indices(self, position: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
        parts = zip(unflatten(position, shape), shape, strict=True)
        return tuple(self.body.size(index, extent, "i") for index, extent in parts)


def either(condition: Expr, first: Pointer, second: Pointer) -> Expr:
    """The address of `first` if the condition holds, and else of `second`, as an int64."""
    return select(condition, *(intrinsic("docc_address", x, dtype=int64) for x in (first, second)))


class CpuOperation(Planned):
    """A planned operation that writes its own kernel."""

    @abstractmethod
    def write(self, writer: Writer, operands: Sequence[Field], store: StoreCallback) -> None:
        """Compute each element of the result once, and hand it to `store`."""
