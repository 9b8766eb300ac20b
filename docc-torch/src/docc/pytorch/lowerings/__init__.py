"""What each ATen operator means, in terms of `docc.ops`. Importing a family fills the table."""

from docc.pytorch.lowerings import (  # noqa: F401
    attention,
    gpu,
    indexing,
    layers,
    pointwise,
    reductions,
    views,
)
from docc.pytorch.lowerings.composites import whole_operators, whole_recurrence
from docc.pytorch.lowerings.decomposition import decompositions
from docc.pytorch.lowerings.table import DTYPES, Result, lower

__all__ = ["DTYPES", "Result", "decompositions", "lower", "whole_operators", "whole_recurrence"]
