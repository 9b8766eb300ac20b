"""The dynamic dimensions of an ExportedProgram, and what tracing assumes of them."""

from __future__ import annotations

import itertools
import logging
import math
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from docc.errors import UnsupportedError
from docc.model import Dimension
from docc.pytorch.exporting.empty import sizes_that_may_be_zero
from docc.pytorch.exporting.sources import Source, inputs_of


class _Environment(ShapeEnv):
    """Notes the answers that Python's `if` has got, as against PyTorch's C++."""

    def __init__(self) -> None:
        super().__init__()
        self.branches: set[sympy.Basic] = set()

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        callers = itertools.islice(traceback.walk_stack(sys._getframe()), 6)
        is_branch = any(frame.f_code is torch.SymBool.__bool__.__code__ for frame, _ in callers)
        asked = sym_node.expr
        if not is_branch and isinstance(asked, sympy.Gt) and asked.lhs.is_Symbol and asked.rhs == 1:
            # C++ asks this to tell channels-last strides. A guard would narrow the size's range.
            with self.suppress_guards():
                return super().evaluate_sym_node(sym_node, *args, **kwargs)
        answer = super().evaluate_sym_node(sym_node, *args, **kwargs)
        if is_branch:
            self.branches.add(sym_node.expr if answer else sympy.Not(sym_node.expr))
        return answer


class DynamicSizes:
    """Symbols for dimensions, in an environment that shows all that tracing assumes of them."""

    def __init__(self) -> None:
        self._environment = _Environment()
        self.mode = FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)
        self.dimensions: dict[sympy.Symbol, Dimension] = {}
        self.values: list[torch.SymInt] = []
        self.ranges: dict[sympy.Symbol, tuple[int, float]] = {}
        self.renewed: dict[sympy.Symbol, sympy.Expr] = {}
        """What each of the program's symbols is in the new ones."""

    @staticmethod
    def of(program: ExportedProgram) -> DynamicSizes:
        """New symbols for those of a program, with which to trace it again."""
        sizes, ranges = DynamicSizes(), program.range_constraints
        from_zero = {s for s, bounds in ranges.items() if s.is_Symbol and bounds.lower == 0}
        zeros = sizes_that_may_be_zero(program, from_zero)
        for old, (dimension, node) in roots_of(inputs_of(program)).items():
            given = _given_name(node.shape_env, old)
            bounds = ranges.get(old) or node.shape_env.var_to_range[old]
            # PyTorch gives 2 as the least size where nobody has stated one, and accepts 1.
            low = 1 if bounds.lower == 2 and not given else max(int(bounds.lower), 1)
            low = 0 if old in zeros else low
            high = int(bounds.upper) if bounds.upper.is_Integer else math.inf
            example = 0 if node.hint is None else (node.hint - dimension.offset) // dimension.scale
            named = replace(dimension, name=given or dimension.name)
            sizes.renewed[old] = sizes.declare(named, low, high, int(example)).node._expr
        return sizes

    def declare(self, dimension: Dimension, low: int, high: float, example: int) -> torch.SymInt:
        environment, source = self._environment, ConstantSource(f"size{len(self.values)}")
        # At an example of 0, tracing would take PyTorch's shortcuts for empty tensors.
        example = example or int(min(max(low, 2), high))
        new = environment.create_symbol(
            example,
            source,
            DimDynamic.DYNAMIC,
            positive=low > 0 or None,
            do_not_specialize_zero_one=True,
        )
        upper = int(high) if math.isfinite(high) else environment.var_to_range[new].upper
        environment.constrain_symbol_range(new, low, upper)
        value = environment.create_symintnode(new, hint=example, source=source)
        assert isinstance(value, torch.SymInt) and isinstance(new, sympy.Symbol)
        self.dimensions[new], self.ranges[new] = dimension, (low, high)
        self.values.append(value)
        return value

    def fake(self, example: torch.Tensor, strides: Sequence[int] | None = None) -> torch.Tensor:
        """With the new symbols in its shape. It is row-major unless it is given strides."""

        values = dict(zip(self.dimensions, self.values, strict=True))

        def renewed(size: sympy.Expr) -> Any:
            if size.is_Integer or size in values:
                return values[size] if size.is_Symbol else int(size)
            if isinstance(size, sympy.Add | sympy.Mul):
                return (sum if size.is_Add else math.prod)(map(renewed, size.args))
            raise UnsupportedError(f"an input has the size {size}, which no other input explains")

        shape = [renewed(size_of(n).xreplace(self.renewed)) for n in example.shape]
        with self.mode:
            if strides is not None:
                return torch.empty_strided(
                    shape, strides, dtype=example.dtype, device=example.device
                )
            return torch.empty(shape, dtype=example.dtype, device=example.device)

    def knows(self, expression: sympy.Basic) -> bool:
        return bool(expression.free_symbols <= self.dimensions.keys())

    def conditions(self) -> list[sympy.Basic]:
        """All that the tracing so far has relied on, beside the ranges."""
        return list(map(solved, filter(self.knows, facts_of(self._environment))))

    def branches(self) -> set[sympy.Basic]:
        """The comparisons on which Python code has branched."""
        return set(map(solved, filter(self.knows, self._environment.branches)))


