"""What each kernel of a compiled program is, and how its time compares with the machine's limits.

A `Recorder` compiles one graph and times its calls. A `Report` shows the graphs of one model.
"""

from docc.report.machine import Machine
from docc.report.precision import measure_rounding
from docc.report.recorder import Recorder
from docc.report.records import Array, Floor, GraphRecord, Kernel, Layer, Rounding
from docc.report.report import Report

__all__ = [
    "Array",
    "Floor",
    "GraphRecord",
    "Kernel",
    "Layer",
    "Machine",
    "Recorder",
    "Report",
    "Rounding",
    "measure_rounding",
]
