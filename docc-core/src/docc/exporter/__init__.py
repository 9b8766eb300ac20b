"""Turns a `Model` into a folder that runs on its own."""

from docc.exporter.folder import Extras, check_destination, write_folder
from docc.exporter.libraries import compile_bundle
from docc.exporter.rounding import round_weights

__all__ = ["Extras", "check_destination", "compile_bundle", "round_weights", "write_folder"]
