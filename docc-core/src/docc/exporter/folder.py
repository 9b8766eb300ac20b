"""Writes an export, and touches no file that is not part of one."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash

from docc.compiler.linking import HEADERS
from docc.errors import FormatError
from docc.runtime.manifest import MANIFEST, WEIGHTS, Bundle
from docc.runtime.tensors import Array

_HEADERS = ("include/docc.h", "include/docc.hpp")
_DRAFT = ".docc-export-"
_PIECE = 1 << 20


def check_destination(path: str | os.PathLike[str]) -> set[str]:
    """Refuse a path that holds anything but an export. Give the files that a new one replaces."""
    folder = Path(path)
    try:
        if not folder.exists() or all(x.name.startswith(_DRAFT) for x in folder.iterdir()):
            return set()
        # Not `read_manifest`: an export of any version may be replaced.
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if {"format_version", "model_id"} <= manifest.keys():
            libraries = {library["file"] for library in manifest["libraries"]}
            # Whatever a manifest says, only libraries in its own folder are ever removed.
            own = {name for name in libraries if re.fullmatch(r"[\w.-]+\.so", name)}
            return {MANIFEST, WEIGHTS, *_HEADERS, *own}
    except (OSError, ValueError, AttributeError, KeyError, TypeError):
        pass
    raise FormatError(
        f"{folder} exists, and is neither empty nor an exported model. Remove it or choose another."
    )


def write_folder(path: str | os.PathLike[str], bundle: Bundle, params: Mapping[str, Array]) -> None:
    """A new folder appears whole or not at all. In another, an earlier export is replaced."""
    replaced, folder = check_destination(path), Path(path).resolve()
    for name in bundle.libraries.keys() - replaced:
        if os.path.lexists(folder / name):
            raise FormatError(f"{folder / name} is no part of the export there. Move it away.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The folder itself stays: it may be a working directory, a mount or the home of open files.
        home = folder if folder.exists() else folder.parent
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=home) as temporary:
            (draft := Path(temporary, "new")).mkdir()
            _fill(draft, bundle, params)
            if home is folder:
                _move_in(draft, folder, bundle, replaced)
            else:
                draft.rename(folder)
    except (OSError, safetensors.SafetensorError) as error:
        raise FormatError(f"cannot write {path}: {error}") from None


def _move_in(draft: Path, folder: Path, bundle: Bundle, replaced: set[str]) -> None:
    """A reader that comes between two of these steps finds that the files do not match.

    The manifest is first, so that it claims the new files even if the process is killed.
    """
    (folder / "include").mkdir(exist_ok=True)
    files = [MANIFEST, *bundle.libraries, WEIGHTS, *_HEADERS]
    for name in files:
        (draft / name).replace(folder / name)
    for name in replaced.difference(files):
        (folder / name).unlink(missing_ok=True)


def _fill(folder: Path, bundle: Bundle, params: Mapping[str, Array]) -> None:
    text = json.dumps(bundle.manifest, indent=1, ensure_ascii=False)
    (folder / MANIFEST).write_text(text + "\n", "utf-8")
    for file in bundle.libraries:
        (folder / file).write_bytes(bundle.library(file))
    # safetensors writes an array's memory as it lies, and makes a file that only its owner reads.
    dense = {name: np.asarray(value, order="C") for name, value in params.items()}
    notes = {"docc_checksum": _checksum(dense), "docc_model_id": bundle.manifest["model_id"]}
    safetensors.numpy.save_file(dense, folder / WEIGHTS, notes)
    shutil.copymode(folder / MANIFEST, folder / WEIGHTS)
    (folder / "include").mkdir()
    (folder / "include/docc.h").write_text(_joined("docc.h", set()), "utf-8")
    shutil.copyfile(HEADERS / "docc.hpp", folder / "include/docc.hpp")


def _checksum(params: Mapping[str, Array]) -> str:
    """As docs/format.md defines it, and native/offers.c checks it."""
    total = 0
    for name, values in params.items():
        content, seed = values.reshape(-1).view(np.uint8).data, 0
        for start in range(0, len(content), _PIECE):
            seed = xxhash.xxh64_intdigest(content[start : start + _PIECE], seed)
        total += xxhash.xxh64_intdigest(name.encode(), seed)
    return f"{total % 2**64:016x}"


def _joined(header: str, seen: set[str]) -> str:
    """With docc's other headers in place, so that a user has one file to copy."""
    if header in seen:
        return ""
    seen.add(header)
    text = (HEADERS / header).read_text("utf-8")
    return re.sub(r'#include "(\w+\.h)"\n', lambda found: _joined(found[1], seen), text)
