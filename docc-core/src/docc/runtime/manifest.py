"""An exported folder's description and code. docs/format.md has the format."""

from __future__ import annotations

import hashlib
import json
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docc.errors import FormatError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"

_MAX_MANIFEST_BYTES = 16 << 20
_MAX_LIBRARY_BYTES = 1 << 30
_IDENTIFYING = ("graph", "inputs", "outputs", "params", "conditions")

Manifest = Mapping[str, Any]


@dataclass(frozen=True)
class Bundle:
    """All of an export but its weights. It is held in memory, so the folder may change or go."""

    label: str
    """What errors call it."""
    manifest: Manifest
    libraries: Mapping[str, bytes | FormatError]
    """By file name. One that could not be read is no error until it is needed."""

    @staticmethod
    def read(folder: Path) -> Bundle:
        manifest = read_manifest(folder)
        libraries: dict[str, bytes | FormatError] = {}
        for library in manifest["libraries"]:
            try:
                libraries[library["file"]] = _read(folder / library["file"], _MAX_LIBRARY_BYTES)
            except FormatError as error:
                libraries[library["file"]] = error
        return Bundle(str(folder), manifest, libraries)

    def library(self, file: str) -> bytes:
        content = self.libraries[file]
        if isinstance(content, FormatError):
            raise FormatError(*content.args)
        return content


def identify(manifest: Manifest) -> str:
    """The id that ties a manifest to its libraries."""
    text = json.dumps([manifest[key] for key in _IDENTIFYING], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    content = _read(path, _MAX_MANIFEST_BYTES)
    try:
        manifest: Manifest = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is truncated or is not JSON: {error}") from None
    match manifest:
        case {"format_version": version} if version != FORMAT_VERSION:
            raise FormatError(
                f"{path} has format version {version}, but this docc reads version "
                f"{FORMAT_VERSION}. Upgrade docc-core, or export the model again."
            )
        case {"format_version": _, "model_id": stated, "libraries": [_, *_] as libraries} if all(
            key in manifest for key in _IDENTIFYING
        ) and all(map(_is_library, libraries)):
            if stated == identify(manifest):
                return manifest
            raise FormatError(
                f"{path} was changed after the export: it describes model {identify(manifest)}, "
                f"but expected {stated}"
            )
    raise FormatError(f"{path} is incomplete, or is not the manifest of a docc model")


def _is_library(entry: object) -> bool:
    match entry:
        case {"file": str(file), "device": str(), "target": str(), "built_for": str()}:
            return "/" not in file and file.isprintable()
    return False


def _read(path: Path, limit: int) -> bytes:
    try:
        about = path.stat()
        if not stat.S_ISREG(about.st_mode):
            raise FormatError(f"{path} is not a regular file")
        if about.st_size > limit:
            raise FormatError(f"{path} has {about.st_size} bytes, and the limit is {limit}")
        return path.read_bytes()
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
