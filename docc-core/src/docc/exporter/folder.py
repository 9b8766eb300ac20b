"""Writes an export. The folder appears whole or not at all."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from docc.errors import FormatError
from docc.exporter.libraries import HEADERS
from docc.runtime.manifest import MANIFEST, WEIGHTS, Bundle
from docc.runtime.tensors import Array


def check_destination(path: str | os.PathLike[str]) -> set[str]:
    """Refuse a path that holds anything but an export. Give the files that a new one replaces."""
    folder = Path(path)
    try:
        if not folder.exists() or not any(folder.iterdir()):
            return set()
        # Not `read_manifest`: an export of any version may be replaced.
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if {"format_version", "model_id"} <= manifest.keys():
            return {MANIFEST, WEIGHTS, *(library["file"] for library in manifest["libraries"])}
    except (OSError, ValueError, AttributeError, KeyError, TypeError):
        pass
    raise FormatError(
        f"{folder} exists, and is neither empty nor an exported model. Remove it or choose another."
    )


def write_folder(path: str | os.PathLike[str], bundle: Bundle, params: Mapping[str, Array]) -> None:
    """An earlier export is replaced. Files that others have put in its folder are kept."""
    replaced, folder = check_destination(path), Path(path).resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".docc-export-", dir=folder.parent) as temporary:
            draft, old = Path(temporary, "new"), Path(temporary, "old")
            draft.mkdir()
            if replaced:
                shutil.copytree(
                    folder,
                    draft,
                    symlinks=True,
                    ignore=lambda inside, _: replaced if Path(inside) == folder else (),
                    dirs_exist_ok=True,
                )
            _fill(draft, bundle, params)
            try:
                if replaced:
                    folder.rename(old)
                draft.rename(folder)
            finally:
                if old.exists() and not folder.exists():
                    old.rename(folder)
    except (OSError, safetensors.SafetensorError) as error:
        raise FormatError(f"cannot write {path}: {error}") from None


def _fill(folder: Path, bundle: Bundle, params: Mapping[str, Array]) -> None:
    text = json.dumps(bundle.manifest, indent=1, ensure_ascii=False)
    (folder / MANIFEST).write_text(text + "\n", "utf-8")
    for file in bundle.libraries:
        (folder / file).write_bytes(bundle.library(file))
    # safetensors writes an array's memory as it lies, and makes a file that only its owner reads.
    dense = {name: np.asarray(value, order="C") for name, value in params.items()}
    safetensors.numpy.save_file(dense, folder / WEIGHTS)
    shutil.copymode(folder / MANIFEST, folder / WEIGHTS)
    (folder / "include").mkdir(exist_ok=True)
    for header in HEADERS.iterdir():
        shutil.copyfile(header, folder / "include" / header.name)
