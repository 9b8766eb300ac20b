"""Memory that a library's runtime has allocated."""

from __future__ import annotations

from docc.runtime import abi

ALIGNMENT = 64
"""Of every buffer that docc lays out: a cache line, and the widest vector."""


class Block:
    """Takes over the memory of a tensor that a library has made, and frees it with this object."""

    def __init__(self, tensor: abi.Tensor) -> None:
        self.address: int = tensor.data or 0
        self._release, self._owner = tensor.release, tensor.owner

    def __del__(self) -> None:
        self._release(self._owner)
