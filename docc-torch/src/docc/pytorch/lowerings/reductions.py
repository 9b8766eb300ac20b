"""Reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from docc.ops import Scalar, Tensor, distances, reductions, scattering
from docc.pytorch.lowerings.table import Entry, Site, aten, direct, entries

# For most operators an empty list of dimensions means all of them, hence `dims or None`.
entries(
    {
        aten.sum.default: lambda site, x, _: reductions.total(x, dtype=site.dtype),
        aten.sum.dim_IntList: (
            lambda site, x, dims, keep, _: reductions.total(x, dims or None, keep, site.dtype)
        ),
        aten.prod.default: lambda site, x, _: reductions.prod(x, dtype=site.dtype),
        aten.prod.dim_int: lambda site, x, dim, keep, _: reductions.prod(x, dim, keep, site.dtype),
        aten.logsumexp.default: lambda site, x, dims, keep: reductions.logsumexp(
            reductions.as_floats(x, site.dtype), dims or None, keep
        ),
        aten.mean.default: lambda site, x, _: reductions.mean(x, dtype=site.dtype),
        aten.mean.dim: (
            lambda site, x, dims, keep, _: reductions.mean(x, dims or None, keep, site.dtype)
        ),
    }
)

direct(
    {
        (aten.any.default, aten.any.dim, aten.any.dims): reductions.any_true,
        (aten.all.default, aten.all.dim, aten.all.dims): reductions.all_true,
        aten.max.default: reductions.amax,
        aten.min.default: reductions.amin,
        aten.amax: lambda x, dims, keep: reductions.amax(x, dims or None, keep),
        aten.amin: lambda x, dims, keep: reductions.amin(x, dims or None, keep),
        aten.aminmax: lambda *arguments: (reductions.amin(*arguments), reductions.amax(*arguments)),
        aten._cdist_forward: lambda a, b, order, _: distances.cdist(a, b, order),
        aten._pdist_forward: distances.pdist,
        aten.dist: lambda a, b, order: reductions.vector_norm(a - b, order),
        aten.histc: scattering.histogram,
        aten.argmax: reductions.argmax,
        aten.argmin: reductions.argmin,
        aten.linalg_vector_norm: lambda x, order, dims, keep, dtype: reductions.vector_norm(
            x, order, dims or None, keep, dtype
        ),
    }
)


def _spread(measure: Callable[..., Tensor], with_mean: bool) -> Entry:
    def entry(
        site: Site, x: Tensor, dims: Sequence[int] | None, correction: Scalar | None, keep: bool
    ) -> list[Tensor]:
        spread = measure(x, dims or None, 1 if correction is None else correction, keep)
        return [spread, reductions.mean(x, dims or None, keep)] if with_mean else [spread]

    return entry


entries(
    {
        aten.var.correction: _spread(reductions.var, with_mean=False),
        aten.std.correction: _spread(reductions.std, with_mean=False),
        aten.var_mean.correction: _spread(reductions.var, with_mean=True),
        aten.std_mean.correction: _spread(reductions.std, with_mean=True),
    }
)
