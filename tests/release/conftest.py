import os
from pathlib import Path

import pytest

from docc.builder import Builder
from docc.plugins import find_target
from docc.testing.gpu import StandIn

from .releases import RELEASES, Release, find_commit

MODELS = ["static", "dynamic", "tied", "several", "built", "bfloat16", "libraries"]


def pytest_generate_tests(metafunc):
    """Unless DOCC_TEST_ALL is set, the coming release takes only the tests that no other does."""
    if "release" in metafunc.fixturenames:
        versions = [*RELEASES]
        if since := metafunc.definition.get_closest_marker("since"):
            del versions[: versions.index(*since.args)]
        made = [x for x in versions if RELEASES[x] != "HEAD" or os.environ.get("DOCC_TEST_ALL")]
        metafunc.parametrize("release", made or versions, indirect=True)


@pytest.fixture
def release(request, tmp_path_factory):
    """DOCC_TEST_RELEASES names a folder that keeps what was built, from one run to the next."""
    if not (commit := find_commit(RELEASES[request.param])):
        pytest.skip(f"needs the commit {RELEASES[request.param]}, which only a whole clone has")
    folder = os.environ.get("DOCC_TEST_RELEASES") or tmp_path_factory.getbasetemp() / "releases"
    return Release(request.param, commit, Path(folder).resolve() / commit)


@pytest.fixture(params=MODELS)
def export(request, release):
    return release.export(request.param)


@pytest.fixture(scope="package", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="package")
def todays_export(tmp_path_factory, _private_cache):
    """A model that doubles two floats. Its folder has today's headers."""
    b, folder = Builder(), tmp_path_factory.mktemp("today") / "model"
    b.output(b.input("x", (2,)) * 2)
    b.build("openmp").save(folder)
    return folder


@pytest.fixture
def gpu(need):
    """Puts the stand-in in the place of NVIDIA's driver."""
    need("g++")
    with StandIn(find_target("cuda:sm_90")).installed() as stand_in:
        yield stand_in
