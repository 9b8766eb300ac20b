"""Embedding bags: runs of rows from a table, each reduced to one row."""

from __future__ import annotations

import math

from docc.errors import GraphError
from docc.ops.arithmetic import eq, isnan, maximum, ne
from docc.ops.creation import arange, full
from docc.ops.indexing import embedding
from docc.ops.pointwise import convert, converted, where
from docc.ops.scattering import index_update
from docc.ops.sequences import cumsum
from docc.ops.tensor import Tensor
from docc.ops.views import narrow, unsqueeze
from docc.sdfg.dtypes import int64
from docc.sdfg.symbolic import Size


def embedding_bag(
    table: Tensor,
    indices: Tensor,
    starts: Tensor,
    how: str = "mean",
    weights: Tensor | None = None,
    padding: Size = -1,
) -> Tensor:
    """The "sum", "mean" or "max" of the rows from each of `starts` to the next.

    An index equal to `padding` is left out, and an empty bag gives zeros.
    """
    if (table.rank, indices.rank, starts.rank) != (2, 1, 1) or how not in ("sum", "mean", "max"):
        raise GraphError(f"cannot take the {how} of {indices} from {table} in the bags {starts}")
    graph, length, count = table.graph, indices.shape[0], starts.shape[0]
    openings = index_update(full(graph, [length + 1], 0, int64), 0, starts, 1, "add")
    # What is left out goes to one bag more, which is dropped at the end.
    bags = where(eq(indices, padding), count, cumsum(narrow(openings, 0, 0, length), 0) - 1)
    rows = converted(embedding(table, indices), table.dtype.arithmetic)
    if weights is not None:
        rows = rows * unsqueeze(weights, 1)
    empty = full(graph, (count + 1, table.shape[1]), 0, rows.dtype)
    if how == "max":
        result = index_update(empty, 0, bags, _first_nans(rows, bags, count), "max", False)
    else:
        result = index_update(empty, 0, bags, rows, "add")
    if how == "mean":
        sizes = index_update(full(graph, [count + 1], 0, int64), 0, bags, 1, "add")
        result = result / unsqueeze(maximum(sizes, 1), 1)
    return convert(narrow(result, 0, 0, count), table.dtype)


def _first_nans(rows: Tensor, bags: Tensor, count: Size) -> Tensor:
    """PyTorch replaces a maximum only by a larger value, so it sees a NaN only in a first row."""
    places = arange(rows.graph, bags.shape[0])
    firsts = index_update(full(rows.graph, [count + 1], 0, int64), 0, bags, places, "min", False)
    later = unsqueeze(ne(embedding(firsts, bags), places), 1)
    return where(later & isnan(rows), -math.inf, rows)
