"""Operators that take or give complex tensors, in terms of the real and the imaginary part."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from docc.errors import GraphError, UnsupportedError
from docc.ops import Tensor, creation, elementary, fourier, views
from docc.ops.fourier import Complex
from docc.ops.pointwise import converted
from docc.pytorch.lowerings.table import Result, Site, arguments_of, aten, fitted, lower, overloads
from docc.sdfg import Graph
from docc.sdfg.dtypes import float32, float64
from docc.sdfg.symbolic import Size, volume

PARTS = {torch.complex64: float32, torch.complex128: float64}
"""The type of each complex type's parts."""

_PART_BY_PART = {
    *overloads((aten.alias, aten.clone, aten.detach, aten.view.default, aten._unsafe_view)),
    *overloads((aten.permute, aten.t, aten.transpose.int, aten.squeeze, aten.unsqueeze)),
    *overloads(
        (aten.expand, aten.slice.Tensor, aten.select.int, aten.unfold, aten.flip, aten.roll)
    ),
    *overloads((aten.index_select.default, aten.neg)),
}
"""Each treats the two parts of its first argument alike, and has no other complex one."""


def lower_complex(
    graph: Graph, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Result
) -> Complex | Tensor:
    """For a complex result, `result` describes each of its parts."""
    if op in _PART_BY_PART:
        return _each(graph, op, args, kwargs, result)
    if not isinstance(op, OpOverload) or op not in _TABLE:
        raise UnsupportedError("docc has no lowering for it on complex numbers")
    try:
        value = _TABLE[op](Site(graph, [result]), *arguments_of(op, args, kwargs))
    except GraphError as error:
        raise UnsupportedError(f"{op}: {error}") from error
    if isinstance(value, Complex):
        return value.each(lambda part: fitted(op, part, result))
    return fitted(op, value, result)


def _each(
    graph: Graph, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Result
) -> Complex:
    def part(pick: Callable[[Complex], Tensor]) -> Tensor:
        lowered = lower(graph, op, tree_map_only(Complex, pick, list(args)), kwargs, result)
        assert isinstance(lowered, Tensor)
        return lowered

    return Complex(part(lambda z: z.real), part(lambda z: z.imag))


def _promoted(site: Site, x: Any) -> Complex:
    """An operand of any kind, as complex numbers of the result's type."""
    if isinstance(x, Complex | Tensor):
        return Complex.of(x).each(lambda part: converted(part, site.dtype))
    parts = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
    return Complex(*(creation.full(site.graph, (), part, site.dtype) for part in parts))


def _linear(op: OpOverload) -> Callable[..., Complex]:
    """For a sum of some kind, whose first argument is complex and gives the result's type."""

    def entry(site: Site, x: Any, *rest: Any) -> Complex:
        operands = [_promoted(site, y) for y in x] if isinstance(x, list) else _promoted(site, x)
        if any(isinstance(y, torch.dtype | complex) for y in rest):
            raise UnsupportedError("docc has no lowering for these arguments on complex numbers")
        return _each(site.graph, op, [operands, *rest], {}, site.result(0))

    return entry


def _add(site: Site, a: Any, b: Any, alpha: Any, subtracts: bool = False) -> Complex:
    a, b = _promoted(site, a), _promoted(site, b)
    b = b if alpha == 1 else b * _promoted(site, alpha)
    b = b.each(Tensor.__neg__) if subtracts else b
    return Complex(a.real + b.real, a.imag + b.imag)


def _divide(site: Site, a: Any, b: Any) -> Complex:
    if isinstance(b, Complex | complex):
        raise UnsupportedError("docc divides only by real numbers")
    divisor = _promoted(site, b).real
    return _promoted(site, a).each(lambda part: part / divisor)


def _convert(site: Site, x: Complex | Tensor, dtype: object) -> Complex:
    if dtype is not None and dtype not in PARTS:
        raise UnsupportedError("the conversion drops the imaginary part")
    return _promoted(site, x)


def _pad(site: Site, z: Complex, margins: Sequence[Size], value: Any) -> Complex:
    if value != 0:
        raise UnsupportedError("docc pads complex numbers only with zeros")
    return _each(site.graph, aten.constant_pad_nd.default, [z, margins], {}, site.result(0))


def _along(z: Complex, dims: Sequence[int], inverse: bool) -> Complex:
    for dim in dims:
        z = fourier.transform(z, dim, inverse)
    return z


def _normalised(x: Tensor, shape: Sequence[Any], dims: Sequence[int], mode: int) -> Tensor:
    """The modes divide by 1, by the root of the number of points, and by that number."""
    points = creation.full(x.graph, (), volume(shape[dim] for dim in dims), float64)
    return x * converted(points ** (-mode / 2), x.dtype) if mode else x


def _from_real(site: Site, x: Tensor, dims: Sequence[int], mode: int, _: bool) -> Complex:
    z = _along(fourier.of_real(x, dims[-1], site.shape[dims[-1]]), dims[:-1], inverse=False)
    return z.each(lambda part: _normalised(part, x.shape, dims, mode))


def _from_complex(site: Site, z: Complex, dims: Sequence[int], mode: int, forward: bool) -> Complex:
    return _along(z, dims, not forward).each(lambda part: _normalised(part, z.shape, dims, mode))


def _to_real(site: Site, z: Complex, dims: Sequence[int], mode: int, length: Size) -> Tensor:
    x = fourier.to_real(_along(z, dims[:-1], inverse=True), dims[-1], length)
    return _normalised(x, site.shape, dims, mode)


def _from_parts(site: Site, real: Tensor, imag: Tensor) -> Complex:
    return Complex(real, imag).each(lambda part: views.expand(part, site.shape))


_TABLE: dict[OpOverload, Callable[..., Complex | Tensor]] = {
    aten.complex.default: _from_parts,
    aten.polar.default: lambda _, r, a: Complex(r * elementary.cos(a), r * elementary.sin(a)),
    aten.view_as_complex.default: lambda _, x: Complex(*(views.select(x, -1, n) for n in (0, 1))),
    aten.view_as_real.default: lambda _, z: z.interleaved(),
    aten._to_copy.default: _convert,
    aten._conj.default: lambda _, z: z.conjugate(),
    aten._conj_physical.default: lambda _, z: z.conjugate(),
    aten.abs.default: lambda _, z: elementary.hypot(z.real, z.imag),
    aten.angle.default: lambda _, z: elementary.atan2(z.imag, z.real),
    aten.add.Tensor: _add,
    aten.sub.Tensor: partial(_add, subtracts=True),
    aten.mul.Tensor: lambda site, a, b: _promoted(site, a) * _promoted(site, b),
    aten.div.Tensor: _divide,
    aten.constant_pad_nd.default: _pad,
    **{op: _linear(op) for op in (aten.cat.default, aten.sum.dim_IntList, aten.mean.dim)},
    aten._fft_r2c.default: _from_real,
    aten._fft_c2c.default: _from_complex,
    aten._fft_c2r.default: _to_real,
}
