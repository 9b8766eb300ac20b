"""Makes this checkout's packages importable without installing anything."""

from __future__ import annotations

import os
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

_VENDORED = {"platformdirs": "pip._vendor.platformdirs", "loky": "joblib.externals.loky"}
"""Dependencies that an image for machine learning tends to have only inside other packages."""


def activate(site: Path) -> None:
    """For this process and its children. `site` gets the metadata that an installer would write."""
    folders = [site]
    for file in sorted(ROOT.glob("docc-*/pyproject.toml")):
        project = tomllib.loads(file.read_text("utf-8"))["project"]
        name, version = project["name"], project["version"]
        metadata = site / f"{name.replace('-', '_')}-{version}.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        lines = []
        for group, entries in project.get("entry-points", {}).items():
            lines += [f"[{group}]", *(f"{key} = {value}" for key, value in entries.items())]
        (metadata / "entry_points.txt").write_text("\n".join(lines))
        folders.append(file.with_name("src"))
    for name, copy in _VENDORED.items():
        if find_spec(name) is None:
            (site / f"{name}.py").write_text(f"from {copy} import *\n")
    paths = [*map(str, folders), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    sys.path[:0] = map(str, folders)
