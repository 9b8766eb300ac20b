"""Convolutions over [batch, channels, *image], with any number of image dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from docc.errors import GraphError, UnsupportedError
from docc.ops.normalization import in_groups
from docc.ops.products import call, matmul
from docc.ops.tensor import Tensor, differ
from docc.ops.views import permute, reshape, squeeze
from docc.sdfg.operations import Conv
from docc.sdfg.scalar import TRUE, Expr, all_of, cast, equal, fresh_axes, guarded, reduce, within
from docc.sdfg.symbolic import Size, at_most, ceil_div, volume

Steps: TypeAlias = int | Sequence[int]
"""One number for each image dimension, or one for them all."""


def per_dimension(name: str, steps: Steps, count: int, least: int) -> tuple[int, ...]:
    values = tuple(steps) if isinstance(steps, Sequence) else (steps,)
    if not all(isinstance(value, int) for value in values):
        raise UnsupportedError(f"the {name} must be known at compile time, but is {steps}")
    if len(values) not in (1, count) or min(values) < least:
        raise GraphError(f"the {name} must be 1 or {count} numbers of at least {least}: {steps}")
    return values if len(values) == count else values * count


def _geometry(
    x: Tensor, weight: Tensor, stride: Steps, padding: Steps, dilation: Steps, groups: int
) -> Conv:
    if x.rank < 3 or x.rank != weight.rank or x.dtype is not weight.dtype:
        raise GraphError(f"cannot convolve {x} with {weight}: they differ in type or dimensions")
    count = x.rank - 2
    return Conv(
        per_dimension("stride", stride, count, 1),
        per_dimension("padding", padding, count, 0),
        per_dimension("dilation", dilation, count, 1),
        *per_dimension("number of groups", groups, 1, 1),
    )


def _biased(value: Expr, bias: Tensor | None, channel: Size) -> Expr:
    return value if bias is None else value + cast(bias.at(channel), value.dtype)


def _require_bias(bias: Tensor | None, channels: Size) -> None:
    if bias is not None and (bias.rank != 1 or differ(bias.shape[0], channels)):
        raise GraphError(f"{channels} output channels need as many biases, but got {bias}")


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Tensor:
    """`weight` is [output channels, input channels / groups, *window]."""
    operation = _geometry(x, weight, stride, padding, dilation, groups)
    if differ(x.shape[1], weight.shape[1] * groups) or differ(weight.shape[0] % groups, 0):
        raise GraphError(f"the channels of {x} do not fit {weight} in {groups} groups")
    _require_bias(bias, weight.shape[0])
    shape = operation.shape(x.shape, weight.shape)
    if any(at_most(extent, 0) for extent in shape[2:]):
        raise GraphError(f"the window of {weight} is larger than the padded image {x}")
    if bias is None:
        return call(operation, [x, weight], shape, x.dtype)
    sums = call(operation, [x, weight], shape, x.dtype.arithmetic)
    return x.map(shape, lambda *at: _biased(sums.at(*at), bias, at[1]))


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    dilation: Steps = 1,
    groups: int = 1,
    output_padding: Steps = 0,
) -> Tensor:
    """`weight` is [input channels, output channels / groups, *window].

    A matrix product gives what each pixel adds through each tap, and a map gathers those shares.
    That multiplies none of the zeros that a convolution over the spread-out image would.
    """
    operation = _geometry(x, weight, stride, padding, dilation, groups)
    if differ(x.shape[1], weight.shape[0]):
        raise GraphError(f"the channels of {x} do not fit the transposed weight {weight}")
    image, window, width = x.shape[2:], weight.shape[2:], weight.shape[1]
    _require_bias(bias, width * groups)
    steps = list(zip(operation.stride, operation.padding, operation.dilation, strict=True))
    extra = per_dimension("output padding", output_padding, len(image), 0)
    extents = [
        (n - 1) * s - 2 * pad + d * (k - 1) + 1 + more
        for n, k, (s, pad, d), more in zip(image, window, steps, extra, strict=True)
    ]
    shares = _shares(x, weight, groups)

    def element(n: Size, o: Size, *place: Size) -> Expr:
        counts = [
            ceil_div(k, s) if d == 1 else k for k, (s, _, d) in zip(window, steps, strict=True)
        ]
        axes = fresh_axes(counts)
        pixel, tap, hits = zip(*map(_source, place, axes, steps), strict=True)
        inside = all_of([*hits, *map(within, pixel, image), *map(within, tap, window)])
        share = guarded(shares.at(o // width, n, *pixel, *tap, o % width), inside)
        return _biased(reduce("add", axes, share), bias, o)

    return x.map((x.shape[0], width * groups, *extents), element)


def _shares(x: Tensor, weight: Tensor, groups: int) -> Tensor:
    """[group, batch, *image, *window, output channel of the group]"""
    image, window, width = x.shape[2:], weight.shape[2:], weight.shape[1]
    pixels = permute(in_groups(x, groups), [1, 0, *range(3, x.rank + 1), 2])
    depth = pixels.shape[-1]
    rows = reshape(pixels, (groups, x.shape[0] * volume(image), depth))
    taps = permute(weight, [0, *range(2, x.rank), 1])
    columns = reshape(taps, (groups, depth, volume(window) * width))
    product = matmul(squeeze(rows, 0), squeeze(columns, 0), x.dtype.arithmetic)
    return reshape(product, (groups, x.shape[0], *image, *window, width))


def _source(place: Size, step: Size, steps: tuple[int, int, int]) -> tuple[Size, Size, Expr]:
    """The pixel and the tap of one share of an output place, and whether they hit that place."""
    stride, padding, dilation = steps
    if dilation == 1:  # Only every stride-th tap can hit, so visit only those.
        return (place + padding) // stride - step, (place + padding) % stride + step * stride, TRUE
    reach = place + padding - step * dilation
    return reach // stride, step, equal(reach % stride, 0)
