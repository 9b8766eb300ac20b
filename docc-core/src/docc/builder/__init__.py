"""Builds and compiles graphs without PyTorch."""

from docc.builder.builder import Builder
from docc.builder.program import Program
from docc.builder.values import Value

__all__ = ["Builder", "Program", "Value"]
