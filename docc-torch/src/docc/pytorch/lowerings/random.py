"""Random operators, for an export. torch.compile leaves them to PyTorch and its generator.

ATen's have no operand for the generator's state. An export puts `docc.draw` in their place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from docc.ops import Tensor, random
from docc.pytorch.lowerings.table import Site, aten, lowers

_library = torch.library.Library("docc", "FRAGMENT")
_library.define("draw(Tensor state, int stream, str distribution, Any[] parameters) -> Tensor")

_DISTRIBUTIONS: dict[str, tuple[Callable[..., Tensor], dict[str, Any]]] = {
    "uniform": (random.uniform, {"from": 0, "to": 1}),
    "normal": (random.normal, {"mean": 0, "std": 1}),
    "exponential": (random.exponential, {"lambd": 1}),
    "integers": (random.integers, {"low": 0, "high": None}),
    "bernoulli": (random.bernoulli, {"p": None}),
    "permutation": (random.permutation, {}),
    "multinomial": (random.multinomial, {"self": None, "replacement": False}),
}
"""Each with ATen's names for its parameters, and their values where an operator lacks them."""
_OPERATORS = {
    **dict.fromkeys((aten.rand, aten.rand_like, aten.uniform), "uniform"),
    **dict.fromkeys((aten.randn, aten.randn_like, aten.normal, aten.normal_functional), "normal"),
    **dict.fromkeys((aten.randint, aten.randint_like), "integers"),
    aten.exponential: "exponential",
    aten.bernoulli: "bernoulli",
    aten.randperm: "permutation",
    aten.multinomial: "multinomial",
}


def distribution_of(op: object, args: Any, kwargs: Any) -> tuple[str, list[Any]] | None:
    """The last two arguments of `docc.draw`, if that can stand for this call."""
    if not isinstance(op, OpOverload) or op.overloadpacket not in _OPERATORS:
        return None
    formals = op._schema.arguments
    given = {x.name: x.default_value for x in formals}
    given |= dict(zip((x.name for x in formals), args, strict=False)) | kwargs
    if given.get("generator") is not None or op is getattr(aten.randint_like, "Tensor", None):
        return None
    given.setdefault("p", given.get("self"))
    name = _OPERATORS[op.overloadpacket]
    return name, [given.get(key, usual) for key, usual in _DISTRIBUTIONS[name][1].items()]


@lowers(torch.ops.docc.draw)
def _draw(site: Site, state: Tensor, number: int, distribution: str, parameters: Any) -> Tensor:
    draw, _ = _DISTRIBUTIONS[distribution]
    return draw(random.Stream(state, number), site.shape, site.dtype, *parameters)
