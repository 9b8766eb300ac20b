"""docc for PyTorch: `torch.compile(model, backend="docc")`."""

import torch._dynamo

from docc.pytorch.ahead import compile
from docc.pytorch.backend import backend as _backend
from docc.pytorch.explaining import explain
from docc.pytorch.exporting import export
from docc.pytorch.generation import export_generator
from docc.pytorch.kernels import as_operator
from docc.pytorch.run.weights import refresh_weights

__all__ = ["as_operator", "compile", "explain", "export", "export_generator", "refresh_weights"]

# An installed docc-torch is listed through its entry point, and Dynamo refuses a name twice.
if "docc" not in torch._dynamo.list_backends():
    torch._dynamo.register_backend(_backend, name="docc")
