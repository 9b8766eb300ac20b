"""`docc cache`."""

from __future__ import annotations

from argparse import Namespace

from docc.cli import Commands
from docc.errors import CacheError


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("cache", help="show or clear the cache of compiled models")
    parser.add_argument(
        "what",
        nargs="?",
        choices=("show", "clear"),
        default="show",
        help="clearing is safe while models run or compile (default: show)",
    )
    parser.set_defaults(action=_cache)


def _cache(arguments: Namespace) -> None:
    from docc.compiler import cache

    try:
        entries = cache.usage()
        size = sum(entry.bytes for entry in entries)
        if arguments.what == "clear":
            freed = max(0, size - cache.trim(0))
            print(f"freed {_megabytes(freed)} in {cache.cache_folder()}")
        else:
            limit = _megabytes(cache.size_limit())
            print(f"folder:  {cache.cache_folder()}")
            print(f"entries: {len(entries)}")
            print(f"size:    {_megabytes(size)} of at most {limit} (DOCC_CACHE_MB)")
    except OSError as error:
        reason = error.strerror or error
        raise CacheError(f"cannot {arguments.what} {cache.cache_folder()}: {reason}") from None


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"
