"""Every path through a method that its declared sizes can take.

A trace follows its example through each branch on a size, and notes a guard there. So each guard is
turned round, sizes are sought that get so far and then go the other way, and the method is traced
again. A trace that gives the operators of a known path adds its sizes to that one. This is also how
the sizes 0 and 1 are proven, about which tracing assumes without asking.
"""

from __future__ import annotations

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import sympy
import torch
from torch.utils._sympy.functions import Mod, PythonMod

from docc.errors import UnsupportedError
from docc.pytorch.exporting.declared import Declared, Point
from docc.pytorch.exporting.empty import sizes_that_may_be_zero
from docc.pytorch.exporting.search import Facts, find_sizes
from docc.pytorch.exporting.size_one import only_excludes_one, size_oblivious
from docc.pytorch.exporting.sizes import DynamicSizes, warn_of_fixed_sizes
from docc.pytorch.exporting.sources import inputs_of
from docc.pytorch.exporting.tracing import Method
from docc.pytorch.exporting.trials import Guard, Sizes, Tracer, Trial

_MOST_PATHS = 8
"""Each costs about as much to compile as a model without branches."""
_MOST_TRIALS = 32
"""Enough for every combination of five sizes that are 1. Each takes seconds for a large model."""

Decompose = Callable[[torch.export.ExportedProgram, DynamicSizes], Method]
Check = Callable[[Method], object]

_log = logging.getLogger("docc")


def trace_paths(
    model: torch.nn.Module, declared: Declared, decompose: Decompose, check: Check
) -> list[Method]:
    """The most general comes first. Each has the conditions under which it is the model.

    A path to which only unnamed sizes lead is left out, with a warning, if `check` raises for it.
    """
    tracer = Tracer(model)
    first = tracer.first(declared)
    names = [source.names[0] for source in inputs_of(first.program)]
    ties = _ties(first)
    zeros = _zeros(first) | declared.meant_to_be_zero()
    first = replace(first, declared=declared.narrowed(names, ties, zeros))
    paths = _Explorer(tracer, first, decompose, check).explore()

    fixed = {symbol: size for symbol, size in ties.items() if size.is_number} | _needed(paths)
    if tracer.objection and any(
        size in declared.variables and not declared.variables[size].may_be_fixed for size in fixed
    ):
        raise tracer.objection
    shown = {s: x.dimension for s, x in declared.variables.items()}
    texts = {s: sympy.Symbol(f"{names[d.input]}.shape[{d.axis}]") for s, d in shown.items()}
    warn_of_fixed_sizes([f"{size.xreplace(texts)} = {value}" for size, value in fixed.items()])
    paths.sort(key=lambda path: -len(path.trial.roots))
    return [path.finished() for path in paths]


def _ties(first: Trial) -> Sizes:
    """The sizes without a name that operators or loops have fixed, or made equal to others."""
    equalities = (x.fact for x in first.guards if x.is_choice and isinstance(x.fact, sympy.Eq))
    chosen = {symbol for fact in equalities for symbol in fact.free_symbols}
    return {
        symbol: size
        for symbol, size in first.sizes.items()
        if size != symbol and symbol not in chosen and not first.declared.variables[symbol].is_named
    }


def _zeros(trial: Trial) -> set[sympy.Symbol]:
    """The declared sizes that the program's operators can take as 0."""
    formulas, roots = trial.declared.formulas, trial.roots
    asked = {old for old, size in roots.items() if formulas.bounds(size)[0] == 0}
    zeros = {roots[old] for old in sizes_that_may_be_zero(trial.program, asked)}
    return {s for s, size in trial.sizes.items() if size in zeros or size == 0}


def _needed(paths: Sequence[_Path]) -> Sizes:
    """The sizes and formulas that have one value on all paths, though they need not.

    A path for 0 or 1 does not make a size vary.
    """
    first, regions = paths[0].trial, [path.conditions() for path in paths]

    def is_everywhere(fact: sympy.Basic) -> bool:
        pairs = zip(paths, regions, strict=True)
        usual = [x for path, x in pairs if all(path.trial.point[s] > 1 for s in fact.free_symbols)]
        return all(fact in region for region in usual or regions)

    return {
        fact.lhs: fact.rhs
        for fact in dict.fromkeys(itertools.chain(*regions))
        if isinstance(fact, sympy.Eq) and fact.rhs.is_number
        if not isinstance(fact.lhs, Mod | PythonMod)
        if is_everywhere(fact) and find_sizes(first.declared, ~fact, (), regions, first.point)
    }


