"""Loads and runs compiled code. Nothing here needs a compiler or PyTorch."""

from docc.runtime.executor import GraphExecutor
from docc.runtime.generator import Generator
from docc.runtime.sessions import Entry, Session
from docc.runtime.timing import BenchmarkResult

__all__ = ["BenchmarkResult", "Entry", "Generator", "GraphExecutor", "Session"]
