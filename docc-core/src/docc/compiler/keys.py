"""Names for cache entries, which change with everything that could change their contents.

A key names the code that is on disk, but a process runs the code that it has loaded. After an
upgrade it runs a mixture, since it imports some modules late and reads headers at each build.
"""

from __future__ import annotations

import hashlib
import os
import platform
import sys
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from docc.plugins.registry import registry

_LARGEST_SOURCE = 1 << 20
"""In bytes. A larger file, such as a vendor's library, is known by its size and its time."""

_CORE = Path(__file__).parents[1]


def digest(*parts: str, modules: Iterable[str] = ()) -> str:
    """A key for these texts together with the system, and the code of docc and its plugins.

    `modules` adds the code of the packages that they belong to.
    """
    plugins = registry().manager.get_plugins()
    names = (getattr(x, "__module__", None) or x.__name__ for x in plugins)
    return _hash(repr((_installation(frozenset([*names, *modules])), parts)).encode())[:32]


def code_has_changed() -> bool:
    """Whether files differ from what the keys stand for. Nothing may be kept under those then."""
    return any(_stamps(root) != stamps for root, stamps in list(_hashed.items()))


class _Stamp(NamedTuple):
    inode: int
    size: int
    changed: int
    """In nanoseconds. Unlike the time of modification, no installer can set it back."""


_hashed: dict[Path, dict[str, _Stamp]] = {}
"""The files of each package, as they were when it was hashed."""


@cache
def _installation(modules: frozenset[str]) -> str:
    roots = {_CORE, *map(_package_of, modules)}
    # A library may need the C library that it was built with, and a pickle its Python.
    system = platform.machine(), platform.libc_ver(), sys.version_info[:2]
    return repr((system, sorted(map(_code_in, roots))))


def _package_of(module: str) -> Path:
    """The outermost package's folder, or the file of a module that is in none."""
    root = Path(getattr(sys.modules.get(module), "__file__", None) or os.devnull)
    while (root.parent / "__init__.py").exists() and root != root.parent:
        root = root.parent
    return root


@cache
def _code_in(root: Path) -> str:
    stamps = _hashed[root] = _stamps(root)
    replaced = root == _CORE and stamps != _CORE_AS_IMPORTED
    if replaced or any(stamp.changed > _STARTED for stamp in stamps.values()):
        # This process may have loaded older code, so it shares entries with no other.
        return os.urandom(16).hex()
    folder = root.parent if root.is_file() else root
    return _hash(repr([(name, _file_digest(folder / name)) for name in sorted(stamps)]).encode())


def _stamps(root: Path) -> dict[str, _Stamp]:
    files = {root.name: str(root)} if root.is_file() else {}
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__" and not name.startswith(".")]
        inside = os.path.relpath(folder, root)
        files |= {f"{inside}/{name}": f"{folder}/{name}" for name in names}
    return {name: _stamp(file) for name, file in files.items()}


def _stamp(file: str) -> _Stamp:
    try:
        facts = os.stat(file)
    except OSError:
        return _Stamp(0, 0, 0)
    return _Stamp(facts.st_ino, facts.st_size, facts.st_ctime_ns)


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


def _start_of_process() -> int:
    """In nanoseconds. Linux counts it in ticks since boot, rounded down."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19]) + 1
    except OSError:
        return time.time_ns()
    age = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns() - max(age, 0)


_STARTED = _start_of_process()
_CORE_AS_IMPORTED = _stamps(_CORE)
"""Shows an upgrade that has moved a folder or a link, and so touched no file."""
