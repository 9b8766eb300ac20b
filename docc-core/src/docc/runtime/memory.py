"""Host memory for workspaces and packed weights."""

from __future__ import annotations

import numpy as np

ALIGNMENT = 64
"""Of every buffer that docc lays out: a cache line, and the widest vector."""


class Buffer:
    """Aligned bytes with no defined contents, freed with this object."""

    def __init__(self, size: int) -> None:
        # NumPy asks the kernel for huge pages when an array is large, which spares the TLB.
        self._array = np.empty(size + ALIGNMENT, np.uint8)
        self.size = size
        self.address = -(-self._array.ctypes.data // ALIGNMENT) * ALIGNMENT
