"""The operators of models that arrive quantised: PT2E's Q/DQ pairs, and torchao's int4.

They become plain maps. The pass `multiply_integers` finds the products among those.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey

from docc.errors import UnsupportedError
from docc.ops import Operand, Tensor, assembly, products, reductions, views
from docc.ops.arithmetic import clamped
from docc.ops.pointwise import convert
from docc.pytorch.lowerings.table import BY_NAME, Site, aten, lowers
from docc.sdfg.dtypes import DType, float32, float64, int32, int64, uint8
from docc.sdfg.scalar import Expr, as_expr, cast, const, equal, index, op, select
from docc.sdfg.symbolic import Size

_Parameter = Callable[..., Expr]
"""Gives the scale or the zero point of the element at some indices."""


def _of_tensor(value: Operand, dtype: DType) -> _Parameter:
    if isinstance(value, Tensor):
        return lambda *_: cast(value.at(*[0] * value.rank), dtype)
    return lambda *_: as_expr(value, dtype)


def _of_channel(values: Tensor | None, axis: int, dtype: DType) -> _Parameter:
    if values is None:
        return _of_tensor(0, dtype)
    flat = views.reshape(values, values.shape[:1])
    return lambda *at: cast(flat.at(at[axis]), dtype)


def _quantize(
    site: Site, x: Tensor, scale: _Parameter, zero: _Parameter, low: int, high: int
) -> Tensor:
    """The reciprocal is rounded from the scale's own type, as PyTorch does it."""

    def element(*at: Size) -> Expr:
        units = op("rint", cast(x.at(*at), float32) * cast(1 / scale(*at), float32))
        return cast(clamped(units + cast(zero(*at), float32), low, high), site.dtype)

    return x.map(x.shape, element, site.dtype)


def _dequantize(
    site: Site, x: Tensor, scale: _Parameter, zero: _Parameter, low: int, high: int
) -> Tensor:
    def element(*at: Size) -> Expr:
        integer = clamped(x.at(*at), low, high) if _is_nibble(low, high) else x.at(*at)
        return (cast(integer, float32) - cast(zero(*at), float32)) * cast(scale(*at), float32)

    return x.map(x.shape, element, site.dtype)


def _is_nibble(low: int | None, high: int | None) -> bool:
    """Clamping such integers to their stated range shows the passes that four bits hold them."""
    return low is not None and high is not None and high - low < 16


def _per_tensor(lowering: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def entry(site: Site, x: Tensor, scale: Operand, zero: Operand, *rest: Any) -> Tensor:
        return lowering(site, x, _of_tensor(scale, float64), _of_tensor(zero, int32), *rest[:2])

    return entry


def _per_channel(lowering: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def entry(site: Site, x: Tensor, scales: Tensor, zeros: Tensor | None, *rest: Any) -> Tensor:
        axis, low, high = rest[:3]
        scale = _of_channel(scales, axis, scales.dtype.arithmetic)
        zero = _of_channel(zeros, axis, zeros.dtype if zeros is not None else int32)
        return lowering(site, x, scale, zero, low, high)

    return entry


def _choose_qparams(site: Site, x: Tensor, low: int, high: int, eps: float, _: DType) -> Any:
    least, most = (cast(end(x).at(), float32) for end in (reductions.amin, reductions.amax))
    least, most = op("min", least, 0), op("max", most, 0)
    scale = op("max", (most - least) / (high - low), eps)
    zero = clamped(low - cast(op("rint", least / scale), int32), low, high)
    results = (cast(scale, float64), cast(zero, int64))
    return [x.map(site.shape, lambda *_, value=value: value, value.dtype) for value in results]


def _choose_symmetric(site: Site, x: Tensor, low: int, high: int, eps: float, dtype: DType) -> Any:
    largest = cast(reductions.amax(abs(x)).at(), float32)
    scale = op("max", largest / ((high - low) / 2), eps)
    results = (cast(scale, float64), const(128 if dtype is uint8 else 0, int64))
    return [x.map(site.shape, lambda *_, value=value: value, value.dtype) for value in results]


BY_NAME.update(
    {
        f"quantized_decomposed::{name}": entry
        for name, entry in {
            "quantize_per_tensor": _per_tensor(_quantize),
            "quantize_per_tensor.tensor": _per_tensor(_quantize),
            "quantize_per_channel": _per_channel(_quantize),
            "dequantize_per_tensor": _per_tensor(_dequantize),
            "dequantize_per_tensor.tensor": _per_tensor(_dequantize),
            "dequantize_per_channel": _per_channel(_dequantize),
            "choose_qparams.tensor": _choose_qparams,
            "choose_qparams_symmetric.tensor": _choose_symmetric,
        }.items()
    }
)


def composites() -> dict[Any, Callable[..., Any]]:
    """torchao's own operators, once it is imported, with better ways to break them up."""
    names = "choose_qparams_affine", "quantize_affine", "dequantize_affine"
    operators = (
        getattr(torch.ops.torchao, x).default for x in names if hasattr(torch.ops.torchao, x)
    )
    return {operator: partial(_break_up, operator) for operator in operators}


def _break_up(operator: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip((a.name for a in operator._schema.arguments[1:]), args, strict=False)) | kwargs
    low, high = given.get("quant_min"), given.get("quant_max")
    if not x.is_floating_point() and _is_nibble(low, high):
        x = x.clamp(low, high)
    # It asks whether a dimension with blocks of 1 has the size 1, and does the same either way.
    pairs = zip(x.shape, given["block_size"], strict=True)
    dynamic: list[Any] = [(size, block) for size, block in pairs if isinstance(size, torch.SymInt)]
    is_idle = dynamic and all(isinstance(block, int) and block == 1 for _, block in dynamic)
    with dynamic[0][0].node.shape_env.suppress_guards() if is_idle else nullcontext():
        return operator._op_dk(DispatchKey.CompositeImplicitAutograd, x, *args, **kwargs)


@lowers(aten._weight_int4pack_mm_for_cpu)
def _int4_matmul(site: Site, x: Tensor, packed: Tensor, group: int, scales: Tensor) -> Tensor:
    """The bytes are in blocks of columns, in an order that suits PyTorch's kernel for this CPU."""
    capability = torch.backends.cpu.get_cpu_capability()
    width, columns, depth = 64 if capability == "AVX512" else 32, packed.shape[0], x.shape[1]
    if not isinstance(columns, int):
        raise UnsupportedError("the number of columns is symbolic")
    whole, flat = columns - columns % width, views.reshape(packed, (columns * packed.shape[1],))

    def nibble(start: int, size: int) -> Callable[[Size, Size], Expr]:
        def element(n: Size, k: Size) -> Expr:
            # A whole block for AVX pairs its two halves. Any other pairs neighbours.
            block, lane, half = n // size, n % size, size // 2
            is_split = size == width and capability in ("AVX2", "AVX512")
            byte, is_high = (lane % half, lane // half) if is_split else (lane // 2, lane % 2)
            pair = flat.at(start * (depth // 2) + (block * depth + k) * half + byte)
            return select(equal(index(is_high), 0), pair, op("shr", pair, 4))

        return element

    blocks = [(0, whole, width), (whole, columns - whole, columns - whole)]
    parts = [x.view((n, depth), nibble(start, size), uint8) for start, n, size in blocks if n]
    integers = assembly.cat(parts, 0)

    def weight(k: Size, n: Size) -> Expr:
        scale, offset = (scales.wide(k // group, n, which) for which in (0, 1))
        return (cast(integers.at(n, k) & 15, float32) - 8) * scale + offset

    return products.matmul(convert(x, float32), x.map((depth, columns), weight, float32))
