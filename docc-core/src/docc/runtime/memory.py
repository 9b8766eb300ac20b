"""Host memory for workspaces and packed weights."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable

import numpy as np

from docc.errors import OutOfMemoryError

ALIGNMENT = 64
"""Of every buffer that docc lays out: a cache line, and the widest vector."""

PATIENCE = 1000
"""For how many calls in a row a workspace is kept that is over twice as large as they need."""


class Buffer:
    """Aligned bytes with no defined contents, freed with this object."""

    def __init__(self, size: int) -> None:
        try:
            # NumPy asks the kernel for huge pages when an array is large, which spares the TLB.
            self._array = np.empty(size + ALIGNMENT, np.uint8)
        except (MemoryError, ValueError):  # The latter is for sizes beyond any address space.
            raise OutOfMemoryError(f"cannot allocate {size} bytes on cpu") from None
        self.size = size
        self.address = -(-self._array.ctypes.data // ALIGNMENT) * ALIGNMENT


class Workspaces:
    """Keeps a program's workspaces between calls, one for each CPU at most. It needs no lock."""

    def __init__(self) -> None:
        self._idle: deque[Buffer] = deque(maxlen=os.cpu_count() or 1)
        self._oversized = 0

    def take(self, size: int, allocate: Callable[[int], Buffer]) -> Buffer:
        try:
            idle = self._idle.pop()
        except IndexError:
            return allocate(size)
        self._oversized = self._oversized + 1 if idle.size > 2 * size else 0
        if idle.size >= size and self._oversized <= PATIENCE:
            return idle
        # Sizes that creep up, as a key-value cache does, should not allocate on every call.
        spare = size // 8 if idle.size < size < 2 * idle.size else 0
        del idle
        self.release()
        return allocate(size + spare)

    def give_back(self, workspace: Buffer) -> None:
        self._idle.append(workspace)

    def release(self) -> None:
        """Free those that are not in use."""
        self._idle.clear()
        self._oversized = 0
