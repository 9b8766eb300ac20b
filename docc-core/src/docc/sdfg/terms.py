"""Immutable trees in which equal subtrees are one object.

Sizes, indices and scalar expressions are all terms. Because they are interned, comparing and
hashing cost nothing, and a common subexpression is simply a node that is reached twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

T = TypeVar("T")
Visit = Callable[[Any], Any]

_LIVE: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class _Interning(type):
    def __call__(cls, *values: Any) -> Any:
        key = (cls, *values)
        found = _LIVE.get(key)
        return _LIVE.setdefault(key, super().__call__(*values)) if found is None else found


@dataclass(frozen=True, eq=False)
class Term(metaclass=_Interning):
    """A node of such a tree. Construct it with all its fields, by position."""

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

    def substituted(self, values: Mapping[Any, Any]) -> Any:
        """For a term that binds variables: the result of `substitute`. Otherwise None."""
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


def free(term: object) -> frozenset[Term]:
    return term.free if isinstance(term, Term) else frozenset()


def walk(*roots: object) -> Iterator[Term]:
    """Each distinct term under `roots`, parts before the whole."""
    seen: set[Term] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        term, expanded = stack.pop()
        if not isinstance(term, Term):
            continue
        if expanded:
            yield term
        elif term not in seen:
            seen.add(term)
            stack.append((term, True))
            stack.extend((part, False) for part in reversed(term.parts))


def rewrite(root: T, rule: Callable[[Any, Visit], Any]) -> T:
    """Rewrite from the top. `rule(term, visit)` gives a replacement, or None to look inside."""
    done: dict[Term, Any] = {}

    def visit(term: Any) -> Any:
        if not isinstance(term, Term):
            return term
        if term not in done:
            replacement = rule(term, visit)
            if replacement is None:
                unchanged = all(visit(part) is part for part in term.parts)
                replacement = term if unchanged else term.rebuilt(visit)
            done[term] = replacement
        return done[term]

    return cast(T, visit(root))


def replace_terms(root: T, replacements: Mapping[Any, Any]) -> T:
    return rewrite(root, lambda term, _: replacements.get(term))


def substitute(root: T, values: Mapping[Any, Any]) -> T:
    """Replace free variables, all at once."""
    values = {variable: value for variable, value in values.items() if variable is not value}

    def rule(term: Term, _: Visit) -> Any:
        if term.free.isdisjoint(values):
            return term
        return values[term] if term in values else term.substituted(values)

    return rewrite(root, rule) if values else root
