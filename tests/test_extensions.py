"""The example target, installed from its wheel, and the pages on targets and on C kernels."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision

from docc.plugins.registry import registry

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")

    def pip(command, *arguments):
        subprocess.run(
            [sys.executable, "-m", "pip", command, "-q", "--no-deps", *arguments], check=True
        )

    pip("wheel", "--wheel-dir", folder, ROOT / "examples/docc-target-example")
    pip("install", "--target", folder / "site", *folder.glob("*.whl"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site")
        registry.cache_clear()
        yield
    registry.cache_clear()


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def snippets(page, language):
    text = (ROOT / "docs" / page).read_text("utf-8")
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)
    assert found
    return "".join(found)


def test_the_example_runs_a_torchvision_model(example):
    torch.manual_seed(0)
    model, x, graphs = torchvision.models.resnet18().eval(), torch.randn(1, 3, 32, 32), []
    options = {"target": "example", "fallback": "error", "on_compile": graphs.append}
    with torch.no_grad():
        result = torch.compile(model, backend="docc", options=options)(x)
        torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-5)
    (graph,) = graphs
    assert graph["target"] == "example" and "StripMatmul" in graph["sdfg"]

    from docc.codegen import INCLUDE
    from docc_target_example.target import FLAGS

    Path("model.c").write_text(graph["source"])
    strict = ("-pedantic-errors", "-fsyntax-only", f"-I{INCLUDE}")
    subprocess.run(["gcc", *FLAGS, *strict, "model.c"], check=True)


def test_the_page_on_targets(example, capsys):
    exec(snippets("targets.md", "python"), {})
    assert "example_runtime.h" in capsys.readouterr().out
    test = ROOT / "examples/docc-target-example/tests/test_conformance.py"
    assert test.read_text("utf-8") in snippets("targets.md", "python")


def test_the_page_on_kernels(capsys):
    Path("center.c").write_text(snippets("kernels.md", "c"))
    exec(code := snippets("kernels.md", "python"), {"__name__": __name__})
    assert f"# {capsys.readouterr().out}" in code and Path("model/openmp.so").exists()
