"""docc for PyTorch: `torch.compile(model, backend="docc")`."""

import importlib
from typing import TYPE_CHECKING, Any

import torch._dynamo

from docc.pytorch.backend import backend as _backend
from docc.pytorch.run.weights import refresh_weights

if TYPE_CHECKING:
    from docc.pytorch.ahead import compile
    from docc.pytorch.explaining import explain
    from docc.pytorch.exporting import export
    from docc.pytorch.generation import export_generator
    from docc.pytorch.kernels import as_operator

__all__ = ["as_operator", "compile", "explain", "export", "export_generator", "refresh_weights"]

_ON_DEMAND = {
    "as_operator": "kernels",
    "compile": "ahead",
    "explain": "explaining",
    "export": "exporting",
    "export_generator": "generation",
}
"""By their modules. A `torch.compile` that finds its library in the cache needs none of them."""


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_ON_DEMAND]


# An installed docc-torch is listed through its entry point, and Dynamo refuses a name twice.
if "docc" not in torch._dynamo.list_backends():
    torch._dynamo.register_backend(_backend, name="docc")
