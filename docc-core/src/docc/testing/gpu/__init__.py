"""Runs what a GPU target has built on the CPU, behind a stand-in for the vendor's driver.

This is a tool for tests. Nothing in docc turns to it when a GPU is missing.
"""

from docc.testing.gpu.stand_in import StandIn

__all__ = ["StandIn"]
