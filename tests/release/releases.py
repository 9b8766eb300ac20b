"""The releases of docc, and how to build one from the history of this repository."""

import importlib.metadata
import os
import pickle
import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

RELEASES = {
    "0.1.0": "72f803a",
}
"""The commit of each version. Every test in this folder runs for each of them."""

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def is_in_history(commit):
    command = ["git", "-C", ROOT, "cat-file", "-e", f"{commit}^{{commit}}"]
    return subprocess.run(command, capture_output=True).returncode == 0


@dataclass(frozen=True)
class Release:
    """Each step is done when a test first asks for its result."""

    commit: str
    folder: Path

    def _once(self, name, make):
        """The folder `name`, which appears only when `make` has filled it."""
        done = self.folder / name
        if not done.exists():
            partial = self.folder / f"{name}-{os.getpid()}"
            partial.mkdir(parents=True)
            make(partial)
            partial.rename(done)
        return done

    @property
    def source(self):
        def unpack(folder):
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", self.commit])
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)

        return self._once("source", unpack)

    @property
    def packages(self):
        """The release's own packages, for PYTHONPATH. There they hide those of today."""

        def install(folder):
            packages = sorted(self.source.glob("docc-*"))
            _pip_install(folder, "--no-deps", "--no-build-isolation", *packages)
            if missing := _missing_dependencies(packages):
                _pip_install(folder, *missing)

        return self._once("packages", install)

    @property
    def plugin(self):
        """The release's example plugin alone, for PYTHONPATH."""
        example = self.source / "examples/docc-target-example"
        return self._once(
            "plugin", lambda to: _pip_install(to, "--no-deps", "--no-build-isolation", example)
        )

    def export(self, name):
        """One of the models of exporting.py, as the release has exported and run it."""

        def run(folder):
            cache = self.folder / "cache"
            variables = {**os.environ, "PYTHONPATH": self.packages, "DOCC_CACHE_DIR": cache}
            command = [sys.executable, "-P", HERE / "exporting.py", self.packages]
            subprocess.run(command, cwd=folder, env=variables, check=True)

        folder = self._once("exports", run) / name
        return Export(folder, **pickle.loads(folder.with_suffix(".record").read_bytes()))

    def pages(self):
        return [self.source / "README.md", *sorted(self.source.glob("docs/*.md"))]

    def snippets(self, page, language):
        text = (self.source / page).read_text("utf-8")
        return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


@dataclass(frozen=True)
class Export:
    """An exported folder, and what the release's own `GraphExecutor` made of it."""

    folder: Path
    description: dict
    """The values of `input_names`, `output_shapes` and the like."""
    params: dict
    calls: list
    """Pairs of inputs and outputs."""
    refused: list
    """Inputs that break a shape or a condition."""
    new_params: dict
    """Other weights, without those that are optional, and with one name for those that are tied."""
    new_outputs: list
    """For the first call's inputs, with `new_params`."""
    pickled: bytes
    """The executor, with `new_params`."""

    @property
    def inputs(self):
        return self.calls[0][0]

    @property
    def outputs(self):
        return self.calls[0][1]


def requirements(package):
    project = tomllib.loads((package / "pyproject.toml").read_text("utf-8"))["project"]
    return [Requirement(text) for text in project["dependencies"]]


def _missing_dependencies(packages):
    """Those that the release needed, and today's docc no longer brings."""

    def is_installed(name):
        return any(importlib.metadata.distributions(name=name))

    wanted = {wish for package in packages for wish in requirements(package)}
    return [str(x) for x in wanted if not x.name.startswith("docc") and not is_installed(x.name)]


def _pip_install(folder, *arguments):
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", folder]
    subprocess.run([*command, *arguments], check=True)
