"""What each ATen operator means, in terms of `docc.ops`. Importing a family fills the table."""

from docc.pytorch.lowerings import attention, indexing, layers, pointwise, reductions, views  # noqa: F401
from docc.pytorch.lowerings.decomposition import decompositions
from docc.pytorch.lowerings.resampling import whole_resampling
from docc.pytorch.lowerings.table import DTYPES, Result, lower

__all__ = ["DTYPES", "Result", "decompositions", "lower", "whole_resampling"]
