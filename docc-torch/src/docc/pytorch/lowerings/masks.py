"""Mask R-CNN's masks, resized to their boxes and pasted with no loop over the detections."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

_HEADS = "torchvision.models.detection.roi_heads"
_TRANSFORM = "torchvision.models.detection.transform"


@contextmanager
def any_number_of_masks() -> Iterator[None]:
    """Real tensors, as other threads have them, go to torchvision's own function."""
    with ExitStack() as patches:
        if _HEADS in sys.modules and _TRANSFORM in sys.modules:
            own = sys.modules[_HEADS].paste_masks_in_image

            def either(masks: Tensor, *rest: Any, **options: Any) -> Any:
                return (_pasted if is_fake(masks) else own)(masks, *rest, **options)

            for name in (_HEADS, _TRANSFORM):
                patches.enter_context(
                    patch.object(sys.modules[name], "paste_masks_in_image", either)
                )
        yield


def _pasted(masks: Tensor, boxes: Tensor, img_shape: Any, padding: int = 1) -> Tensor:
    masks, scale = sys.modules[_HEADS].expand_masks(masks[:, :1], padding)
    corners = sys.modules[_HEADS].expand_boxes(boxes, scale).long()[:, None, None, None]
    left, top, right, bottom = corners.unbind(-1)
    rows, columns = (torch.arange(n, device=masks.device) for n in img_shape)
    return _stretched(_stretched(masks, 3, columns, left, right), 2, rows[:, None], top, bottom)


def _stretched(masks: Tensor, dim: int, pixels: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """A linear resize onto the pixels from `first` to `last`, with zeros around."""
    size, shape = masks.shape[dim], [*masks.shape]
    shape[dim] = pixels.shape[0]
    kind = torch.promote_types(masks.dtype, torch.float32)
    count = (last - first + 1).clamp(min=1).to(kind)
    step = torch.full_like(count, size) / count
    place = (step * ((pixels - first).to(kind) + 0.5) - 0.5).clamp(0, size - 1)
    low = place.long()
    below, above = (masks.gather(dim, x.clamp(max=size - 1).expand(shape)) for x in (low, low + 1))
    mixed = below * (1 - (place - low)) + above * (place - low)
    return torch.where((first <= pixels) & (pixels <= last), mixed, 0).to(masks.dtype)
