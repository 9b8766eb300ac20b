"""Gives a slice a known size where size-oblivious tracing would take it to depend on data."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from docc.pytorch.exporting.size_one import size_oblivious

_SLICES = torch.ops.aten.slice.Tensor, torch.ops.aten.narrow.default


class GuardedSlices(TorchFunctionMode):
    """A centre crop starts at `(n - 224) // 2`, which would count from the end if it were negative.

    Such a slice follows the example, and what that assumes becomes a condition of the export.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SLICES and not all(map(_has_known_sign, args[2:4])):
            with size_oblivious(False):
                return func(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _has_known_sign(bound: Any) -> bool:
    if not isinstance(bound, torch.SymInt):
        return True
    return statically_known_true(bound >= 0) or statically_known_true(bound < 0)
