"""The snippets of the pages on options, precision, deployment, the builder and the format."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import torch

from docc.cli import main

DOCS = Path(__file__).parents[1] / "docs"


def snippets(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.S | re.M)
    assert found
    return found


def test_the_snippets_on_options_run(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path))
    basics = snippets("options.md", "python")
    generation = basics.pop(next(n for n, text in enumerate(basics) if "generate(" in text))
    torch.compiler.reset()
    torch.manual_seed(0)
    names, counts = {}, torch._dynamo.utils.counters["stats"]
    exec("".join(basics), names)
    before = counts["unique_graphs"]
    exec(generation, names)
    assert counts["unique_graphs"] - before == 3
    llm, tokens = names["llm"], names["tokens"]
    del llm.forward
    assert torch.equal(llm.generate(tokens[:, :3], max_new_tokens=6), tokens)


def test_the_snippets_run(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    exec("".join(snippets("builder.md", "python")), {})
    torch.manual_seed(0)
    exec("".join(snippets("precision.md", "python")), {})
    names = {}
    exec("".join(snippets("deployment.md", "python")), names)
    model, x = names["model"], torch.ones(2, 4)

    (source,) = snippets("deployment.md", "cpp")
    Path("main.cpp").write_text(source)
    subprocess.run(shlex.split(source.splitlines()[0].removeprefix("//")), check=True)
    assert abs(float(subprocess.check_output("./a.out")) - model(x)[0, 0].item()) < 1e-5

    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    np.save("x.npy", x.numpy())
    for line in snippets("deployment.md", "sh")[0].splitlines():
        assert main(shlex.split(line, comments=True)[1:]) == 0
    np.testing.assert_allclose(np.load("results/output0.npy"), model(x).detach(), atol=1e-6)

    shown = json.loads(snippets("format.md", "json")[0])
    written = json.loads(Path("model/manifest.json").read_text())
    for manifest in (shown, written):
        del manifest["model_id"], manifest["entries_id"], manifest["graph"]
        del manifest["libraries"][0]["built_for"], manifest["libraries"][0]["crc32"]
    assert shown == written
