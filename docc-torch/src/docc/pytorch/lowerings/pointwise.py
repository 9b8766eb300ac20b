"""Operators that work element by element."""

from __future__ import annotations

import torch

from docc.errors import UnsupportedError
from docc.ops import (
    Operand,
    Scalar,
    Tensor,
    activations,
    arithmetic,
    elementary,
    polynomials,
    special,
)
from docc.ops.creation import full
from docc.ops.pointwise import Pointwise, converted, where
from docc.pytorch.lowerings.table import (
    Entry,
    Operators,
    Site,
    aten,
    common_type,
    entries,
    lowers,
    require_fit,
    torch_dtype,
)
from docc.sdfg.dtypes import float64


def _in_result_type(operator: Pointwise) -> Entry:
    return lambda site, *operands: operator(
        *operands, dtype=common_type(*operands) if operator.predicate else site.dtype
    )


def _named_alike(module: object, names: str) -> dict[Operators, Pointwise]:
    return {getattr(aten, name): getattr(module, name) for name in names.split()}


_OPERATORS: dict[Operators, Pointwise] = {
    **_named_alike(arithmetic, "add sub mul neg reciprocal sign lerp addcmul addcdiv copysign"),
    **_named_alike(arithmetic, "floor_divide remainder fmod floor ceil trunc frac angle"),
    **_named_alike(arithmetic, "maximum minimum fmax fmin eq ne lt le gt ge isnan isinf signbit"),
    **_named_alike(arithmetic, "logical_and logical_or logical_xor logical_not"),
    **_named_alike(arithmetic, "bitwise_and bitwise_or bitwise_xor bitwise_not"),
    aten.abs: arithmetic.absolute,
    aten.sgn: arithmetic.sign,
    (aten.div.Tensor, aten.div.Scalar): arithmetic.div,
    aten.round.default: arithmetic.rint,
    aten.round.decimals: arithmetic.round_to,
    (aten.bitwise_left_shift, aten.__lshift__): arithmetic.shift_left,
    (aten.bitwise_right_shift, aten.__rshift__): arithmetic.shift_right,
    **_named_alike(elementary, "exp exp2 expm1 log log2 log10 log1p logaddexp xlogy sqrt rsqrt"),
    **_named_alike(elementary, "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"),
    **_named_alike(elementary, "hypot sinc erf erfc lgamma"),
    aten.digamma: special.digamma,
    aten.special_erfcx: special.erfcx,
    aten.special_spherical_bessel_j0: special.spherical_bessel_j0,
    (aten.i0, aten.special_modified_bessel_i0): special.bessel_i(0),
    (aten.special_i1, aten.special_modified_bessel_i1): special.bessel_i(1),
    aten.special_modified_bessel_k0: special.bessel_k(0),
    aten.special_modified_bessel_k1: special.bessel_k(1),
    aten.special_scaled_modified_bessel_k0: special.bessel_k(0, scaled=True),
    aten.special_scaled_modified_bessel_k1: special.bessel_k(1, scaled=True),
    aten.special_i0e: special.bessel_i(0, scaled=True),
    aten.special_i1e: special.bessel_i(1, scaled=True),
    **_named_alike(activations, "relu leaky_relu threshold sigmoid silu mish elu softplus"),
    **_named_alike(activations, "hardtanh hardsigmoid hardswish hardshrink softshrink"),
    aten._prelu_kernel: activations.leaky_relu,
}
entries({operators: _in_result_type(operator) for operators, operator in _OPERATORS.items()})

_DIVISIONS = {
    None: arithmetic.div,
    "floor": arithmetic.floor_divide,
    "trunc": arithmetic.trunc_divide,
}
_GELUS = {"none": activations.gelu, "tanh": activations.gelu_tanh}

entries(
    {
        (aten.div.Tensor_mode, aten.div.Scalar_mode): (
            lambda site, a, b, mode: _DIVISIONS[mode](a, b, dtype=site.dtype)
        ),
        aten.rsub: lambda site, a, b, alpha: arithmetic.sub(b, a, alpha, dtype=site.dtype),
        aten.gelu: lambda _, x, approximate: _GELUS[approximate](x),
        aten.logit: lambda site, x, eps: elementary.logit(
            *([x] if eps is None or eps < 0 else [x, eps]), dtype=site.dtype
        ),
        aten.erfinv: lambda site, x: special.erfinv(converted(x, site.dtype)),
        aten.special_ndtri: lambda site, x: special.ndtri(converted(x, site.dtype)),
        aten.frexp.Tensor: lambda _, x: elementary.frexp(x),
        aten.log_sigmoid_forward: lambda site, x: (activations.log_sigmoid(x), None),
        aten.where.self: lambda site, condition, a, b: where(condition, a, b, site.dtype),
    }
)


