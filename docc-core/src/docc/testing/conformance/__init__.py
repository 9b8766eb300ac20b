"""Checks a target against the interpreter. `docc check-target` and `docc.testing.fixtures` run it.

`scalars` and `tensors` hold programs, many to one compilation, and `contract` holds what a library
must do besides computing.
"""

from docc.testing.conformance import contract, scalars, tensors
from docc.testing.conformance.suite import Case, Suite

__all__ = ["CASES", "SUITES", "Case", "Suite"]

SUITES: tuple[Suite, ...] = (*contract.SUITES, *scalars.SUITES, *tensors.SUITES)
CASES = tuple(Case(suite, name) for suite in SUITES for name in suite.names)
