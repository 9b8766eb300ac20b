"""torchvision's post-processing, without its branches on how many boxes there are.

That number depends on data, so `torch.export` cannot follow them. Each function here stands in for
one of torchvision's while a model is traced. It runs among that module's globals, so it uses none
but `torch`. Other threads get it too, so it must also be right in eager mode.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch

_BOXES = "torchvision.ops.boxes"


@torch.library.custom_op("docc::nms_in_groups", mutates_args=())
def nms_in_groups(
    boxes: torch.Tensor, scores: torch.Tensor, threshold: float, groups: torch.Tensor
) -> torch.Tensor:
    """A box suppresses only those of its own group."""
    kept: torch.Tensor = sys.modules[_BOXES]._batched_nms_vanilla(boxes, scores, groups, threshold)
    return kept


@nms_in_groups.register_fake
def _kept(boxes: torch.Tensor, *_: object) -> torch.Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
    """torchvision keeps the classes of few boxes apart by moving them, which rounds them too."""
    limit = 4000 if boxes.is_cpu else 100_000
    few = boxes.new_full((), boxes.numel(), dtype=torch.int64) <= limit
    largest = torch.cat([boxes.flatten(), boxes.new_full((1,), -torch.inf)]).max()
    moved = torch.where(few, boxes + idxs.to(boxes)[:, None] * (largest + 1), boxes)
    return torch.ops.docc.nms_in_groups(moved, scores, iou_threshold, idxs * ~few)


def _decode(self: Any, rel_codes: Any, boxes: Any) -> Any:
    anchors = torch.cat(boxes)
    if isinstance(anchors.shape[0], int) and not anchors.shape[0]:
        return self.decode_single(rel_codes, anchors)
    if isinstance(anchors.shape[0], int) or rel_codes.ndim != 2:
        rel_codes = rel_codes.reshape(anchors.shape[0], -1)
    return self.decode_single(rel_codes, anchors).unflatten(1, (-1, 4))


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, torch.Tensor) else len(x)


_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    (_BOXES, "batched_nms"): _batched_nms,
    ("torchvision.models.detection._utils", "BoxCoder.decode"): _decode,
}


@contextmanager
def any_number_of_boxes() -> Iterator[None]:
    """Replacing a function's code also reaches those who have imported it by name."""
    with ExitStack() as stack:
        for (module, name), stand_in in _STAND_INS.items():
            if module in sys.modules:
                function = attrgetter(name)(sys.modules[module])
                stack.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = stand_in.__code__
        if poolers := sys.modules.get("torchvision.ops.poolers"):
            # Python's `len` must give an int.
            stack.enter_context(patch.object(poolers, "len", _length, create=True))
        yield
