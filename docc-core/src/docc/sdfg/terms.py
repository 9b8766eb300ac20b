"""Immutable trees in which equal subtrees are one object.

Sizes, indices and scalar expressions are all terms. Because they are interned, comparing and
hashing cost nothing, and a common subexpression is simply a node that is reached twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self, TypeVar, cast
from weakref import WeakValueDictionary

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Visit = Callable[[Any], Any]

_LIVE: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


def remembered(function: F) -> F:
    """For a pure function of terms. The layers of a model ask the same of their indices."""
    return cast(F, lru_cache(maxsize=8192, typed=True)(function))


@dataclass(frozen=True, eq=False)
class Term:
    """A node of such a tree. Construct it with all its fields, by position."""

    def __init_subclass__(cls) -> None:
        # `__new__` sets the fields. A metaclass could do that too, but would slow `isinstance`.
        cls.__init__ = object.__init__  # type: ignore[method-assign]

    def __new__(cls, *values: Any) -> Self:
        key = (cls, *values)
        if (term := _LIVE.get(key)) is None:
            term = object.__new__(cls)
            vars(term).update(zip(cls.__match_args__, values, strict=True))
            term = _LIVE.setdefault(key, term)
        return term  # type: ignore[no-any-return]

    @property
    def parts(self) -> tuple[Any, ...]:
        """The terms (and plain integers) directly below this one."""
        return ()

    def rebuilt(self, visit: Visit) -> Any:
        """This term, simplified anew, with `visit` applied to each of its parts."""
        return self

    @cached_property
    def free(self) -> frozenset[Term]:
        """The variables on which the value depends."""
        return frozenset().union(*map(free, self.parts))

    @cached_property
    def below(self) -> tuple[Term, ...]:
        """All terms under this one, as `walk` gives them."""
        return tuple(walk(*self.parts))

    def substituted(self, values: Mapping[Any, Any]) -> Any:
        """For a term that binds variables: the result of `substitute`. Otherwise None."""
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        names: tuple[str, ...] = self.__match_args__
        return type(self), tuple(getattr(self, name) for name in names)


def free(term: object) -> frozenset[Term]:
    return term.free if isinstance(term, Term) else frozenset()


def walk(*roots: object) -> Iterator[Term]:
    """Each distinct term under `roots`, parts before the whole."""
    found: list[Term] = []
    for root in roots:
        if isinstance(root, Term):
            found += root.below
            found.append(root)
    return iter(found if len(roots) == 1 else dict.fromkeys(found))


def rewrite(root: T, rule: Callable[[Any, Visit], Any]) -> T:
    """Rewrite from the top. `rule(term, visit)` gives a replacement, or None to look inside."""
    return cast(T, _Rewriting(rule).visit(root))


class _Rewriting:
    """A closure would refer to itself, and leave all that it holds to the collector."""

    def __init__(self, rule: Callable[[Any, Visit], Any]) -> None:
        self._rule = rule
        self._done: dict[Term, Any] = {}

    def visit(self, term: Any) -> Any:
        if not isinstance(term, Term):
            return term
        if (result := self._done.get(term)) is None:
            if (result := self._rule(term, self.visit)) is None:
                result = term
                for part in term.parts:
                    if isinstance(part, Term) and self.visit(part) is not part:
                        result = term.rebuilt(self.visit)
                        break
            self._done[term] = result
        return result


def replace_terms(root: T, replacements: Mapping[Any, Any]) -> T:
    def rule(term: Term, _: Visit) -> Any:
        if term in replacements:
            return replacements[term]
        return term if replacements.keys().isdisjoint(term.below) else None

    return rewrite(root, rule) if replacements else root


def substitute(root: T, values: Mapping[Any, Any]) -> T:
    """Replace free variables, all at once."""
    values = {variable: value for variable, value in values.items() if variable is not value}

    def rule(term: Term, _: Visit) -> Any:
        if term.free.isdisjoint(values):
            return term
        return values[term] if term in values else term.substituted(values)

    return rewrite(root, rule) if values else root
