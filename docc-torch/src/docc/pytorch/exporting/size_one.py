"""Whether a traced program is still the model where dynamic sizes are 1, or 0.

By default `torch.export` takes each dynamic size to be at least 2, so Python's `if n == 1` leaves
no guard and no other mark. A size of 1 is therefore refused unless something proves it. Tracing
that is size-oblivious assumes no such thing, and its guards tell where the model has asked.
The same goes for 0, in those sizes for which `empty.py` allows it.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import Min
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from docc.errors import UnsupportedError
from docc.pytorch.exporting.listing import listing
from docc.pytorch.exporting.sizes import DynamicSizes, facts_of, solved
from docc.pytorch.exporting.sources import Source, inputs_of
from docc.pytorch.lowerings import whole_recurrence
from docc.pytorch.translate.layouts import memory_order
from docc.pytorch.translate.scope import fake

_MOST_TRACES = 15
"""Enough for every combination of four sizes. Each trace of a large model takes seconds."""

_Case = tuple[sympy.Symbol, int]
"""That a size is 0, or that it is 1."""

SQUEEZES = torch.ops.aten.squeeze, torch.ops.aten.squeeze_, torch.ops.aten.squeeze_copy


def size_oblivious(on: bool = True) -> AbstractContextManager[None]:
    patch: AbstractContextManager[None] = shape_config.patch(backed_size_oblivious=on)  # type: ignore[attr-defined]
    return patch


def only_excludes_one(guard: sympy.Basic) -> bool:
    if isinstance(guard, sympy.Ne):
        return bool(guard.lhs.is_Symbol and guard.rhs == 1)
    return isinstance(guard, sympy.StrictLessThan) and guard.lhs == 1 and guard.rhs.is_Symbol


def unsqueezed(program: ExportedProgram, sizes: DynamicSizes) -> Iterator[sympy.Basic]:
    """Even size-oblivious tracing assumes, with no guard, that `squeeze` leaves a dynamic size."""
    graphs = (x.graph for x in program.graph_module.modules() if hasattr(x, "graph"))
    for node in (node for graph in graphs for node in graph.nodes):
        if getattr(node.target, "overloadpacket", None) in SQUEEZES:
            for size in squeezed_sizes(fake(node.args[0]), *node.args[1:], **node.kwargs):
                fact = sympy.Ne(size.node.expr.xreplace(sizes.renewed), 1)
                if sizes.knows(fact) and fact is not sympy.true:
                    yield solved(fact)


def squeezed_sizes(x: torch.Tensor, dim: Any = None) -> list[Any]:
    """The symbolic ones among those that a squeeze would drop if they were 1."""
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    sizes: list[Any] = [x.shape[d] for d in dims if x.ndim]
    return [size for size in sizes if isinstance(size, torch.SymInt)]


def of_program(program: ExportedProgram, sizes: DynamicSizes) -> list[sympy.Basic]:
    """The conditions for a program whose module is not at hand."""
    doubtful = _may_be_one(sizes)
    if not doubtful or _was_oblivious(sizes) or _is_made_of_torch_nn(program):
        return []
    logging.getLogger("docc").warning(
        "docc: this export refuses the size 1 for %s. torch.export assumed sizes from 2 up, so the "
        "program does not show what its model does at 1. Give docc.pytorch.export the module "
        "itself, or trace an example of size 1 under "
        "torch.fx.experimental._config.patch(backed_size_oblivious=True).",
        ", ".join(sizes.dimensions[symbol].name for symbol in doubtful),
    )
    return [sympy.Ne(s, 1) for s in doubtful] + [sympy.Ne(s, 0) for s in _may_be_zero(sizes)]


def _may_be_one(sizes: DynamicSizes) -> list[sympy.Symbol]:
    return [symbol for symbol, bounds in sizes.ranges.items() if bounds.lower <= 1]


def _may_be_zero(sizes: DynamicSizes) -> list[sympy.Symbol]:
    return [symbol for symbol, bounds in sizes.ranges.items() if bounds.lower == 0]


def _was_oblivious(sizes: DynamicSizes) -> bool:
    """An example of size 0 or 1 shows it. So does a symbol's range, until the program is saved."""
    return any(
        (node.expr.is_Symbol and node.hint in (0, 1))
        or (
            node.expr in node.shape_env.var_to_sources
            and node.shape_env.var_to_range[node.expr].lower < 2
        )
        for node in sizes.originals
    )


