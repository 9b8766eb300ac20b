"""Builds each package, and installs it in a clean environment outside the checkout.

This needs pytest, pip, build and hatchling, and no docc. It runs in the order written.
"""

import os
import re
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PACKAGES = {path.name: path for path in (*ROOT.glob("docc-*"), *ROOT.glob("examples/docc-*"))}
PACKAGES = {name: path for name, path in PACKAGES.items() if (path / "pyproject.toml").exists()}
TORCH = os.environ.get("DOCC_TEST_TORCH", "torch")
"""A requirement that picks the release, such as torch==2.13.0."""

IMPORT_ALL = """
import importlib, importlib.metadata, sys
files = [f for f in importlib.metadata.files(sys.argv[1]) if f.suffix == ".py"]
for file in files:
    # Some of the tools for tests need pytest or libclang.
    if file.name != "__main__.py" and "testing" not in file.parts:
        importlib.import_module(".".join(file.with_suffix("").parts).removesuffix(".__init__"))
assert files
"""
BUILD = """
import sys
from docc.builder import Builder
b = Builder()
b.output(b.sqrt(b.input("x", [4])))
b.build(sys.argv[1]).save("model")
"""
QUICKSTART = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))[1]
QUICKSTART += "torch.testing.assert_close(torch.from_numpy(y), model(x))"


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """`build` makes each wheel from its sdist."""
    folder = tmp_path_factory.mktemp("dist")
    for package in PACKAGES.values():
        command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, package]
        subprocess.run(command, check=True)
    return folder


class Environment:
    def __init__(self, folder, dist):
        self.folder, self.dist = folder, dist
        venv.create(folder / "venv", symlinks=True)

    def pip(self, *arguments):
        python = self.folder / "venv/bin/python"
        command = [sys.executable, "-m", "pip", "--python", python, "-q", *arguments]
        subprocess.run(command, check=True, cwd=self.folder)

    def install(self, *requirements):
        self.pip("install", "--no-compile", "--find-links", self.dist, *requirements)

    def run(self, program, *arguments):
        variables = {**os.environ, "DOCC_CACHE_DIR": str(self.folder / "cache"), "PYTHONPATH": ""}
        command = [self.folder / "venv/bin" / program, *arguments]
        return subprocess.check_output(command, cwd=self.folder, env=variables, text=True)


@pytest.fixture(scope="module")
def clean(tmp_path_factory, dist):
    return Environment(tmp_path_factory.mktemp("clean"), dist)


@pytest.mark.parametrize("name", sorted(PACKAGES))
def test_the_wheel_and_the_sdist_hold_each_file(dist, name):
    source = PACKAGES[name] / "src"
    paths = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    files = {str(path) for path in paths if "__pycache__" not in path.parts}
    (wheel,), (sdist,) = (dist.glob(f"{name.replace('-', '_')}-*.{end}") for end in ("whl", "gz"))
    with zipfile.ZipFile(wheel) as archive:
        assert {file for file in archive.namelist() if ".dist-info/" not in file} == files
    with tarfile.open(sdist) as archive:
        assert {file.partition("/src/")[2] for file in archive.getnames()} >= files

    # `docc` is a namespace, so each package in it needs a marker of its own.
    depth = 2 if (source / "docc").exists() else 1
    tops = {Path(*Path(file).parts[:depth]) for file in files}
    assert {str(top / "py.typed") for top in tops} - files == set()


def test_the_packages_require_the_same_version_of_each_other():
    files = ROOT.glob("docc-*/pyproject.toml")
    projects = [tomllib.loads(file.read_text("utf-8"))["project"] for file in files]
    (version,) = {project["version"] for project in projects}
    wanted = [
        Requirement(text)
        for project in projects
        for group in (project["dependencies"], *project.get("optional-dependencies", {}).values())
        for text in group
    ]
    assert {str(x.specifier) for x in wanted if x.name in PACKAGES} == {f"=={version}"}


def test_core_alone_serves_a_model_with_nothing_but_numpy(clean, dist, tmp_path):
    clean.install("docc-core")
    installed = {path.name.split("-")[0] for path in clean.folder.glob("venv/lib/*/*/*.dist-info")}
    assert installed == {"docc_core", "ml_dtypes", "numpy"}
    (exporting := Environment(tmp_path, dist)).install("docc-target-openmp")
    exporting.run("python", "-c", BUILD, "openmp")
    assert "x: float32[4]" in clean.run("docc", "inspect", tmp_path / "model")
    assert "median" in clean.run("docc", "bench", tmp_path / "model", "--min-repeat-ms=1")
    done = subprocess.run([clean.folder / "venv/bin/docc", "targets"], capture_output=True)
    assert done.returncode == 1 and b"needs docc-core[compiler]" in done.stderr


def test_the_compiler_with_no_target(clean):
    clean.install("docc-core[compiler,text]")
    clean.run("python", "-c", IMPORT_ALL, "docc-core")
    assert "Install docc-target-openmp" in clean.run("docc", "targets")


# Last comes the one target whose dependencies stay behind.
@pytest.mark.parametrize("target", ["openmp", "example", "rocm:gfx942", "cuda:sm_90"])
def test_a_target_alone(clean, target, need):
    need(target=target)
    name = target.partition(":")[0]
    clean.install(package := f"docc-target-{name}")
    try:
        clean.run("python", "-c", IMPORT_ALL, package)
        listing = clean.run("docc", "targets")
        assert f"{name} ({package} " in listing and "problem:" not in listing
        assert listing.splitlines()[0].endswith("for GPUs" if ":" in target else "for cpu")
        clean.run("python", "-c", BUILD, target)
        assert (clean.folder / "model" / f"{name}.so").exists()
        if name == "example":
            assert "0 failed" in clean.run("docc", "check-target", name, "--suite", "contract")
    finally:
        clean.pip("uninstall", "--yes", package)


def test_the_quickstart(clean):
    clean.pip("uninstall", "--yes", "docc-core")
    clean.install("docc-torch[cuda]", TORCH)
    clean.run("python", "-c", QUICKSTART)
    clean.install("docc-torch[generation]")
    clean.run("python", "-c", IMPORT_ALL, "docc-torch")
    assert "cuda (docc-target-cuda " in clean.run("docc", "targets")
