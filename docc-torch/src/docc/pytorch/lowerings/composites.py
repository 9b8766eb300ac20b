"""Keeps operators whole that PyTorch breaks up in Python kernels, which no table controls."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._C import DispatchKey
from torch._library.fake_impl import FakeImplCtx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from docc.pytorch.lowerings import quantized, recurrence, resampling
from docc.pytorch.lowerings.detection import any_number_of_boxes
from docc.pytorch.lowerings.masks import any_number_of_masks
from docc.pytorch.lowerings.packing import traceable_packing
from docc.pytorch.lowerings.table import aten

_KEYS = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd


@contextmanager
def whole_recurrence() -> Iterator[None]:
    """For the model's first tracing, in which an unrolled layer would fix the length."""
    with (
        _replacing(recurrence.COMPOSITES),
        counts_from_zero(),
        any_number_of_boxes(),
        any_number_of_masks(),
        traceable_packing(),
        warnings.catch_warnings(),
    ):
        # These layers list their own parameters anew, which PyTorch takes for a user's mistake.
        warnings.filterwarnings("ignore", r"The tensor attributes (\S+_flat_weights\S+ )+were")
        yield


@contextmanager
def counts_from_zero() -> Iterator[None]:
    """Lets a size that depends on data be 0, without a question that tracing cannot answer."""
    with (
        # torchvision's `nms` asks for its size in an old way, which takes that to be at least 2.
        patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size),
        _replacing({aten.batch_norm.default: _batch_norm}),
    ):
        yield


def _batch_norm(x: torch.Tensor, *rest: Any) -> Any:
    """PyTorch's own begins by asking whether `x` is empty."""
    weight, bias, mean, variance, training, momentum, eps, _ = rest
    if training or not free_unbacked_symbols(x.shape):
        return aten.batch_norm.default._op_dk(DispatchKey.CompositeImplicitAutograd, x, *rest)
    norm = aten._native_batch_norm_legit_no_training.default
    return norm(x, weight, bias, mean, variance, momentum, eps)[0]


def whole_operators(for_aot_autograd: bool = True) -> AbstractContextManager[None]:
    """While decomposing under this, each recurrent layer and each interpolation is one operator."""
    if for_aot_autograd:
        # It may import what makes PyTorch list its composites, once for the process. The list must
        # show PyTorch's own kernels, or every later `run_decompositions` and ONNX export fails.
        torch.export.default_decompositions()
    return _replacing({**recurrence.COMPOSITES, **resampling.COMPOSITES, **quantized.composites()})


def checks_as_assertions() -> AbstractContextManager[None]:
    """For an export: `linalg.inv` and its like raise by an effect that only PyTorch can run."""

    def check(info: torch.Tensor, name: str, **_: object) -> None:
        aten._assert_scalar.default((info == 0).all().item(), f"{name} has failed")

    return _replacing({aten._linalg_check_errors.default: check})


@contextmanager
def _replacing(kernels: Mapping[Any, Callable[..., Any] | None]) -> Iterator[None]:
    saved = {op: dict(op.py_kernels) for op in kernels}
    try:
        for op, kernel in kernels.items():
            others = {key: other for key, other in saved[op].items() if key not in _KEYS}
            _install(op, others | (dict.fromkeys(_KEYS, kernel) if kernel else {}))
        yield
    finally:
        for op, originals in saved.items():
            _install(op, originals)


def _install(op: OpOverload, kernels: dict[Any, Any]) -> None:
    op.py_kernels.clear()
    op.py_kernels.update(kernels)
    op._dispatch_cache.clear()
