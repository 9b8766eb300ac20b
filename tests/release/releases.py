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
    "0.2.0": "HEAD",
}
"""The commit of each version, in order. The coming one is HEAD until it is made."""

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def find_commit(name):
    """Its hash, or nothing if the history lacks it."""
    command = ["git", "-C", ROOT, "rev-parse", "--verify", "--quiet", f"{name}^{{commit}}"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@dataclass(frozen=True)
class Release:
    """Each step is done when a test first asks for its result."""

    version: str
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

    @property
    def environment(self):
        return {**os.environ, "PYTHONPATH": self.packages, "DOCC_CACHE_DIR": self.folder / "cache"}

    def exported_by(self, script):
        """The folder in which the release has run one of the scripts here."""

        def run(folder):
            command = [sys.executable, "-P", HERE / script, self.packages, self.version]
            subprocess.run(command, cwd=folder, env=self.environment, check=True)

        return self._once(Path(script).stem, run)

    def export(self, name):
        """One of the models of exporting.py, as the release has exported and run it."""
        folder = self.exported_by("exporting.py") / name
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
    compiler = project.get("optional-dependencies", {}).get("compiler", [])
    return [Requirement(text) for text in (*project["dependencies"], *compiler)]


def _missing_dependencies(packages):
    """Those that the release needed, and today's docc no longer brings."""

    def is_installed(name):
        return any(importlib.metadata.distributions(name=name))

    wanted = {wish for package in packages for wish in requirements(package)}
    return [str(x) for x in wanted if not x.name.startswith("docc") and not is_installed(x.name)]


def _pip_install(folder, *arguments):
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", folder]
    subprocess.run([*command, *arguments], check=True)
