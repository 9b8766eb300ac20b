"""Loads shared libraries from memory, which needs no writable folder and which nobody can alter."""

from __future__ import annotations

import ctypes
import hashlib
import os

from docc.errors import TargetError

_loaded: dict[bytes, ctypes.CDLL] = {}
"""By the hash of their content. A library is never unloaded, since its threads may outlive it."""


def load_library(content: bytes, label: str) -> ctypes.CDLL:
    """`label` names it in errors."""
    key = hashlib.sha256(content).digest()
    return _loaded.get(key) or _loaded.setdefault(key, _load(content, label))


def _load(content: bytes, label: str) -> ctypes.CDLL:
    # Some builds of Python lack os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"docc", 1)
    if descriptor < 0:
        raise TargetError(f"cannot load {label}: {os.strerror(ctypes.get_errno())}")
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        # dlopen gives the old library for a path that it has seen, and descriptors are reused.
        bits = f"{os.fstat(descriptor).st_ino:b}"
        path = f"/proc/self/fd/{bits.replace('0', '/').replace('1', './')}{descriptor}"
        try:
            return ctypes.CDLL(path)
        except OSError as error:
            reason = str(error).removeprefix(f"{path}: ")
            raise TargetError(
                f"cannot load {label}. It is for another family of CPUs, or needs a library that "
                f"this machine lacks: {reason}"
            ) from None
