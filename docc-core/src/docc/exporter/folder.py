"""Writes an export, and touches no file that is not part of one."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash

from docc.compiler.linking import HEADERS
from docc.errors import FormatError, OptionError
from docc.runtime.manifest import MANIFEST, WEIGHTS, Bundle, Manifest, crc_of, read_extra
from docc.runtime.tensors import Array

_HEADERS = ("include/docc.h", "include/docc.hpp")
_DRAFT = ".docc-export-"
_PIECE = 1 << 20
_EXTRA_NAME = re.compile(r"\w[\w.-]*\.(json|jinja|txt)")


@dataclass(frozen=True)
class Extras:
    """What an export carries for its users, and no library reads."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Further keys of the manifest."""

    def __post_init__(self) -> None:
        for name in self.files:
            if name == MANIFEST or not _EXTRA_NAME.fullmatch(name):
                raise OptionError(f"an export cannot carry an extra file called {name!r}")

    def described(self) -> dict[str, Any]:
        listed = [{"name": name, "checksum": crc_of(data)} for name, data in self.files.items()]
        return {**self.settings, **({"extra_files": listed} if listed else {})}


def check_destination(path: str | os.PathLike[str], names: Iterable[str] = ()) -> set[str]:
    """Refuse a path that holds anything but an export, or a user's own file under one of `names`.

    Give the files that a new export replaces.
    """
    replaced = _files_of_export(folder := Path(path))
    for name in names:
        if name not in replaced and os.path.lexists(folder / name):
            raise FormatError(f"{folder / name} is no part of the export there. Move it away.")
    return replaced


def _files_of_export(folder: Path) -> set[str]:
    try:
        if not folder.exists() or all(x.name.startswith(_DRAFT) for x in folder.iterdir()):
            return set()
        # Not `read_manifest`: an export of any version may be replaced.
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if {"format_version", "model_id"} <= manifest.keys():
            libraries = {library["file"] for library in manifest["libraries"]}
            # Whatever a manifest says, only libraries in its own folder are ever removed.
            own = {name for name in libraries if re.fullmatch(r"[\w.-]+\.so", name)}
            return {MANIFEST, WEIGHTS, *_HEADERS, *own, *_unedited_extras(folder, manifest)}
    except (OSError, ValueError, AttributeError, KeyError, TypeError):
        pass
    raise FormatError(
        f"{folder} exists, and is neither empty nor an exported model. Remove it or choose another."
    )


def _unedited_extras(folder: Path, manifest: Manifest) -> set[str]:
    """One that was edited has become its user's own."""
    names = set()
    for name in (extra["name"] for extra in manifest.get("extra_files", ())):
        with suppress(FormatError):
            if _EXTRA_NAME.fullmatch(name) and read_extra(folder, manifest, name) is not None:
                names.add(name)
    return names


def write_folder(
    path: str | os.PathLike[str],
    bundle: Bundle,
    params: Mapping[str, Array],
    extras: Extras | None = None,
) -> None:
    """A new folder appears whole or not at all. In another, an earlier export is replaced."""
    extras = extras or Extras()
    names = [*bundle.libraries, *extras.files]
    replaced, folder = check_destination(path, names), Path(path).resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The folder itself stays: it may be a working directory, a mount or the home of open files.
        home = folder if folder.exists() else folder.parent
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=home) as temporary:
            (draft := Path(temporary, "new")).mkdir()
            _fill(draft, bundle, params, extras)
            if home is folder:
                _move_in(draft, folder, names, replaced)
            else:
                draft.rename(folder)
    except (OSError, safetensors.SafetensorError) as error:
        raise FormatError(f"cannot write {path}: {error}") from None


def _move_in(draft: Path, folder: Path, names: list[str], replaced: set[str]) -> None:
    """A reader that comes between two of these steps finds that the files do not match.

    The manifest is first, so that it claims the new files even if the process is killed.
    """
    (folder / "include").mkdir(exist_ok=True)
    files = [MANIFEST, *names, WEIGHTS, *_HEADERS]
    for name in files:
        (draft / name).replace(folder / name)
    for name in replaced.difference(files):
        (folder / name).unlink(missing_ok=True)


def _fill(folder: Path, bundle: Bundle, params: Mapping[str, Array], extras: Extras) -> None:
    text = json.dumps({**bundle.manifest, **extras.described()}, indent=1, ensure_ascii=False)
    (folder / MANIFEST).write_text(text + "\n", "utf-8")
    for file in bundle.libraries:
        (folder / file).write_bytes(bundle.library(file))
    for file, content in extras.files.items():
        (folder / file).write_bytes(content)
    # safetensors writes an array's memory as it lies, and makes a file that only its owner reads.
    dense = {name: np.asarray(value, order="C") for name, value in params.items()}
    state = {spec["name"] for spec in bundle.manifest["params"] if spec.get("state")}
    dense |= {x: np.empty(0, dense[x].dtype) for x in state & dense.keys() if _is_zeros(dense[x])}
    notes = {"docc_checksum": _checksum(dense), "docc_model_id": bundle.manifest["model_id"]}
    safetensors.numpy.save_file(dense, folder / WEIGHTS, notes)
    shutil.copymode(folder / MANIFEST, folder / WEIGHTS)
    (folder / "include").mkdir()
    (folder / "include/docc.h").write_text(_joined("docc.h", set()), "utf-8")
    shutil.copyfile(HEADERS / "docc.hpp", folder / "include/docc.hpp")


def _is_zeros(values: Array) -> bool:
    """By its bytes: -0.0 is not."""
    return values.size > 0 and not values.reshape(-1).view(np.uint8).any()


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
