"""Concatenation, padding, gathering, scattering, scans and sorting."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from docc.errors import UnsupportedError
from docc.ops import (
    Operand,
    Tensor,
    assembly,
    bags,
    creation,
    indexing,
    reductions,
    scattering,
    selecting,
    sequences,
)
from docc.ops.pointwise import where
from docc.ops.views import expand, narrow, reshape
from docc.pytorch.lowerings.selecting import fills_a_mask, is_mask
from docc.pytorch.lowerings.table import Lowered, Site, aten, common_type, direct, entries, lowers

_UPDATES = {
    **{"sum": "add", "prod": "mul", "amax": "max", "amin": "min", "mean": "mean"},
    **{"add": "add", "multiply": "mul"},
}


direct(
    {
        aten.constant_pad_nd: lambda x, margins, value: assembly.pad(x, margins, value=value),
        (aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d): (
            partial(assembly.pad, mode="reflect")
        ),
        (aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d): (
            partial(assembly.pad, mode="replicate")
        ),
        aten.slice_scatter: assembly.slice_scatter,
        aten.select_scatter: assembly.select_scatter,
        aten.diagonal_scatter: assembly.diagonal_scatter,
        aten.as_strided_scatter: scattering.as_strided_scatter,
        aten.nonzero_static: scattering.nonzero,
        aten.tril: assembly.tril,
        aten.triu: assembly.triu,
        aten.embedding: lambda table, indices, *_: indexing.embedding(table, indices),
        aten.gather.default: lambda x, dim, indices, _: indexing.gather(x, dim, indices),
        aten.take: lambda x, indices: indexing.index_select(
            selecting.flat(x), 0, indices, wrap=True
        ),
        (aten.scatter.src, aten.scatter.value): scattering.scatter,
        (aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce): (
            lambda x, dim, indices, values, how, include_self=True: scattering.scatter(
                x, dim, indices, values, _UPDATES[how], include_self
            )
        ),
        aten.scatter_add.default: partial(scattering.scatter, how="add"),
        aten.index_copy.default: scattering.index_update,
        (aten.index_fill.int_Scalar, aten.index_fill.int_Tensor): (
            partial(scattering.index_update, wrap=True)
        ),
        aten.index_reduce: lambda x, dim, indices, values, how, include_self: (
            scattering.index_update(x, dim, indices, values, _UPDATES[how], include_self)
        ),
        aten.cumsum.default: sequences.cumsum,
        aten.cumprod.default: sequences.cumprod,
        aten.logcumsumexp.default: sequences.logcumsumexp,
        aten.mode.default: sequences.mode,
        aten.cummax.default: sequences.cummax,
        aten.cummin.default: sequences.cummin,
        aten.max.dim: sequences.max_along,
        aten.min.dim: sequences.min_along,
        aten.sort.default: sequences.sort,
        aten.sort.stable: lambda x, _, dim, descending: sequences.sort(x, dim, descending),
        aten.topk: lambda x, k, dim, largest, _: sequences.topk(x, k, dim, largest),
        aten.kthvalue.default: sequences.kthvalue,
        aten.median.dim: sequences.median,
        aten.median.default: lambda x: sequences.median(selecting.flat(x))[0],
        aten.nanmedian.dim: partial(sequences.median, skip_nan=True),
        aten.nanmedian.default: lambda x: sequences.median(selecting.flat(x), skip_nan=True)[0],
    }
)

entries(
    {
        aten.index_select.default: lambda site, x, dim, indices: reshape(
            indexing.index_select(x, dim, indices), site.shape
        ),
        aten.masked_scatter: lambda site, x, mask, source: scattering.masked_scatter(
            expand(x, site.shape), mask, source
        ),
    }
)


@lowers(aten.cat.default)
def _cat(site: Site, tensors: Sequence[Tensor], dim: int) -> Tensor:
    # PyTorch lets a tensor of the shape [0] stand among tensors of any shape.
    pieces = [x for x in tensors if x.shape != (0,)] or tensors
    return assembly.cat(pieces, dim if pieces[0].shape != (0,) else 0)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if any(map(is_mask, indices)):
        raise UnsupportedError("how many elements a mask picks depends on data")
    return indexing.index_by(x, indices)


@lowers(aten.index_put.default, aten._unsafe_index_put)
def _index_put(
    site: Site, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    if not any(map(is_mask, indices)):
        return scattering.index_put(x, indices, values, accumulate)
    if not fills_a_mask(x, indices, values):
        raise UnsupportedError("how many elements a mask picks depends on data")
    ((start, mask),) = [(dim, mask) for dim, mask in enumerate(indices) if mask is not None]
    trailing = x.rank - start - mask.rank
    shape = (1,) * (start + 1 + trailing - values.rank) + values.shape
    values = reshape(values, (*shape[:start], *[1] * mask.rank, *shape[start + 1 :]))
    mask = reshape(mask, (*mask.shape, *[1] * trailing))
    return where(mask, x + values if accumulate else values, x, x.dtype)


@lowers(aten.index_add.default)
def _index_add(site: Site, x: Tensor, dim: int, indices: Tensor, *rest: Any) -> Tensor:
    values, alpha = rest
    return scattering.index_update(x, dim, indices, values * creation.scalar(alpha, x.dtype), "add")


@lowers(aten.put)
def _put(site: Site, x: Tensor, indices: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    how = "add" if accumulate else "set"
    return reshape(
        scattering.index_update(
            selecting.flat(x), 0, indices, selecting.flat(values), how, wrap=True
        ),
        x.shape,
    )


@lowers(aten._embedding_bag, aten._embedding_bag_forward_only)
def _embedding_bag(site: Site, table: Tensor, indices: Tensor, *rest: Any) -> Lowered:
    offsets, _, mode, _, weights, _, padding = rest
    starts, how = narrow(offsets, 0, 0, site.shape[0]), ("sum", "mean", "max")[mode]
    # The further results are notes for the backward pass, which differ between PyTorch's kernels.
    return bags.embedding_bag(table, indices, starts, how, weights, padding), None, None, None


@lowers(aten.embedding_renorm.default)
def _embedding_renorm(site: Site, table: Tensor, indices: Tensor, *rest: float) -> Tensor:
    (largest, order), rows = rest, selecting.flat(indices)
    values = indexing.index_select(table, 0, rows, wrap=True)
    norms = reductions.vector_norm(values, order, 1, True)
    values = where(norms > largest, values * (largest / (norms + 1e-7)), values)
    return scattering.index_update(table, 0, rows, values, wrap=True)


@lowers(aten.searchsorted)
def _searchsorted(site: Site, edges: Tensor, values: Operand, *options: Any) -> Tensor:
    _, right, side, sorter = options
    if sorter is not None:
        edges = indexing.gather(edges, -1, sorter)
    if not isinstance(values, Tensor):
        values = creation.full(site.graph, [], values, common_type(edges, values))
    return sequences.searchsorted(edges, values, right or side == "right")


@lowers(aten.bucketize)
def _bucketize(site: Site, values: Operand, edges: Tensor, narrow: bool, right: bool) -> Tensor:
    return _searchsorted(site, edges, values, narrow, right, None, None)
