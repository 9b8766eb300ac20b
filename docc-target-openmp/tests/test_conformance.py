import pytest

from docc.plugins import find_target

pytest_plugins = ["docc.testing.fixtures"]


@pytest.fixture(scope="module", params=["openmp", "sequential"])
def target(request):
    return find_target(request.param)


def test_conformance(conformance_case, target):
    conformance_case.check(target)
