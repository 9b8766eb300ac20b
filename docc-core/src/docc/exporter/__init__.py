"""Turns an SDFG into a model that runs on its own. Front ends describe it by an `Interface`."""

from docc.exporter.folder import check_destination, write_folder
from docc.exporter.formulas import Dimension, Formula
from docc.exporter.interface import Interface, Param
from docc.exporter.libraries import compile_bundle

__all__ = [
    "Dimension",
    "Formula",
    "Interface",
    "Param",
    "check_destination",
    "compile_bundle",
    "write_folder",
]
