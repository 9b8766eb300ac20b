"""Operators that work element by element."""

from __future__ import annotations

import torch

from docc.errors import UnsupportedError
from docc.ops import Operand, Scalar, Tensor, activations, arithmetic, elementary, special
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
