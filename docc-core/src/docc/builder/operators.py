"""The operators of `docc.ops` that are methods of a Builder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from docc.errors import GraphError
from docc.ops import (
    Tensor,
    activations,
    arithmetic,
    assembly,
    convolution,
    creation,
    elementary,
    indexing,
    normalization,
    pointwise,
    pooling,
    products,
    reductions,
    resampling,
    scattering,
    sequences,
    views,
)
from docc.ops.convolution import Steps


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    elementwise: bool = False
    """Its operands may take their shapes from one another."""
    creates: bool = False
    """It has no operand, and takes the graph first."""
    results: Callable[..., int] | None = None
    """For one that gives several tensors: how many, given its arguments."""


def _windows(x: Tensor, window: Steps, *steps: Any) -> pooling.Windows:
    sizes = window if isinstance(window, Sequence) else [window] * (x.rank - 2)
    return pooling.sliding(x, sizes, *steps)


def max_pool(
    x: Tensor, window: Steps, stride: Steps | None = None, padding: Steps = 0, ceil: bool = False
) -> Tensor:
    return pooling.max_pool(x, _windows(x, window, stride, padding, 1, ceil))


def avg_pool(
    x: Tensor, window: Steps, stride: Steps | None = None, padding: Steps = 0, ceil: bool = False
) -> Tensor:
    return pooling.avg_pool(x, _windows(x, window, stride, padding, 1, ceil))


def adaptive_avg_pool(x: Tensor, shape: Sequence[int]) -> Tensor:
    return pooling.avg_pool(x, pooling.adaptive(x, shape))


_PLAIN = {
    assembly: "cat stack pad slice_scatter select_scatter tril triu",
    convolution: "conv conv_transpose",
    indexing: "gather index_select embedding index_by",
    normalization: "softmax log_softmax layer_norm rms_norm group_norm batch_norm",
    products: "matmul addmm linear attention",
    reductions: "total prod mean any_true all_true amax amin argmax argmin var std logsumexp "
    "vector_norm",
    resampling: "resize_nearest resize grid_sample",
    scattering: "scatter index_put masked_scatter",
    sequences: "cumsum cumprod argsort searchsorted",
    views: "reshape permute transpose movedim expand unsqueeze squeeze narrow slice_along select "
    "flip roll repeat unfold diagonal",
}
_VALUES_AND_POSITIONS = "cummax cummin max_along min_along sort topk kthvalue median"
_ALIASES = {"abs": "absolute", "pow": "power", "sum": "total", "cast": "convert"}


def _count(x: object, lengths: Sequence[object], dim: int = 0) -> int:
    if not isinstance(lengths, Sequence):
        raise GraphError(f"split: expected a list with each part's length, but got {lengths!r}")
    return len(lengths)


def _table() -> dict[str, Operator]:
    table = {
        name: Operator(function, elementwise=True)
        for family in (activations, arithmetic, elementary)
        for name, function in vars(family).items()
        if isinstance(function, pointwise.Pointwise) and not name.startswith("_")
    }
    table |= {f.__name__: Operator(f, True) for f in (pointwise.where, pointwise.convert)}
    table |= {f.__name__: Operator(f) for f in (max_pool, avg_pool, adaptive_avg_pool)}
    for family, names in _PLAIN.items():
        table |= {name: Operator(getattr(family, name)) for name in names.split()}
    for name in ("full", "arange", "linspace", "eye"):
        table[name] = Operator(getattr(creation, name), creates=True)
    for name in _VALUES_AND_POSITIONS.split():
        table[name] = Operator(getattr(sequences, name), results=lambda *_, **__: 2)
    table["split"] = Operator(views.split, results=_count)
    return table | {alias: table[name] for alias, name in _ALIASES.items()}


OPERATORS = _table()
