"""Runs the passes and a target over an SDFG, and keeps the result on disk."""

from docc.compiler.driver import Compiled, compile_model, compile_sdfg, round_ahead
from docc.compiler.options import Options

__all__ = ["Compiled", "Options", "compile_model", "compile_sdfg", "round_ahead"]