def _is_made_of_torch_nn(program: ExportedProgram) -> bool:
    """PyTorch's own layers compute the same at every size."""
    stacks = (node.meta.get("nn_module_stack", {}) for node in program.graph.nodes)
    kinds = {path: str(kind) for stack in stacks for path, kind in stack.values()}
    paths = (entry.fqn for entry in program.module_call_graph)
    return all(kinds.get(path, "").startswith("torch.nn.modules.") for path in paths)


def of_module(
    model: torch.nn.Module,
    program: ExportedProgram,
    inputs: Sequence[Source],
    sizes: DynamicSizes,
    known: Collection[sympy.Basic],
) -> list[sympy.Basic]:
    """The conditions for a program that was traced from `model`, beside those that are `known`.

    A size-oblivious trace tells which sizes the model asks about. It is then traced with each
    combination of those fixed to 1 and of others fixed to 0, which is accepted if the same
    computation comes out.
    """
    doubtful = _may_be_one(sizes)
    if not doubtful:
        return []
    retracer = _Retracer(model, program, inputs, sizes, known)
    facts = retracer.facts_if_same(fixed={}, others=(), oblivious=True)
    oblivious = facts is not None
    asked = [s for s in doubtful if facts is None or any(s in fact.free_symbols for fact in facts)]

    # Tracing shows where the model asks about 1. About 0 it may have assumed.
    cases = [(symbol, 1) for symbol in asked] + [(symbol, 0) for symbol in _may_be_zero(sizes)]

    def each(relation: Any, chosen: Iterable[_Case]) -> list[sympy.Basic]:
        return [relation(symbol, value) for symbol, value in chosen]

    found: list[sympy.Basic] = []
    if unasked := [(symbol, 1) for symbol in doubtful if symbol not in asked]:
        # Where no size is 0 or 1 the program needs no witness.
        elsewhere = [sympy.And(*each(sympy.Ne, unasked)), *each(sympy.Eq, cases)]
        left = retracer.open_facts(facts or [], cases)
        found += [sympy.Or(*elsewhere, solved(fact)) for fact in left]

    refused: list[set[_Case]] = []
    for count in range(1, len(doubtful) + 1):
        possible = [case for case in cases if {case} not in refused]
        for chosen in itertools.combinations(possible, count):
            fixed = dict(chosen)
            if len(fixed) < count or any(subset <= set(chosen) for subset in refused):
                continue
            others = [case for case in cases if case[0] not in fixed]
            facts = retracer.facts_if_same(fixed, others, oblivious)
            if facts is None:
                refused.append(set(chosen))
                found.append(sympy.Or(*each(sympy.Ne, chosen)))
            else:
                elsewhere = [*each(sympy.Ne, chosen), *each(sympy.Eq, others)]
                found += [sympy.Or(*elsewhere, solved(fact)) for fact in facts]
    return found


