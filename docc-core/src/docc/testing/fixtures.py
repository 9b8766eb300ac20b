"""The conformance kit for pytest.

pytest_plugins = ["docc.testing.fixtures"]

def test_conformance(conformance_case):
    conformance_case.check(find_target("example"))
"""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from docc.testing.conformance import CASES, Case

__all__ = ["conformance_case"]


@pytest.fixture(params=CASES, ids=str)
def conformance_case(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Case]:
    """Each case in turn. It compiles afresh, and the SDFG is verified after each pass."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCC_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "docc-conformance"))
        patch.setenv("DOCC_DEBUG", "verify", prepend=",")
        yield request.param
