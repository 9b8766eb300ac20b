"""torchvision's operators. They are known by name, since it may not be installed."""

from __future__ import annotations

from typing import Any

from docc.errors import UnsupportedError
from docc.ops import Tensor, regions
from docc.ops.tensor import differ
from docc.pytorch.lowerings.table import BY_NAME, Site


def _roi_align(site: Site, x: Tensor, boxes: Tensor, scale: float, *rest: Any) -> Tensor:
    *size, samples, aligned = rest
    return regions.roi_align(x, boxes, scale, size, samples, aligned)


def _deform_conv2d(site: Site, x: Tensor, weight: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    mask, bias, *steps, groups, offset_groups, has_mask = rest
    geometry = [(steps[d], steps[2 + d], steps[4 + d]) for d in (0, 1)]
    channels, window = x.shape[1], weight.shape[2:]
    taps = offset_groups * window[0] * window[1]
    result = [
        (extent + 2 * padding - dilation * (width - 1) - 1) // stride + 1
        for extent, width, (stride, padding, dilation) in zip(
            x.shape[2:], window, geometry, strict=True
        )
    ]
    # Tracing checks none of these.
    given = [weight.shape[1] * groups, channels % offset_groups, *offsets.shape]
    wanted = [channels, 0, x.shape[0], 2 * taps, *result]
    if has_mask:
        given, wanted = [*given, *mask.shape], [*wanted, x.shape[0], taps, *result]
    if len(given) != len(wanted) or any(map(differ, given, wanted)):
        raise UnsupportedError("the weights, offsets or mask do not fit the image")
    return regions.deformed_conv(x, weight, offsets, mask if has_mask else None, bias, geometry)


BY_NAME.update({"torchvision::roi_align": _roi_align, "torchvision::deform_conv2d": _deform_conv2d})
