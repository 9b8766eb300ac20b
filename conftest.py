"""Skips, by name, the tests whose tools this machine lacks. Only Python and GCC are required."""

import functools
import os
import shutil
import subprocess

import pytest

OPTIONAL = ("g++", "cmake", "git")
"""A test that starts one of these is skipped if there is no such program."""


@functools.cache
def _builds_for_rocm():
    names = os.environ.get("DOCC_HIP_CC"), "amdclang", *(f"clang-{n}" for n in range(24, 16, -1))
    if not (
        clang := next((name for name in (*names, "clang") if name and shutil.which(name)), None)
    ):
        return False
    flags = ["-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpulib", "-nogpuinc"]
    flags += ["--offload-arch=gfx942", os.devnull, "-o", "-"]
    return subprocess.run([clang, *flags], capture_output=True).returncode == 0


@pytest.fixture(scope="session")
def need():
    """For tools that a test does not start itself: `need("g++")`, or `need(target=spec)`."""

    def need(*programs, target=""):
        if missing := [program for program in programs if not shutil.which(program)]:
            pytest.skip(f"needs {' and '.join(missing)}")
        if target.startswith("rocm") and not _builds_for_rocm():
            pytest.skip("needs Clang and LLD 17 or later, to build for ROCm")

    return need


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except FileNotFoundError as error:
        if error.filename in OPTIONAL and not shutil.which(error.filename):
            pytest.skip(f"needs {error.filename}")
        raise


pytest_runtest_setup = pytest_runtest_call