@dataclass
class _Path:
    trial: Trial
    method: Method
    needs: list[Guard]
    """What decomposing has assumed."""
    regions: list[Facts]
    """The guards of each trial that has given its operators."""

    @staticmethod
    def of(trial: Trial, decompose: Decompose) -> _Path:
        declared, sizes, zeros = trial.declared, DynamicSizes(), _zeros(trial)
        traced = {
            size: trial.program.range_constraints.get(old) for old, size in trial.roots.items()
        }
        facts = [sympy.Eq(symbol, size) for symbol, size in trial.sizes.items()]
        for symbol, x in declared.variables.items():
            low, high = max(x.low, int(symbol not in zeros)), x.high
            if (bounds := traced.get(symbol)) is not None:
                # PyTorch gives 2 as the least size where nobody has stated one.
                low = max(low, int(bounds.lower)) if bounds.lower > 2 else low
                high = min(high, int(bounds.upper)) if bounds.upper.is_Integer else high
            with size_oblivious():
                sizes.declare(x.dimension, low, high, trial.point[symbol])
            facts += [symbol >= low, symbol <= high]
        renewed = dict(zip(declared.variables, sizes.dimensions, strict=True))
        sizes.renewed = {old: size.xreplace(renewed) for old, size in trial.roots.items()}
        # A call hears first of the declared ranges. The narrower ones are among the facts.
        sizes.ranges = {renewed[s]: (x.low, x.high) for s, x in declared.variables.items()}

        method = decompose(trial.program, sizes)
        needs = [Guard(fact, True) for fact in facts]
        for fact in method.conditions:
            fact = fact.xreplace({new: old for old, new in renewed.items()})
            needs.append(Guard(fact, only_excludes_one(fact)))
        return _Path(trial, method, [x for x in needs if declared.formulas.is_open(x.fact)], [])

    def takes(self, trial: Trial) -> bool:
        holds = trial.declared.formulas.holds
        fits = all(holds(need.fact, trial.point) for need in self.needs)
        return fits and trial.computes_like(self.trial, trial.sizes)

    def conditions(self) -> list[sympy.Basic]:
        needed = [need.fact for need in self.needs]
        common = [x for x in self.regions[0] if all(x in region for region in self.regions)]
        known = {*needed, *common}
        rests = (sympy.And(*(x for x in region if x not in known)) for region in self.regions)
        either = sympy.simplify_logic(sympy.Or(*rests), "cnf", deep=False)
        return list(dict.fromkeys([*common, *sympy.ordered(sympy.And.make_args(either)), *needed]))

    def finished(self) -> Method:
        sizes = self.method.sizes.dimensions
        renewed = dict(zip(self.trial.declared.variables, sizes, strict=True))
        return replace(self.method, conditions=[x.xreplace(renewed) for x in self.conditions()])


@dataclass(frozen=True)
class _Turn:
    """A guard that is to go the other way."""

    guard: Guard
    before: Facts
    near: Point


