"""The folders on disk that hold built libraries. An entry appears whole or not at all."""

from __future__ import annotations

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import platformdirs
from filelock import FileLock

from docc.plugins.registry import registry

_CORE = ("codegen", "compiler", "gpu", "ops", "passes", "sdfg")


def cache_folder() -> Path:
    folder = Path(os.environ.get("DOCC_CACHE_DIR") or platformdirs.user_cache_dir("docc"))
    # The cache holds code that will be run, so nobody else may write to it.
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder.absolute()


def digest(*parts: str) -> str:
    """A key for these texts together with the code of docc and its plugins."""
    return hashlib.sha256("\0".join([_code_digest(), *parts]).encode()).hexdigest()[:32]


def cached(key: str, fill: Callable[[Path], None]) -> tuple[Path, bool]:
    """The entry's folder, and whether it was there already. If not, `fill` has written it."""
    entry = cache_folder() / key
    if entry.is_dir():
        return entry, True
    # Processes that want one entry wait for the first, instead of all building it.
    with FileLock(entry.with_suffix(".lock")):
        if entry.is_dir():
            return entry, True
        with tempfile.TemporaryDirectory(dir=entry.parent, prefix="building-") as temporary:
            draft = Path(temporary, key)
            draft.mkdir()
            fill(draft)
            draft.rename(entry)
    return entry, False


@cache
def _code_digest() -> str:
    roots = {Path(__file__).parents[1] / name for name in _CORE}
    for plugin in registry().manager.get_plugins():
        module = sys.modules[getattr(plugin, "__module__", None) or plugin.__name__]
        file = Path(module.__file__ or "")
        roots.add(file.parent if module.__package__ else file)
    files = [file for root in sorted(roots) for file in (root, *sorted(root.rglob("*")))]
    sources = (file.read_bytes() for file in files if file.suffix in (".py", ".c", ".h"))
    return hashlib.sha256(b"\0".join(sources)).hexdigest()
