"""Builds a model's libraries, one for each target, and the manifest that lists them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from docc.compiler import Compiled, Options, compile_model
from docc.errors import OptionError
from docc.model import Model
from docc.model.description import describe
from docc.plugins import Target
from docc.runtime.manifest import Bundle, crc_of


def compile_bundle(
    model: Model, targets: Sequence[Target], options: Options | None = None
) -> tuple[Bundle, list[Compiled]]:
    """Loaders prefer the earlier of two targets for one device."""
    if not targets:
        raise OptionError("an export needs at least one target")
    description = describe(model)
    listed, contents, builds = [], {}, []
    uses: Counter[str] = Counter()
    for target in targets:
        builds.append(compile_model(model, target, options, description))
        stem = re.sub(r"[^A-Za-z0-9_-]", "_", target.name)
        uses[stem] += 1
        file = f"{stem}.so" if uses[stem] == 1 else f"{stem}.{uses[stem]}.so"
        contents[file] = builds[-1].library
        listed.append(
            {
                "file": file,
                "device": "cpu" if target.device == "cpu" else target.name,
                "target": target.name,
                "built_for": target.describe(),
                "crc32": crc_of(contents[file]),
            }
        )
    # A reader of version 1 knows no state, and would lose it.
    manifest = {"format_version": 2 if model.state else 1, "libraries": listed, **description}
    return Bundle(model.name, manifest, contents), builds
