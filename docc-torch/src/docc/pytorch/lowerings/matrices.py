"""`torch.linalg`, for small matrices. The factors that only a backward pass reads are left out."""

from __future__ import annotations

from docc.errors import UnsupportedError
from docc.ops import Tensor, arithmetic, assembly, elementary, matrices, reductions, views
from docc.ops.matrices import identity, transposed
from docc.pytorch.lowerings.table import Lowered, Site, aten, direct, lowers


def _turned(a: Tensor, is_turned: bool) -> Tensor:
    return transposed(a) if is_turned else a


def _usual(pivots: bool = True, raises: bool = False) -> None:
    if raises or not pivots:
        raise UnsupportedError("docc always pivots, and leaves `check_errors` to PyTorch")


direct(
    {
        aten.linalg_solve_triangular.default: lambda a, b, upper, left, unit: _turned(
            matrices.solve_triangular(
                _turned(a, not left), _turned(b, not left), upper == left, unit
            ),
            not left,
        ),
        aten.cholesky_solve.default: (
            lambda b, a, upper: matrices.cholesky_solve(_turned(a, upper), b)
        ),
        aten.linalg_lu_solve.default: lambda lu, pivots, b, left, adjoint: _turned(
            matrices.lu_solve(lu, pivots, _turned(b, not left), adjoint == left), not left
        ),
        aten._linalg_det.default: (
            lambda a: (reductions.prod(matrices.determinant_factors(a), -1), None, None)
        ),
        aten.geqrf.default: matrices.householder,
        aten.linalg_householder_product.default: (
            lambda a, scales: matrices.reflect(a, scales, identity(a, a.shape[-1]))
        ),
        aten.ormqr.default: lambda a, scales, x, left, transpose: _turned(
            matrices.reflect(a, scales, _turned(x, not left), transpose == left), not left
        ),
        aten.linalg_matrix_exp.default: matrices.exponential,
    }
)


@lowers(aten.triangular_solve.default)
def _triangular_solve(site: Site, b: Tensor, a: Tensor, *options: bool) -> Lowered:
    upper, transpose, unit = options
    x = matrices.solve_triangular(_turned(a, transpose), b, upper != transpose, unit)
    return x, views.expand(a, site.result(1).shape)


@lowers(aten.linalg_cholesky_ex.default)
def _cholesky(site: Site, a: Tensor, upper: bool, raises: bool) -> Lowered:
    _usual(raises=raises)
    lower, failure = matrices.cholesky(_turned(a, upper))
    return _turned(lower, upper), failure


@lowers(aten.linalg_lu_factor_ex.default)
def _lu_factor(site: Site, a: Tensor, pivots: bool, raises: bool) -> Lowered:
    _usual(pivots, raises)
    return matrices.lu_factor(a)


@lowers(aten.linalg_lu.default)
def _lu(site: Site, a: Tensor, pivots: bool) -> Lowered:
    _usual(pivots)
    return matrices.lu_unpack(*matrices.lu_factor(a)[:2])


@lowers(aten.lu_unpack.default)
def _lu_unpack(site: Site, lu: Tensor, pivots: Tensor, has_data: bool, has_order: bool) -> Lowered:
    parts = zip(matrices.lu_unpack(lu, pivots), (has_order, has_data, has_data), strict=True)
    return [x if is_wanted else lu.view([0], lu.at) for x, is_wanted in parts]


@lowers(aten.linalg_inv_ex.default)
def _inverse(site: Site, a: Tensor, raises: bool) -> Lowered:
    _usual(raises=raises)
    lu, pivots, failure = matrices.lu_factor(a)
    return matrices.lu_solve(lu, pivots, identity(a)), failure


@lowers(aten._linalg_solve_ex.default)
def _solve(site: Site, a: Tensor, b: Tensor, left: bool, raises: bool) -> Lowered:
    _usual(raises=raises)
    lu, pivots, failure = matrices.lu_factor(a)
    b = views.unsqueeze(b, -1) if len(site.shape) < a.rank else b
    x = _turned(matrices.lu_solve(lu, pivots, _turned(b, not left), not left), not left)
    return views.reshape(x, site.shape), None, None, failure


@lowers(aten._linalg_slogdet.default)
def _slogdet(site: Site, a: Tensor) -> Lowered:
    factors = matrices.determinant_factors(a)
    size = reductions.total(elementary.log(abs(factors)), -1)
    return reductions.prod(arithmetic.sign(factors), -1), size, None, None


@lowers(aten.linalg_qr.default)
def _qr(site: Site, a: Tensor, mode: str) -> Lowered:
    packed, scales = matrices.householder(a)
    r = assembly.triu(views.narrow(packed, -2, 0, site.result(1).shape[-2]), 0)
    if mode == "r":
        return a.view([0], a.at), r
    return matrices.reflect(packed, scales, identity(a, site.shape[-1])), r
