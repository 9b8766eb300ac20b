"""The operator library, on which every front end is a thin table. Its meaning is PyTorch's.

An operator takes `Tensor`s, adds nodes to their graph and gives a `Tensor`. Views and constants are
formulas and add nothing; most other operators add one map, and leave fusion to the passes. Operands
that do not fit raise a `GraphError`.

Each module is one family: `from docc.ops import views`, then `views.reshape(x, shape)`.
"""

from docc.ops.tensor import Operand, Scalar, Tensor

__all__ = ["Operand", "Scalar", "Tensor"]
