"""Users' C functions as operators. `reading` needs libclang, and nothing else does."""

from docc.kernels.kernel import Kernel
from docc.kernels.loading import load_kernel

__all__ = ["Kernel", "load_kernel"]
