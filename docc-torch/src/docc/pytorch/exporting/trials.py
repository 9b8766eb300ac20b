"""One trace of a module at some sizes, and the other sizes for which it holds.

By default `torch.export` takes each dynamic size to be at least 2, so Python's `if n == 1` leaves
no guard. Size-oblivious tracing assumes only that sizes are not 0, but fewer models allow it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import sympy
import torch
from torch._dynamo.exc import UserError, UserErrorType
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._sympy.numbers import int_oo

from docc.errors import UnsupportedError
from docc.pytorch.exporting.copies import doubtful_copies
from docc.pytorch.exporting.declared import Declared, Point, tensors_of
from docc.pytorch.exporting.listing import listing
from docc.pytorch.exporting.obstacles import of_branch_on_data, refuse
from docc.pytorch.exporting.questions import (
    Namespaces,
    Questions,
    noting_questions,
    symbolic_builtins,
)
from docc.pytorch.exporting.size_one import size_oblivious
from docc.pytorch.exporting.sizes import facts_of, roots_of, size_of, solved
from docc.pytorch.exporting.sources import inputs_of
from docc.pytorch.lowerings import whole_recurrence

Sizes = dict[sympy.Symbol, sympy.Expr]


@dataclass(frozen=True)
class Guard:
    fact: sympy.Basic
    is_choice: bool
    """Whether the model may well run where it does not hold. Otherwise an operator needs it."""
    place: str = ""
    """In the model's own code."""


@dataclass(frozen=True)
class Trial:
    declared: Declared
    point: Point
    is_oblivious: bool
    outcome: ExportedProgram | Exception
    seen: list[Any]
    """The sizes that the model was given, one after another: symbols of tracing, or numbers."""
    questions: Questions

    @property
    def program(self) -> ExportedProgram:
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome

    @property
    def has_failed(self) -> bool:
        return isinstance(self.outcome, Exception)

    @cached_property
    def roots(self) -> Sizes:
        """What each of the program's symbols is."""
        shown = roots_of(inputs_of(self.program)).items()
        shapes = self.declared.shapes
        return {old: (shapes[d.input][d.axis] - d.offset) / d.scale for old, (d, _) in shown}

    @cached_property
    def sizes(self) -> Sizes:
        """What each declared size is in the program: itself, a number, or a formula of others."""
        inputs = inputs_of(self.program)
        return {
            symbol: (size_of(inputs[d.input].example.shape[d.axis]).xreplace(self.roots) - d.offset)
            / d.scale
            for symbol, variable in self.declared.variables.items()
            for d in [variable.dimension]
        }

    @cached_property
    def guards(self) -> list[Guard]:
        """All that the trace has assumed of the declared sizes, in order. It may have failed."""
        guards, meanings, environment = [], {} if self.has_failed else dict(self.roots), None
        for n, size in zip(self.seen, itertools.chain(*self.declared.shapes), strict=False):
            if isinstance(n, int):
                guards.append(Guard(sympy.Eq(size, n), True))
                continue
            environment, meanings[n.node._expr] = n.node.shape_env, size
            guards += [Guard(sympy.Ne(size, n), True) for n in range(2 - self.is_oblivious)]
        for position, fact in enumerate(facts_of(environment) if environment else ()):
            if fact.free_symbols <= meanings.keys():
                place = self.questions.places.get(position, "")
                is_branch = position in self.questions.branches
                guards.append(Guard(fact.xreplace(meanings), is_branch, place))
        is_open = self.declared.formulas.is_open
        return [replace(x, fact=solved(x.fact)) for x in guards if is_open(x.fact)]

    def computes_like(self, other: Trial, sizes: Mapping[sympy.Symbol, Any]) -> bool:
        """Whether both have the same operators, given these values for the declared sizes."""
        if doubtful_copies(self.program) or doubtful_copies(other.program):
            return False
        with suppress(ArithmeticError):  # One may divide by a size that is 0 in the other.
            ours, theirs = (
                listing(x.program, {old: size.xreplace(sizes) for old, size in x.roots.items()})
                for x in (self, other)
            )
            return ours == theirs
        return False


