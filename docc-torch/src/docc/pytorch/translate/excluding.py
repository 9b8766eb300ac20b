"""`exclude`: from names of modules to the layers that `quantize` leaves alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from docc.errors import OptionError
from docc.passes.layers import exclude_layers
from docc.pytorch.translate.host import Imported


def matching(patterns: Sequence[str], weights: Mapping[str, int], advice: str = "") -> set[int]:
    """The weights' numbers. A pattern names a module with all that it holds, or one weight."""
    chosen = set()
    for pattern in patterns:
        found = {
            number
            for name, number in weights.items()
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        }
        if not found:
            raise OptionError(
                f"exclude has {pattern!r}, but no module with weights is called so{advice}"
            )
        chosen |= found
    return chosen


def excluding(imported: Imported, arguments: Collection[int]) -> Imported:
    """The weights at these positions among the graph's arguments."""
    pairs = zip(imported.host.inputs, imported.sdfg.inputs, strict=True)
    names = [container.name for slot, container in pairs if slot.index in arguments]
    return replace(imported, sdfg=exclude_layers(imported.sdfg, names)) if names else imported
