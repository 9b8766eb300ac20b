"""What has been built, kept on disk for later processes.

An entry is a folder, which appears whole or not at all. Callers get its files in memory, after
their checksum has been verified. So nothing that happens to the disk afterwards can harm them, and
any entry may be removed at any time.

    KEY/                the files, and `checksum`, which lists them
    KEY.lock            held while the entry is written or removed
    KEY.draft-*/        an entry in the making. Without the lock it is left over from a kill.
"""

from __future__ import annotations

import hashlib
import logging
import os
import re
import shutil
import stat
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from docc.compiler.keys import code_has_changed
from docc.errors import CacheError, DoccPerformanceWarning, OptionError

if TYPE_CHECKING:
    from filelock import BaseFileLock

Files = Mapping[str, bytes]

_CHECKSUM = "checksum"
_KEY = re.compile(r"([a-z]+-)?[0-9a-f]{32}(-\d+)?")
"""A digest, to which a caller may add a word and a number. Other names are never touched."""
_DEFAULT_MEGABYTES = 1000

_allowance: dict[Path, int] = {}
"""How many bytes this process may add before it measures the cache again."""


@dataclass(frozen=True)
class Usage:
    """The disk space of one entry."""

    key: str
    bytes: int
    last_used: float


def cache_folder() -> Path:
    """Each user has a folder of their own, so `DOCC_CACHE_DIR` may be one that they share."""
    base = os.environ.get("DOCC_CACHE_DIR") or platformdirs.user_cache_dir("docc")
    return Path(os.path.expanduser(base), f"user-{os.geteuid()}").absolute()


def size_limit() -> int:
    """In bytes."""
    text = os.environ.get("DOCC_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"[0-9]{1,12}", text):
        raise OptionError(f"DOCC_CACHE_MB must be a whole number of megabytes, but is {text!r}")
    return int(text) * 10**6


def lookup(key: str) -> Files | None:
    """The entry's files, unless it is missing or damaged."""
    entry = cache_folder() / key
    try:
        _secure(entry.parent)
        listing = _read_own(entry / _CHECKSUM)
        files = {name: _read_own(entry / name) for name in _names_in(listing)}
    except (OSError, ValueError):
        return None
    if listing != _listing(key, files):
        logging.getLogger("docc").info("%s is damaged, and will be built again", entry)
        return None
    with suppress(OSError):  # A read-only cache still serves.
        os.utime(entry)
    return files


def cached(key: str, fill: Callable[[Path], None]) -> tuple[Files, bool]:
    """The entry's files, and whether it was there. If not, `fill` has written them to a folder."""
    assert _KEY.fullmatch(key), key
    if (files := lookup(key)) is not None:
        return files, True
    try:
        return _store(key, fill)
    except OSError as error:
        trouble = f"docc cannot write to its cache in {cache_folder()}: {error.strerror or error}"
    try:
        with tempfile.TemporaryDirectory(prefix="docc-") as temporary:
            files = _filled(Path(temporary), fill)
    except OSError as error:
        raise CacheError(
            f"{trouble}. A build in a temporary folder failed too: {error}. "
            "Make room, or set DOCC_CACHE_DIR to a folder that you can write to."
        ) from error
    message = f"{trouble}. It compiles anew each time, until DOCC_CACHE_DIR names another place."
    warnings.warn(message, DoccPerformanceWarning, stacklevel=1)
    return files, False


def usage() -> list[Usage]:
    """Of every entry, from the least recently used to the most."""
    found = []
    for name in filter(_KEY.fullmatch, _contents()):
        entry = cache_folder() / name
        with suppress(OSError), os.scandir(entry) as files:  # Another process may be removing it.
            size = sum(_on_disk(file.stat(follow_symlinks=False)) for file in files)
            found.append(Usage(name, size + _on_disk(facts := entry.stat()), facts.st_mtime))
    return sorted(found, key=lambda entry: entry.last_used)


def trim(limit: int) -> int:
    """Remove what kills have left over, and old entries until the rest fit. Give their size."""
    for key in {name.partition(".")[0] for name in _contents() if "." in name}:
        if _KEY.fullmatch(key):
            _remove(key, entry_too=False)
    entries = usage()
    total = sum(entry.bytes for entry in entries)
    for entry in entries:
        if total > limit and _remove(entry.key, entry_too=True):
            total -= entry.bytes
    return total


# Reading


def _secure(folder: Path) -> None:
    """The cache holds code that will be run, so nobody else may write to it."""
    facts = folder.lstat()
    if facts.st_uid != os.geteuid() or not stat.S_ISDIR(facts.st_mode):
        raise PermissionError("it is not a folder that this user owns")
    if facts.st_mode & 0o077:
        folder.chmod(stat.S_IMODE(facts.st_mode) & 0o700)


def _read_own(path: Path) -> bytes:
    """Refuses what somebody else has put there while the folder was open to them."""
    wary = os.O_NOFOLLOW | os.O_NONBLOCK
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | wary)) as file:
        facts = os.fstat(file.fileno())
        if facts.st_uid != os.geteuid() or facts.st_mode & 0o022:
            raise PermissionError(f"others could have written {path}")
        return file.read()


