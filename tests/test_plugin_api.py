"""docs/targets.md lists all that a plugin may import. The targets here keep to that."""

import ast
import importlib
import re
from pathlib import Path

import pytest

import docc.sdfg

ROOT = Path(__file__).parents[1]
PACKAGES = sorted([*ROOT.glob("docc-target-*"), *ROOT.glob("examples/docc-target-*")])


def documented(text):
    rows = re.findall(r"^\| `(docc[\w.]*)` \|(.*?)\|", text, re.M)
    return {f"{module}.{name}" for module, names in rows for name in re.findall(r"`(\w+)`", names)}


API = (ROOT / "docs/targets.md").read_text("utf-8").partition("## The API")[2]


def used(file):
    """For a module that is imported whole, each of its names that the file uses."""
    nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                local, module = alias.asname or alias.name, node.module or ""
                if f"`{module}.{alias.name}`" in API:
                    members = (n for n in nodes if isinstance(n, ast.Attribute))
                    names = (n.attr for n in members if getattr(n.value, "id", "") == local)
                    yield from (f"{module}.{alias.name}.{name}" for name in names)
                elif module.startswith("docc.sdfg.") and alias.name in docc.sdfg.__all__:
                    yield f"docc.sdfg.{alias.name}"
                else:
                    yield f"{module}.{alias.name}"


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_a_target_imports_only_the_documented_names(package):
    names = {name for file in package.glob("src/**/*.py") for name in used(file)}
    own = package.name.replace("-", "_")
    theirs = {n for n in names if n.startswith("docc") and n.partition(".")[0] != own}
    is_example = package.parent != ROOT
    allowed = documented(API.partition("The second is")[0] if is_example else API)
    assert theirs and sorted(theirs - allowed) == []


def test_each_documented_name_exists():
    paths = [name.rpartition(".") for name in documented(API)]
    missing = [p for p in paths if not hasattr(importlib.import_module(p[0]), p[2])]
    assert paths and not missing