@dataclass
class _Retracer:
    model: torch.nn.Module
    program: ExportedProgram
    inputs: Sequence[Source]
    sizes: DynamicSizes
    known: Collection[sympy.Basic]
    traces: int = 0

    def facts_if_same(
        self, fixed: Mapping[sympy.Symbol, int], others: Sequence[_Case], oblivious: bool
    ) -> list[sympy.Basic] | None:
        """Trace with some sizes fixed, for calls in which none of the `others` holds.

        Gives what else that trace relies on, or None unless it is the program's computation.
        """
        self.traces += bool(fixed)
        if self.traces > _MOST_TRACES:
            return None
        values = {
            old: sympy.sympify(fixed.get(new, new)) for old, new in self.sizes.renewed.items()
        }
        shapes = [[_size(n).xreplace(values) for n in x.example.shape] for x in self.inputs]
        try:
            with size_oblivious(oblivious), whole_recurrence():
                witness = self._trace(shapes)
        except Exception:  # The model may raise anything at a size that it does not take.
            return None

        theirs: dict[sympy.Symbol, sympy.Expr] = {}
        facts: list[sympy.Basic] = []
        environment: ShapeEnv | None = None
        for source, shape in zip(inputs_of(witness), shapes, strict=True):
            for n, size in zip(list[Any](source.example.shape), shape, strict=True):
                if not isinstance(n, torch.SymInt):
                    facts.append(sympy.Eq(size, n))
                    continue
                environment, symbol = n.node.shape_env, n.node._expr
                facts.append(sympy.Eq(size, theirs.setdefault(symbol, size)))
                if not oblivious:
                    facts.append(sympy.Ne(size, 1))
        if listing(witness, theirs) != listing(self.program, values):
            return None
        facts += [fact.xreplace(theirs) for fact in facts_of(environment)] if environment else []
        try:
            return self.open_facts(facts, others)
        except UnsupportedError:
            return None

    def open_facts(
        self, facts: Sequence[sympy.Basic], excluded: Sequence[_Case]
    ) -> list[sympy.Basic]:
        """Those about the inputs' shapes that neither the ranges nor the known conditions give."""
        ranges = dict(self.sizes.ranges)
        for symbol, value in excluded:
            least = max(ranges[symbol].lower, value + 1)
            ranges[symbol] = ValueRanges(least, max(ranges[symbol].upper, least))
        return [
            fact
            for fact in dict.fromkeys(map(sympy.sympify, facts))
            if self.sizes.knows(fact)
            and bound_sympy(_without_idle_limits(fact, ranges), ranges).lower is not sympy.true
            and solved(fact) not in self.known
        ]

    def _trace(self, shapes: Sequence[Sequence[sympy.Expr]]) -> ExportedProgram:
        examples = {n.node._expr: sympy.Max(n.node.hint, 2) for n in self.sizes.values}
        dynamic, remaining = ShapesCollection(), iter(shapes)

        def within(size: sympy.Expr) -> Any:
            most = bound_sympy(size, self.sizes.ranges).upper
            return Dim.AUTO(max=int(most) if most.is_Integer else None)

        def resized(example: torch.Tensor) -> torch.Tensor:
            shape = next(remaining)
            tensor = torch.empty_permuted(
                [int(size.xreplace(examples)) for size in shape],
                memory_order(example.stride()),
                dtype=example.dtype,
                device=example.device,
            )
            dynamic[tensor] = {d: within(size) for d, size in enumerate(shape) if size.free_symbols}
            return tensor

        args, kwargs = pytree.tree_map_only(torch.Tensor, resized, self.program.example_inputs)
        collected: Any = dynamic  # Before torch 2.14, the annotations of `export` leave it out.
        return torch.export.export(self.model, args, kwargs, dynamic_shapes=collected)


def _without_idle_limits(fact: sympy.Basic, ranges: dict[sympy.Symbol, Any]) -> sympy.Basic:
    """A size-oblivious slice has the size `min(512, n)` even where `n` is at most 512."""

    def least(*sizes: sympy.Expr) -> sympy.Expr:
        for size in sizes:
            most = bound_sympy(size, ranges).upper
            if all(most <= bound_sympy(other, ranges).lower for other in sizes if other != size):
                return size
        return Min(*sizes)

    return fact.replace(Min, least)


def _size(n: int | torch.SymInt) -> sympy.Expr:
    return n.node.expr if isinstance(n, torch.SymInt) else sympy.Integer(n)
