"""The stateful dataflow multigraph: docc's account of what a program computes.

`nodes` has the grammar, `scalar` the tasklets' expressions and `symbolic` the sizes.
"""

from docc.sdfg.graph import Graph
from docc.sdfg.interpreter import interpret
from docc.sdfg.nodes import (
    SDFG,
    Branch,
    Call,
    Computation,
    Container,
    Extern,
    Field,
    Library,
    Loop,
    Map,
    Measure,
    Native,
    Node,
    Operation,
    Origin,
    Role,
    Shape,
)
from docc.sdfg.verifier import verify

__all__ = [
    "SDFG",
    "Branch",
    "Call",
    "Computation",
    "Container",
    "Extern",
    "Field",
    "Graph",
    "Library",
    "Loop",
    "Map",
    "Measure",
    "Native",
    "Node",
    "Operation",
    "Origin",
    "Role",
    "Shape",
    "interpret",
    "verify",
]
