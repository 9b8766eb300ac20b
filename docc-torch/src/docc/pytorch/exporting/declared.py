"""The sizes that a user has asked to vary, in symbols that all traces of a method share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.export import AdditionalInputs, Dim, ShapesCollection
from torch.export.dynamic_shapes import _check_dynamic_shapes, _combine_args, _tree_map_with_path
from torch.utils import _pytree as pytree

from docc.model import Dimension
from docc.pytorch.exporting.formulas import Formulas
from docc.pytorch.translate.layouts import memory_order

Examples = tuple[tuple[Any, ...], dict[str, Any]]
"""Positional and keyword inputs."""
Point = Mapping[sympy.Symbol, int]
"""A value for each size."""


@dataclass(frozen=True)
class Variable:
    dimension: Dimension
    low: int
    high: float
    is_named: bool
    """Otherwise it is to vary only as far as the model's operators allow."""
    may_be_fixed: bool


@dataclass(frozen=True)
class Declared:
    examples: Examples
    dynamic_shapes: Any
    shapes: list[list[sympy.Expr]]
    """Of each tensor among the examples."""
    variables: dict[sympy.Symbol, Variable]

    @staticmethod
    def of(
        model: torch.nn.Module, inputs: Any, kwargs: Mapping[str, Any], dynamic_shapes: Any
    ) -> Declared:
        if isinstance(inputs, Mapping):
            inputs, kwargs = (), {**inputs, **kwargs}
        is_sequence = isinstance(inputs, tuple | list)
        args = tuple(inputs) if is_sequence else () if inputs is None else (inputs,)
        if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, dict(kwargs))  # type: ignore[no-untyped-call]
        # One tensor given for two inputs would be traced as one input.
        examples = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, dict(kwargs)))

        shapes = [list(map(sympy.Integer, x.shape)) for x in tensors_of(examples)]
        variables: dict[sympy.Symbol, Variable] = {}
        asked = _asked_to_vary(model, examples, dynamic_shapes)
        for position, axis, dim in sorted(asked, key=lambda each: hasattr(each[2], "root")):
            root, is_named = getattr(dim, "root", dim), isinstance(dim, Dim)
            name = root.__name__ if is_named else f"{position}.{axis}"
            symbol = sympy.Symbol(name, integer=True, nonnegative=True)
            size = symbol if root is dim else dim.fn(symbol)
            line = int(size.coeff(symbol)), int(size.subs(symbol, 0))
            low = min(int(shapes[position][axis]), 1) if root.min is None else root.min
            high = root.max if isinstance(root.max, int) else math.inf
            is_automatic = not is_named and dim.type == Dim.AUTO.type
            dimension = Dimension(name, position, axis, *line)
            variables.setdefault(symbol, Variable(dimension, low, high, is_named, is_automatic))
            shapes[position][axis] = size
        return Declared(examples, dynamic_shapes, shapes, variables)

    @cached_property
    def example(self) -> Point:
        tensors = tensors_of(self.examples)
        shown = ((s, x.dimension) for s, x in self.variables.items())
        return {s: (tensors[d.input].shape[d.axis] - d.offset) // d.scale for s, d in shown}

    @cached_property
    def formulas(self) -> Formulas:
        return Formulas(
            {s: x.dimension for s, x in self.variables.items()},
            {s: (x.low, x.high) for s, x in self.variables.items()},
        )

    def fits_its_example(self) -> bool:
        given = [list(x.shape) for x in tensors_of(self.examples)]
        return given == self._shapes_at(self.example) and all(
            x.low <= self.example[s] <= x.high for s, x in self.variables.items()
        )

    def meant_to_be_zero(self) -> set[sympy.Symbol]:
        """These are worth a path for 0. A named `Dim` starts at 0 even if nobody has said so."""
        sizes = self.variables.items()
        return {s for s, x in sizes if x.low == 0 and not (x.is_named and self.example[s])}

    def at_least(self, least: int) -> Point:
        """The example, with 2 for each size below `least`."""
        return {
            s: n if n >= least else int(min(2, self.variables[s].high))
            for s, n in self.example.items()
        }

    def examples_at(self, point: Point) -> Examples:
        """Zeros where the shape is another. Tracing reads no values."""
        shapes = iter(self._shapes_at(point))

        def resized(x: torch.Tensor) -> torch.Tensor:
            if (shape := next(shapes)) == list(x.shape):
                return x
            order = memory_order(x.stride())
            return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device).zero_()

        examples: Examples = pytree.tree_map_only(torch.Tensor, resized, self.examples)
        return examples

    def _shapes_at(self, point: Point) -> list[list[int]]:
        return [[int(size.xreplace(point)) for size in shape] for shape in self.shapes]

    def narrowed(
        self,
        names: Sequence[str],
        ties: Mapping[sympy.Symbol, sympy.Expr],
        zeros: set[sympy.Symbol],
    ) -> Declared:
        """With what a first trace tells: the inputs' names, which sizes are no more than formulas
        of others, and which may be 0."""
        variables = {}
        for symbol, x in self.variables.items():
            equal = [x, *(self.variables[s] for s, size in ties.items() if size == symbol)]
            low = max(int(symbol not in zeros), *(each.low for each in equal))
            name = f"{names[x.dimension.input]}_dim{x.dimension.axis}"
            dimension = x.dimension if x.is_named else replace(x.dimension, name=name)
            if symbol not in ties:
                high = min(each.high for each in equal)
                variables[symbol] = replace(x, dimension=dimension, low=low, high=high)
        shapes = [[size.xreplace(ties) for size in shape] for shape in self.shapes]
        return replace(self, shapes=shapes, variables=variables)


def tensors_of(examples: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(examples) if isinstance(x, torch.Tensor)]


def _asked_to_vary(
    model: torch.nn.Module, examples: Examples, dynamic_shapes: Any
) -> Iterator[tuple[int, int, Any]]:
    """The position of a tensor, an axis and its `Dim`."""
    found: dict[int, dict[int, Any]] = {}

    def note(_: object, x: object, dims: Any) -> None:
        if isinstance(x, torch.Tensor) and dims:
            pairs = dims.items() if isinstance(dims, Mapping) else enumerate(dims)
            found[id(x)] = {axis % x.ndim: dim for axis, dim in pairs if _varies(dim)}

    if dynamic_shapes:
        named: Any = _combine_args(model, *examples)
        _check_dynamic_shapes(named, dynamic_shapes)
        if isinstance(dynamic_shapes, tuple | list):
            named = type(dynamic_shapes)(named.values())
        _tree_map_with_path(note, named, dynamic_shapes, tree_name="inputs")
    for position, x in enumerate(tensors_of(examples)):
        yield from ((position, *pair) for pair in sorted(found.get(id(x), {}).items()))


def _varies(dim: Any) -> bool:
    return isinstance(dim, Dim) or getattr(dim, "type", None) in (Dim.AUTO.type, Dim.DYNAMIC.type)