class _Explorer:
    def __init__(self, tracer: Tracer, first: Trial, decompose: Decompose, check: Check) -> None:
        self._tracer, self._declared = tracer, first.declared
        self._decompose, self._check = decompose, check
        self._paths = [_Path.of(first, decompose)]
        self._is_oblivious = first.is_oblivious
        self._turns: deque[_Turn] = deque()
        self._settled: list[Facts] = []
        """Where a path runs, or the model fails."""
        self._branches: list[Guard] = []
        """Those that have led to another path."""
        self._note(first, self._paths[0], ())

    def explore(self) -> list[_Path]:
        for count, (turn, point) in enumerate(self._open_turns()):
            if count == 0 and not self._is_oblivious and self._widen():
                self._turns.appendleft(turn)
            elif count == _MOST_TRIALS:
                self._warn(point, f"docc stops after {_MOST_TRIALS} traces")
                break
            else:
                self._follow(turn, point)
            if len(self._paths) > _MOST_PATHS:
                return self._give_up()
        return self._paths

    def _open_turns(self) -> Iterator[tuple[_Turn, Point]]:
        while self._turns:
            turn = self._turns.popleft()
            wanted = ~turn.guard.fact, turn.before, self._settled, turn.near
            if (point := find_sizes(self._declared, *wanted)) is not None:
                yield turn, point

    def _widen(self) -> bool:
        """Size-oblivious tracing has fewer guards, so that one trial may stand for many."""
        first = self._paths[0]
        trial = self._tracer.at(self._declared, first.trial.point, is_oblivious=True)
        self._is_oblivious = not trial.has_failed and first.takes(trial)
        if self._is_oblivious:
            self._note(trial, first, ())
        return self._is_oblivious

    def _follow(self, turn: _Turn, point: Point) -> None:
        trial = self._tracer.at(self._declared, point, self._is_oblivious)
        if trial.has_failed and self._is_oblivious:
            trial = self._tracer.at(self._declared, point, is_oblivious=False)
        path = None
        try:
            path = self._path_of(trial, turn.guard)
        except UnsupportedError as error:
            self._warn(point, str(error))
        except Exception as error:  # Of the model, or of an operator that is decomposed.
            if self._is_named(turn.guard) or not trial.has_failed:
                self._warn(point, str(error).strip().partition("\n")[0] or type(error).__name__)
        self._note(trial, path, [*turn.before, ~turn.guard.fact])

    def _path_of(self, trial: Trial, branch: Guard) -> _Path:
        if isinstance(trial.outcome, Exception):
            raise trial.outcome
        if known := next((x for x in self._paths if x.takes(trial)), None):
            return known
        path = _Path.of(trial, self._decompose)
        if path.method.signature != self._paths[0].method.signature:
            raise UnsupportedError("the outputs differ in number, type or rank")
        if not self._is_named(branch):
            self._check(path.method)
        self._paths.append(path)
        self._branches.append(branch)
        return path

    def _note(self, trial: Trial, path: _Path | None, sought: Facts) -> None:
        """The facts that were `sought` are turned by another trial's guards."""
        if path:
            path.regions.append([guard.fact for guard in trial.guards])
        facts: list[sympy.Basic] = []
        for guard in (*trial.guards, *(path.needs if path else ())):
            is_new = guard.fact not in facts and guard.fact not in sought
            if is_new and (guard.is_choice or (path and self._is_named(guard))):
                self._turns.append(_Turn(guard, tuple(facts), trial.point))
            facts.append(guard.fact)
        self._settled.append(facts if path else [*sought, *facts])

    def _is_named(self, guard: Guard) -> bool:
        return any(self._declared.variables[s].is_named for s in guard.fact.free_symbols)

    def _warn(self, point: Point, reason: str) -> None:
        sizes = (f"{x.dimension.name} = {point[s]}" for s, x in self._declared.variables.items())
        _log.warning("docc: this export refuses sizes such as %s: %s", ", ".join(sizes), reason)

    def _give_up(self) -> list[_Path]:
        places: dict[str, dict[str, None]] = {}
        for guard in self._branches:
            places.setdefault(guard.place, {})[self._declared.formulas.text(guard.fact)] = None
        lines = [f"  {', '.join(x)}{place and f' at {place}'}" for place, x in places.items()]
        said = "\n".join(
            [f"the sizes take more than {_MOST_PATHS} paths, by these branches:", *lines]
        )
        symbols = (s for guard in self._branches for s in guard.fact.free_symbols)
        if not all(self._declared.variables[s].may_be_fixed for s in symbols):
            raise UnsupportedError(
                f"{said}\nNarrow the ranges, or declare multiples as in 32 * Dim(...). With "
                "Dim.AUTO, the export takes only the example's path."
            )
        _log.warning("docc: %s\nThis export takes only the example's path.", said)
        return self._paths[:1]
