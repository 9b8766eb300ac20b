"""Makes conditions of what size-oblivious tracing would guess about a slice or a squeeze."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.overrides import TorchFunctionMode

from docc.pytorch.exporting.size_one import SQUEEZES, size_oblivious, squeezed_sizes

_SLICES = torch.ops.aten.slice.Tensor, torch.ops.aten.narrow.default


class GuardedSlices(TorchFunctionMode):
    """A centre crop starts at `(n - 224) // 2`, which would count from the end if it were negative.

    Such a slice follows the example, and what that assumes becomes a condition of the export.

    A size that depends on data is taken to outlast a squeeze, so a call fails where it is 1.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "overloadpacket", None) in SQUEEZES:
            for size in filter(free_unbacked_symbols, squeezed_sizes(*args, **kwargs or {})):
                torch.ops.aten._assert_scalar.default(size != 1, "a squeezed size is 1")
        if func in _SLICES and not all(map(_has_known_sign, args[2:4])):
            with size_oblivious(False):
                return func(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _has_known_sign(bound: Any) -> bool:
    if not isinstance(bound, torch.SymInt):
        return True
    return statically_known_true(bound >= 0) or statically_known_true(bound < 0)