def size_of(n: int | torch.SymInt) -> sympy.Expr:
    return n.node.expr if isinstance(n, torch.SymInt) else sympy.Integer(n)


def roots_of(inputs: Sequence[Source]) -> dict[sympy.Symbol, tuple[Dimension, Any]]:
    """For each symbol of a program, the first axis that shows it, and that one's `SymNode`."""
    places: list[tuple[Any, int, int]] = [
        (size.node, position, axis)
        for position, source in enumerate(inputs)
        for axis, size in enumerate(list[Any](source.example.shape))
        if isinstance(size, torch.SymInt) and len(size.node.expr.free_symbols) == 1
    ]
    roots: dict[sympy.Symbol, tuple[Dimension, Any]] = {}
    for node, position, axis in sorted(places, key=lambda place: not place[0].expr.is_Symbol):
        (symbol,) = node.expr.free_symbols
        scale, offset = node.expr.coeff(symbol), node.expr.subs(symbol, 0)
        if node.expr == scale * symbol + offset:
            name = f"{inputs[position].names[0]}_dim{axis}"
            roots.setdefault(
                symbol, (Dimension(name, position, axis, int(scale), int(offset)), node)
            )
    return roots


def warn_of_fixed_sizes(sizes: Sequence[str]) -> None:
    if sizes:
        logging.getLogger("docc").warning(
            "docc: these sizes were asked to vary, but the traced model needs one value: %s. Other "
            "values are refused. Usually its Python has looped over the size.",
            ", ".join(sizes),
        )


def facts_of(environment: ShapeEnv) -> list[sympy.Basic]:
    deferred = environment.deferred_runtime_asserts.values()
    facts = [guard.expr for guard in environment.guards]
    return facts + [assertion.expr for assertions in deferred for assertion in assertions]


def solved(fact: sympy.Basic) -> sympy.Basic:
    """In one spelling: `16 * n != 16` as `n != 1`, and `n > 1` as `1 < n`."""
    if isinstance(fact, sympy.GreaterThan | sympy.StrictGreaterThan):
        return fact.reversed
    if isinstance(fact, sympy.Ne) and len(fact.free_symbols) == 1:
        (symbol,), gap = fact.free_symbols, fact.lhs - fact.rhs
        rest, term = gap.as_coeff_Add()
        slope, factor = term.as_coeff_Mul()
        if factor == symbol:
            return sympy.Ne(symbol, -rest / slope)
    return fact


def _given_name(environment: ShapeEnv, symbol: sympy.Symbol) -> str | None:
    """The name of its `torch.export.Dim`, which a saved program has lost."""
    names = environment.source_name_to_debug_name
    sources = (source.name for source in environment.var_to_sources.get(symbol, ()))
    return next(filter(str.isidentifier, (names.get(s, s) for s in sources)), None)
