"""Lets any test say which programs it needs, so that a machine without one skips it by name."""

import shutil

import pytest


def _need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*programs): skip the test unless all are on PATH")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        _need(*marker.args)


@pytest.fixture(scope="session")
def need():
    """`need("g++")` does the marker's work in a fixture, or in the middle of a test."""
    return _need
