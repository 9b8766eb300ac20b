"""Tools for testing passes and targets against the interpreter."""

from docc.testing.harness import assert_matches_interpreter, execute, random_inputs

__all__ = ["assert_matches_interpreter", "execute", "random_inputs"]