@dataclass
class Tracer:
    model: torch.nn.Module
    objection: Exception | None = None
    """PyTorch's, if the example's path does not take all declared sizes."""
    _converters: Namespaces = field(default_factory=dict)

    def first(self, declared: Declared) -> Trial:
        """Raises what tracing has raised."""
        for point, is_oblivious in _first_attempts(declared):
            trial = self._trace(declared, point, is_oblivious, as_declared=True)
            if _is_objection(trial.outcome) and declared.fits_its_example():
                assert isinstance(trial.outcome, Exception)
                self.objection, trial = trial.outcome, self.at(declared, point, is_oblivious)
            if not trial.has_failed:
                return trial
        assert isinstance(trial.outcome, Exception)
        if isinstance(trial.outcome, GuardOnDataDependentSymNode):
            refuse([of_branch_on_data(trial.outcome, self.model)])
        if min(declared.example.values(), default=2) < 2:
            trial.outcome.add_note("If an example has the size 0 or 1 where it is to vary, try 2.")
        raise trial.outcome

    def at(self, declared: Declared, point: Point, is_oblivious: bool) -> Trial:
        """Sizes of 0 and 1 are fixed. The others vary as far as the model's path allows."""
        return self._trace(declared, point, is_oblivious, as_declared=False)

    def _trace(
        self, declared: Declared, point: Point, is_oblivious: bool, as_declared: bool
    ) -> Trial:
        """Where a built-in may have fixed a size, it tries stand-ins. The example must agree."""
        export = partial(self._export, declared, point, is_oblivious, as_declared)
        trial = export(self._converters)
        better, converters = trial, self._converters
        while not better.has_failed and better.questions.converters.keys() - converters.keys():
            converters = converters | better.questions.converters
            better = export(converters)
        if better is trial or _is_objection(better.outcome):
            return better
        if better.has_failed or not better.computes_like(trial, trial.point):
            return trial
        self._converters = converters
        return better

    def _export(
        self,
        declared: Declared,
        point: Point,
        is_oblivious: bool,
        as_declared: bool,
        converters: Namespaces,
    ) -> Trial:
        seen: list[Any] = []

        def begin(_: object, *inputs: Any) -> None:
            if not seen:
                seen.extend(n for x in tensors_of(inputs) for n in x.shape)
                if not as_declared:
                    _limit(seen, declared)

        outcome: ExportedProgram | Exception
        with (
            self.model.register_forward_pre_hook(begin, prepend=True, with_kwargs=True),
            size_oblivious(is_oblivious),
            whole_recurrence(),
            symbolic_builtins(converters.values()),
            noting_questions() as questions,
        ):
            try:
                examples = declared.examples_at(point)
                shapes = declared.dynamic_shapes if as_declared else _automatic(declared, examples)
                outcome = torch.export.export(self.model, *examples, dynamic_shapes=shapes)
                if is_oblivious and doubtful_copies(outcome):
                    raise UnsupportedError("a copy that is written to may be a view at some sizes")
                # A GraphModule is traced without its hooks.
                seen = seen or [n for x in inputs_of(outcome) for n in x.example.shape]
            except Exception as error:  # The model may raise anything at a size it does not take.
                outcome = error
        return Trial(declared, point, is_oblivious, outcome, seen, questions)


def _first_attempts(declared: Declared) -> Iterator[tuple[Point, bool]]:
    """Only size-oblivious tracing lets an example of 0 or 1 vary, and few models allow it at 0."""
    if min(declared.example.values(), default=2) < 2:
        yield declared.at_least(1), True
        # Another input's size may have to grow along.
        if 0 in declared.example.values():
            yield declared.example, True
    yield declared.example, False


def _is_objection(outcome: object) -> bool:
    if isinstance(outcome, UserError):
        return outcome.error_type is UserErrorType.CONSTRAINT_VIOLATION
    return isinstance(outcome, ValueError) and "user-specified ranges" in str(outcome)


def _automatic(declared: Declared, examples: Any) -> Any:
    dynamic = ShapesCollection()
    for x, shape in zip(tensors_of(examples), declared.shapes, strict=True):
        varying = (d for d, size in enumerate(shape) if size.free_symbols and x.shape[d] > 1)
        dynamic[x] = dict.fromkeys(varying, Dim.AUTO)
    return dynamic


def _limit(seen: list[Any], declared: Declared) -> None:
    """`Dim.AUTO` takes its bounds into account only after tracing."""
    for n, size in zip(seen, itertools.chain(*declared.shapes), strict=True):
        if isinstance(n, torch.SymInt) and n.node.shape_env is not None:
            low, high = declared.formulas.bounds(size)
            most = int(high) if math.isfinite(high) else int_oo
            n.node.shape_env.constrain_symbol_range(n.node._expr, int(low), most)
