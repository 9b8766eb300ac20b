from docc.plugins import find_target

pytest_plugins = ["docc.testing.fixtures"]


def test_conformance(conformance_case):
    conformance_case.check(find_target("example"))
