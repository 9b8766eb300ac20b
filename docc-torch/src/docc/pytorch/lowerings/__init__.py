"""What each ATen operator means, in terms of `docc.ops`. Importing a family fills the table."""

from docc.pytorch.lowerings import (  # noqa: F401
    attention,
    gpu,
    indexing,
    layers,
    matrices,
    pointwise,
    reductions,
    views,
    vision,
)
from docc.pytorch.lowerings.complex_numbers import PARTS, lower_complex
from docc.pytorch.lowerings.composites import counts_from_zero, whole_operators, whole_recurrence
from docc.pytorch.lowerings.decomposition import decompositions
from docc.pytorch.lowerings.table import DTYPES, Result, lower

__all__ = [
    "DTYPES",
    "PARTS",
    "Result",
    "counts_from_zero",
    "decompositions",
    "lower",
    "lower_complex",
    "whole_operators",
    "whole_recurrence",
]
