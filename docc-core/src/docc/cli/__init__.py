"""The `docc` command. Each module here is one family of subcommands, and has `add_commands`.

A machine that only serves lacks the compiler's dependencies, so a command imports those as it runs.
"""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import TypeAlias

from docc.errors import DoccError

__all__ = ["main"]

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def main(arguments: Sequence[str] | None = None) -> int:
    """A subcommand sets `action`: a function of the parsed arguments, which may give a status."""
    parser = argparse.ArgumentParser(prog="docc", description="Compile, inspect and run models.")
    parser.add_argument("--version", action="version", version=f"docc {version('docc-core')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for family in pkgutil.iter_modules(__path__):
        if not family.name.startswith("_"):
            importlib.import_module(f"{__name__}.{family.name}").add_commands(commands)
    parsed, rest = parser.parse_known_args(arguments)
    # argparse ends a list of positional arguments at the first option.
    if "inputs" in parsed and not any(word.startswith("-") for word in rest):
        parsed.inputs = [*parsed.inputs, *rest]
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return parsed.action(parsed) or 0
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would complain once more at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (DoccError, OSError) as error:
        print(f"docc: error: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(f"docc: error: {error}. This command needs docc-core[compiler].", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
