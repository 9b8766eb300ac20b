"""Names for cache entries, which change with everything that could change their contents."""

from __future__ import annotations

import hashlib
import os
import platform
import sys
from functools import cache
from pathlib import Path

from docc.plugins.registry import registry

_LARGEST_SOURCE = 1 << 20
"""In bytes. A larger file, such as a vendor's library, is known by its size and its time."""


def digest(*parts: str) -> str:
    """A key for these texts together with the system, and the code of docc and its plugins."""
    plugins = registry().manager.get_plugins()
    modules = frozenset(getattr(x, "__module__", None) or x.__name__ for x in plugins)
    return _hash(repr((_installation(modules), parts)).encode())[:32]


@cache
def _installation(modules: frozenset[str]) -> str:
    roots = {Path(__file__).parents[1], *map(_package_of, modules)}
    # A library may need the C library that it was built with, and a pickle its Python.
    system = platform.machine(), platform.libc_ver(), sys.version_info[:2]
    return repr((system, sorted(map(_code_in, roots))))


def _package_of(module: str) -> Path:
    """The outermost package's folder, or the file of a module that is in none."""
    root = Path(getattr(sys.modules.get(module), "__file__", None) or os.devnull)
    while (root.parent / "__init__.py").exists() and root != root.parent:
        root = root.parent
    return root


def _code_in(root: Path) -> str:
    files = {root.name: _file_digest(root)} if root.is_file() else {}
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__" and not name.startswith(".")]
        inside = Path(folder).relative_to(root)
        files |= {str(inside / name): _file_digest(Path(folder, name)) for name in names}
    return _hash(repr(sorted(files.items())).encode())


def _file_digest(file: Path) -> str:
    try:
        facts = file.stat()
        if facts.st_size > _LARGEST_SOURCE:
            return repr((facts.st_size, facts.st_mtime_ns))
        return _hash(file.read_bytes())
    except OSError as error:  # Such as a link to nowhere, which editors leave.
        return str(error.errno)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
