"""docs/targets.md lists all that a plugin may import. The targets here keep to that."""

import ast
import importlib
import re
import sys
from pathlib import Path

import pytest

import docc.sdfg
from docc.ops import Tensor, activations
from docc.plugins import find_target
from docc.plugins.registry import registry
from docc.sdfg.dtypes import float32
from docc.sdfg.symbolic import symbol
from docc.testing import assert_matches_interpreter

ROOT = Path(__file__).parents[1]
PACKAGES = sorted([*ROOT.glob("docc-target-*"), *ROOT.glob("examples/docc-target-*")])


def documented(text):
    rows = re.findall(r"^\| `(docc[\w.]*)` \|(.*?)\|", text, re.M)
    return {f"{module}.{name}" for module, names in rows for name in re.findall(r"`(\w+)`", names)}


PAGE = (ROOT / "docs/targets.md").read_text("utf-8")
API = PAGE.partition("## The API")[2]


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
    allowed = documented(
        API.partition("The example needs nothing from here on")[0] if is_example else API
    )
    assert theirs and sorted(theirs - allowed) == []


def test_each_documented_name_exists():
    paths = [name.rpartition(".") for name in documented(API)]
    missing = [p for p in paths if not hasattr(importlib.import_module(p[0]), p[2])]
    assert paths and not missing


@pytest.fixture
def kernel_plugin(tmp_path, monkeypatch):
    """Installs the page's plugin, which has one kernel and no target."""
    (code,) = (x for x in re.findall(r"```python\n(.*?)```", PAGE, re.S) if "CpuOperation" in x)
    (file := tmp_path / "shallow.py").write_text(code)
    (info := tmp_path / "shallow-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shallow\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[docc]\nshallow = shallow\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path / "cache"))
    registry.cache_clear()
    yield file
    registry.cache_clear()
    sys.modules.pop("shallow", None)


@pytest.mark.parametrize("target", ["openmp", "sequential"])
def test_a_plugin_adds_one_kernel_to_the_cpu_targets(kernel_plugin, target):
    assert {name for name in used(kernel_plugin) if name.startswith("docc")} <= documented(API)
    rows = symbol("rows")
    graph = docc.sdfg.Graph("points", [rows])
    points, shallow, deep = (
        Tensor(graph, graph.declare(float32, shape, docc.sdfg.Role.INPUT).field)
        for shape in [(rows, 3), (3, 21), (21, 40)]
    )
    graph.store((activations.relu(points @ shallow) @ deep).field, docc.sdfg.Role.OUTPUT)
    compiled = assert_matches_interpreter(graph.finish(), find_target(target), sizes={rows: 500})
    assert (compiled.sdfg.count("ShallowMatmul"), compiled.sdfg.count("TiledMatmul")) == (1, 1)