@lowers(aten.clamp, aten.clamp_min)
def _clamp(site: Site, x: Tensor, low: Operand | None, high: Operand | None = None) -> Tensor:
    require_fit(site.dtype, low, high)
    if low is not None:
        x = arithmetic.maximum(x, low, dtype=site.dtype)
    return x if high is None else arithmetic.minimum(x, high, dtype=site.dtype)


@lowers(aten.clamp_max)
def _clamp_max(site: Site, x: Tensor, high: Operand) -> Tensor:
    return _clamp(site, x, None, high)


@lowers(aten.masked_fill)
def _masked_fill(site: Site, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    require_fit(site.dtype, value)
    return where(mask, value, x, site.dtype)


@lowers(aten.pow)
def _power(site: Site, base: Operand, exponent: Operand) -> Tensor:
    if isinstance(exponent, int) and exponent < 0 and not site.dtype.is_float:
        raise UnsupportedError("integers have no negative powers")
    return arithmetic.power(base, exponent, dtype=site.dtype)


@lowers(aten.ldexp.Tensor)
def _ldexp(site: Site, x: Tensor, exponent: Tensor) -> Tensor:
    if x.dtype.is_float and not exponent.dtype.is_float:
        return elementary.ldexp(x, exponent, dtype=float64)
    return x * arithmetic.power(2.0, exponent, dtype=site.dtype)


def _require_floats(*operands: Operand) -> None:
    """Large integers meet poles and overflows, where PyTorch's results come from its rounding."""
    if not any(isinstance(x, Tensor) and x.dtype.is_float for x in operands):
        raise UnsupportedError("docc has this function for floats only")


@lowers(aten.special_zeta)
def _zeta(site: Site, s: Operand, q: Operand) -> Tensor:
    _require_floats(s, q)
    return special.zeta(s, q, dtype=site.dtype)


@lowers(aten.polygamma)
def _polygamma(site: Site, n: int, x: Tensor) -> Tensor:
    _require_floats(x)
    if not isinstance(n, int) or not 0 <= n <= 20:
        raise UnsupportedError("docc has polygamma up to the order 20")
    return special.polygamma(n)(x, dtype=site.dtype)


def _polynomial(family: polynomials.Family, is_shifted: bool = False) -> Entry:
    def entry(site: Site, *operands: Operand) -> Tensor:
        _require_floats(*operands)
        x, degrees = (
            converted(x, site.dtype)
            if isinstance(x, Tensor)
            else full(site.graph, [], x, site.dtype)
            for x in operands
        )
        return family(2 * converted(x, float64) - 1 if is_shifted else x, degrees)

    return entry


entries(
    {
        aten.special_chebyshev_polynomial_t: _polynomial(polynomials.chebyshev_t),
        aten.special_chebyshev_polynomial_u: _polynomial(polynomials.chebyshev_u),
        aten.special_chebyshev_polynomial_v: _polynomial(polynomials.chebyshev_v),
        aten.special_chebyshev_polynomial_w: _polynomial(polynomials.chebyshev_w),
        aten.special_hermite_polynomial_h: _polynomial(polynomials.hermite_h),
        aten.special_hermite_polynomial_he: _polynomial(polynomials.hermite_he),
        aten.special_laguerre_polynomial_l: _polynomial(polynomials.laguerre_l),
        aten.special_legendre_polynomial_p: _polynomial(polynomials.legendre_p),
        aten.special_shifted_chebyshev_polynomial_t: _polynomial(polynomials.chebyshev_t, True),
        aten.special_shifted_chebyshev_polynomial_u: _polynomial(polynomials.chebyshev_u, True),
        aten.special_shifted_chebyshev_polynomial_v: _polynomial(polynomials.chebyshev_v, True),
        aten.special_shifted_chebyshev_polynomial_w: _polynomial(polynomials.chebyshev_w, True),
    }
)


@lowers(aten.nan_to_num)
def _nan_to_num(site: Site, x: Tensor, *stand_ins: Scalar | None) -> Tensor:
    if not x.dtype.is_float:
        return x
    info = torch.finfo(torch_dtype(x.dtype))
    pairs = zip(stand_ins, (0.0, info.max, info.min), strict=True)
    return arithmetic.nan_to_num(x, *(usual if given is None else given for given, usual in pairs))


@lowers(aten.nextafter)
def _nextafter(site: Site, x: Tensor, towards: Tensor) -> Tensor:
    if site.dtype.is_half:
        raise UnsupportedError(f"docc has no nextafter for {site.dtype}")
    return elementary.nextafter(x, towards, dtype=site.dtype)
