"""The examples of a release's manual and its example plugin, unchanged, with today's docc."""

import importlib.metadata
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from docc.cli import main
from docc.plugins import find_target
from docc.testing.gpu import StandIn

from .checks import DOCC, output_of
from .exporting_sessions import language_model
from .releases import requirements

PLAIN_PAGES = ["README.md", *(f"docs/{x}.md" for x in ("builder", "inspecting", "options"))]
"""Their snippets need nothing prepared. Each other page with Python in it has a test below."""
OTHER_PAGES = [f"docs/{name}.md" for name in ("deployment", "gpu", "kernels", "targets")]
LATER_PAGES = [f"docs/{name}.md" for name in ("generation", "precision", "streaming")]


def run_page(release, page):
    """The snippets assert what they show. This gives their variables."""
    names, snippets = {"__name__": __name__}, release.snippets(page, "python")
    assert snippets
    torch.compiler.reset()
    torch.manual_seed(0)
    exec(compile("".join(snippets), page, "exec"), names)
    return names


def output_of_snippet(source, language):
    """Its first line is a comment with the command that compiles it."""
    Path(f"main.{language}").write_text(source)
    output_of(*shlex.split(source.splitlines()[0].removeprefix("//")))
    return output_of("./a.out")


def test_no_page_is_forgotten(release):
    pages = [str(page.relative_to(release.source)) for page in release.pages()]
    known = {*PLAIN_PAGES, *OTHER_PAGES, *LATER_PAGES}
    assert {x for x in pages if release.snippets(x, "python")} == known.intersection(pages)


@pytest.mark.parametrize("page", PLAIN_PAGES)
def test_a_page(release, page):
    run_page(release, page)


@pytest.mark.since("0.2.0")
@pytest.mark.parametrize("page", LATER_PAGES)
def test_a_later_page(release, page, monkeypatch, capsys):
    for part in language_model():
        part.save_pretrained("tiny")
    loader = transformers.AutoModelForCausalLM
    monkeypatch.setattr(
        loader, "from_pretrained", lambda _, load=loader.from_pretrained: load("tiny")
    )
    run_page(release, page)
    tokens = capsys.readouterr().out
    for language in ("c", "cpp"):
        for source in release.snippets(page, language):
            assert output_of_snippet(source, language) == tokens != ""
    for line in "".join(release.snippets(page, "sh")).splitlines():
        assert not line.startswith("docc ") or main(shlex.split(line)[1:]) == 0


def test_the_page_on_kernels(release, capsys):
    Path("center.c").write_text("".join(release.snippets("docs/kernels.md", "c")))
    run_page(release, "docs/kernels.md")
    assert f"# {capsys.readouterr().out}" in "".join(release.snippets("docs/kernels.md", "python"))


def test_the_page_on_deployment(release):
    model, x = run_page(release, "docs/deployment.md")["model"], torch.ones(2, 4)
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    np.save("x.npy", x.numpy())
    for line in "".join(release.snippets("docs/deployment.md", "sh")).splitlines():
        assert main(shlex.split(line, comments=True)[1:]) == 0
    np.testing.assert_allclose(np.load("results/output0.npy"), model(x).detach(), atol=1e-6)

    for source in release.snippets("docs/deployment.md", "cpp"):
        said = output_of_snippet(source, "cpp")
        assert float(said) == pytest.approx(model(x)[0, 0].item(), abs=1e-5)


def test_the_page_on_gpus(release, capsys):
    """Its other snippet needs a real GPU."""
    (snippet,) = (x for x in release.snippets("docs/gpu.md", "python") if "StandIn" in x)
    exec(
        snippet.replace("rocm:gfx942", "cuda:sm_90"),
        {x.__name__: x for x in (StandIn, find_target)},
    )
    assert capsys.readouterr().out == "0\n"


def test_the_commands_on_the_cache(release, todays_export):
    session = "".join(release.snippets("docs/reliability.md", "console")).splitlines()
    commands = [shlex.split(line)[2:] for line in session if line.startswith("$ docc ")]
    variables = {**os.environ, "DOCC_CACHE_DIR": "cache"}
    said = "".join(output_of(DOCC, *command, env=variables) for command in commands)
    assert all(word in said for word in ("folder:", "entries:", "size:", "freed"))


def assert_runs_models(program, release, todays_export):
    assert output_of(program, todays_export).splitlines()[-1] == "output0: first element 0"
    assert "scores: first element" in output_of(program, release.export("several").folder)


def test_the_example_in_c(release, todays_export):
    source = release.source / "examples/c/main.c"
    output_of("gcc", "-std=c99", f"-I{todays_export}/include", source, "-o", "run_model", "-ldl")
    assert_runs_models("./run_model", release, todays_export)


def test_the_example_for_cmake(release, todays_export, need):
    need("g++")
    source = release.source / "examples/cmake"
    output_of("cmake", "-S", source, "-B", "build", f"-DMODEL={todays_export}")
    output_of("cmake", "--build", "build")
    assert_runs_models("build/run_model", release, todays_export)


@pytest.fixture
def with_plugin(release):
    return lambda *command: output_of(*command, env={**os.environ, "PYTHONPATH": release.plugin})


def test_the_plugin_accepts_todays_packages(release):
    wanted = requirements(release.source / "examples/docc-target-example")
    assert wanted and all(importlib.metadata.version(x.name) in x.specifier for x in wanted)


def test_the_plugin_loads_and_conforms(with_plugin):
    listing = with_plugin(DOCC, "targets")
    assert "example (docc-target-example " in listing and "problem:" not in listing
    assert with_plugin(DOCC, "check-target", "example").endswith(" passed, 0 failed\n")


def test_the_page_on_targets(release, with_plugin):
    script = "".join(release.snippets("docs/targets.md", "python"))
    assert "example_runtime.h" in with_plugin(sys.executable, "-c", script)


def test_the_plugins_own_tests(release, with_plugin):
    """One suite is enough here, since `docc check-target` runs them all."""
    tests = release.source / "examples/docc-target-example/tests"
    assert " passed" in with_plugin(sys.executable, "-m", "pytest", tests, "-k", "contract")
