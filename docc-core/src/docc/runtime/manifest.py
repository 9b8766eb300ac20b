"""An exported folder's description and code. docs/format.md has the format."""

from __future__ import annotations

import hashlib
import json
import stat
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docc.errors import FormatError

FORMAT_VERSIONS = 1, 2
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"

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


def entries_of(manifest: Manifest) -> list[Manifest]:
    """The manifest itself describes the first. docc 0.1 wrote no other, and gave it no name."""
    first = {"name": "forward", "by_name_only": False, **manifest}
    return [first, *manifest.get("more_entries", ())]


def spec_text(spec: Mapping[str, Any]) -> str:
    """Such as "float32[batch, 3]", for an input, an output or a weight."""
    return f"{spec['dtype']}[{', '.join(map(str, spec['shape']))}]"


def crc_of(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


def identify(manifest: Manifest, keys: Sequence[str] = _IDENTIFYING) -> str:
    """The id that ties a manifest to its libraries."""
    text = json.dumps([manifest.get(key) for key in keys], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def identify_entries(manifest: Manifest) -> str | None:
    """The id of the keys that docc 0.1 does not know, and so leaves out of the model's id."""
    keys = "name", "by_name_only", "more_entries", "paths"
    return identify(manifest, keys) if manifest.keys() & keys else None


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    content = _read(path, _MAX_MANIFEST_BYTES)
    try:
        manifest: Manifest = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is truncated or is not JSON: {error}") from None
    match manifest:
        case {"format_version": version} if version not in FORMAT_VERSIONS:
            raise FormatError(
                f"{path} has format version {version}, but this docc reads versions up to "
                f"{FORMAT_VERSIONS[-1]}. Upgrade docc-core, or export the model again."
            )
        case {"format_version": _, "model_id": stated, "libraries": [_, *_] as libraries} if all(
            key in manifest for key in _IDENTIFYING
        ) and all(map(_is_library, libraries)):
            if stated != identify(manifest):
                raise FormatError(
                    f"{path} was changed after the export: it describes model "
                    f"{identify(manifest)}, but expected {stated}"
                )
            if manifest.get("entries_id") != identify_entries(manifest):
                raise FormatError(f"{path} was changed after the export: it has other entries")
            return manifest
    raise FormatError(f"{path} is incomplete, or is not the manifest of a docc model")


def read_extra(folder: Path, manifest: Manifest, name: str) -> bytes | None:
    """One of the export's extra files, or None if it has none of that name."""
    for extra in manifest.get("extra_files", ()):
        if extra["name"] == name:
            content = _read(folder / name, _MAX_LIBRARY_BYTES)
            if crc_of(content) != extra["checksum"]:
                raise FormatError(
                    f"{folder / name} was changed, or is from another export: its checksum is not "
                    "the manifest's. Copy it again."
                )
            return content
    return None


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
