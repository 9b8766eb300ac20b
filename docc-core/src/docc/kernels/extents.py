"""The extents that a C function declares, such as the `2 * n + 1` of `float y[2 * n + 1]`.

They are computed for ints, for the SDFG's symbols and for a front end's. Whoever makes the SDFG's
symbols vouches for what cannot be decided about them.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from docc.sdfg.symbolic import Sym


def is_nonzero(size: Any) -> bool:
    return not isinstance(size, Sym) and bool(size != 0)


def is_negative(size: Any) -> bool:
    return not isinstance(size, Sym) and bool(size < 0)


def _quotient(a: Any, b: Any) -> Any:
    # Below zero C rounds the other way, and would take the array for longer than it is.
    if is_negative(a) or is_negative(b - 1):
        raise ArithmeticError(f"it divides {a} by {b}")
    return a // b


_OPERATORS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
}


class Extent:
    """Raises a ValueError unless the text has only names, integers, + - * / and parentheses."""

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        # The underscore lets names such as `in` through Python's parser.
        marked = re.sub(r"\b(?=[^\W\d])", "_", re.sub(r"\b(\d+)[uUlL]+\b", r"\1", self.text))
        try:
            self._tree = ast.parse(marked, mode="eval").body
        except SyntaxError:
            raise ValueError(text) from None
        nodes = list(ast.walk(self._tree))
        for node in nodes:
            is_integer = isinstance(node, ast.Constant) and type(node.value) is int
            if not (is_integer or type(node) in (ast.BinOp, ast.Name, ast.Load, *_OPERATORS)):
                raise ValueError(text)
        self.names = {node.id[1:] for node in nodes if isinstance(node, ast.Name)}
        self.name = self._tree.id[1:] if isinstance(self._tree, ast.Name) else None
        """If the extent is one parameter and nothing else."""

    def value(self, numbers: Mapping[str, Any]) -> Any:
        def visit(node: Any) -> Any:
            if isinstance(node, ast.BinOp):
                return _OPERATORS[type(node.op)](visit(node.left), visit(node.right))
            return numbers[node.id[1:]] if isinstance(node, ast.Name) else node.value

        size = visit(self._tree)
        if is_negative(size):
            raise ArithmeticError(f"it is {size}")
        return size

    def __repr__(self) -> str:
        return f"[{self.text}]"
