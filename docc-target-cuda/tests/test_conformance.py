"""On the stand-in driver. `docc check-target cuda` runs the same cases on a real GPU."""

import pytest

from docc.plugins import find_target
from docc.testing.gpu import StandIn

pytest_plugins = ["docc.testing.fixtures"]


@pytest.fixture(scope="module")
def target(tmp_path_factory, need):
    need("g++")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCC_CACHE_DIR", str(tmp_path_factory.mktemp("stand-in")))
        with StandIn(find_target("cuda:sm_90")).installed() as stand_in:
            yield stand_in.target


# Or plain kernels would pass for a matrix instruction that has failed its check.
@pytest.mark.filterwarnings("error::docc.errors.DoccPerformanceWarning")
def test_conformance(conformance_case, target):
    conformance_case.check(target)