def _listing(key: str, files: Files) -> bytes:
    """A line for each file, and a last one that binds those to the key."""
    lines = [f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files)]
    return "".join([*lines, hashlib.sha256("".join([key, *lines]).encode()).hexdigest()]).encode()


def _names_in(listing: bytes) -> list[str]:
    return re.findall(r"  ([^/\n]+)\n", listing.decode())


def _contents() -> list[str]:
    try:
        _secure(cache_folder())
        return os.listdir(cache_folder())
    except FileNotFoundError:
        return []


def _on_disk(facts: os.stat_result) -> int:
    return max(facts.st_size, facts.st_blocks * 512)


# Writing


def _store(key: str, fill: Callable[[Path], None]) -> tuple[Files, bool]:
    folder, limit = cache_folder(), size_limit()
    for level in (folder.parent, folder):
        level.mkdir(mode=0o700, parents=True, exist_ok=True)
    _secure(folder)
    # Processes that want one entry wait for the first, instead of all building it.
    with _lock(key):
        try:
            if (files := lookup(key)) is not None:
                return files, True
            draft = Path(tempfile.mkdtemp(prefix=f"{key}.draft-", dir=folder))
            files = _filled(draft, fill)
            if code_has_changed():
                return files, False
            (draft / _CHECKSUM).write_bytes(_listing(key, files))
            for file in draft.iterdir():
                file.chmod(0o600)
            size = sum(_on_disk(path.stat()) for path in (draft, *draft.iterdir()))
            _delete(folder / key)
            draft.rename(folder / key)
        finally:
            _clean_up(key)
    _allowance[folder] = _allowance.get(folder, 0) - size
    if _allowance[folder] < 0:
        # Measuring thousands of entries takes a while, so it makes room for more than one.
        slack = limit // 20
        with suppress(OSError):
            trim(limit - slack)
        _allowance[folder] = slack
    return files, False


def _filled(folder: Path, fill: Callable[[Path], None]) -> Files:
    fill(folder)
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def _lock(key: str, wait: bool = True) -> BaseFileLock:
    """The system releases it when its holder dies."""
    from filelock import FileLock  # The import takes longer than a cache hit does.

    return FileLock(cache_folder() / f"{key}.lock", timeout=-1 if wait else 0, mode=0o600)


def _remove(key: str, entry_too: bool) -> bool:
    """False if somebody is at work on this key."""
    with suppress(TimeoutError), _lock(key, wait=False):
        if entry_too:
            _delete(cache_folder() / key)
        _clean_up(key)
        return True
    return False


def _clean_up(key: str) -> None:
    """For the holder of the lock. filelock lets those who wait for it start over on a new file."""
    for path in (*cache_folder().glob(f"{key}.draft-*"), cache_folder() / f"{key}.lock"):
        with suppress(OSError):
            _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
