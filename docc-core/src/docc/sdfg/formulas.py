"""Sizes and conditions on them, for those who check a call and for those who read about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce

from docc.sdfg.dtypes import float64, int64
from docc.sdfg.scalar import Const, Expr, Index, Op, cast, const, index, op
from docc.sdfg.symbolic import Division, Extreme, Poly, Quotient, Size, Symbol, terms
from docc.sdfg.terms import Term, Visit, rewrite


def _converted(symbol: Symbol) -> Expr:
    return cast(index(symbol), float64)


def as_float(size: Size, value_of: Callable[[Symbol], Expr] = _converted) -> Expr:
    """In float64, which is exact up to 2**53 and then does not wrap around."""
    if isinstance(size, int):
        return const(size, float64)
    if isinstance(size, Poly):
        products = (
            reduce(Expr.__mul__, [*(as_float(atom, value_of) for atom in atoms), as_float(c)])
            for atoms, c in terms(size).items()
        )
        return reduce(Expr.__add__, products)
    if isinstance(size, Symbol):
        return value_of(size)
    a, b = (as_float(part, value_of) for part in size.parts)
    if isinstance(size, Extreme):
        return op(size.kind, a, b)
    assert isinstance(size, Division)
    return op("floor", a / b) if isinstance(size, Quotient) else a - op("floor", a / b) * b


def in_floats(formula: Expr, value_of: Callable[[Symbol], Expr]) -> Expr:
    """With `as_float` for each size in it."""

    def rule(term: Term, visit: Visit) -> Expr | None:
        match term:
            case Index(size):
                return as_float(size, value_of)
            case Const() if term.dtype is int64:
                return const(term.value, float64)
            case Op("cast", (operand,)):
                return cast(visit(operand), float64)
        return None

    return rewrite(formula, rule)


_INFIX = {
    **{"or": ("or", 1), "and": ("and", 2)},
    **{"eq": ("==", 3), "ne": ("!=", 3), "lt": ("<", 3), "le": ("<=", 3)},
    **{"add": ("+", 4), "sub": ("-", 4), "mul": ("*", 5), "div": ("/", 5)},
}
"""With their precedence."""
_TIGHTEST = 6


def spelt(formula: Size | Expr, names: Mapping[Symbol, str | Expr]) -> str:
    """As one would write it in Python. A symbol stands for its name, or for another formula."""

    def spell(term: object, least: int) -> str:
        text, precedence = bare(term)
        return text if precedence >= least else f"({text})"

    def infix(a: object, sign: str, b: object, precedence: int) -> tuple[str, int]:
        return f"{spell(a, precedence)} {sign} {spell(b, precedence + 1)}", precedence

    def bare(term: object) -> tuple[str, int]:
        match term:
            case Symbol():
                return bare(names[term])
            case Index(inner) | Op("cast", (inner,)):
                return bare(inner)
            case Const():
                return term.text.removesuffix(".0"), _TIGHTEST
            case Poly():
                return _polynomial(term, lambda atom: spell(atom, _TIGHTEST), bare)
            case Division(a, b):
                return infix(a, "//" if isinstance(term, Quotient) else "%", b, 5)
            case Op(name, (a, b)) if name in _INFIX:
                return infix(a, _INFIX[name][0], b, _INFIX[name][1])
            case Op(name) | Extreme(name):
                return f"{name}({', '.join(spell(part, 0) for part in term.parts)})", _TIGHTEST
        return str(term), _TIGHTEST

    return spell(formula, 0)


def _polynomial(
    size: Poly, factor: Callable[[object], str], bare: Callable[[object], tuple[str, int]]
) -> tuple[str, int]:
    text = ""
    for product, c in size.summands:
        number = [str(abs(c))] if abs(c) != 1 or not product else []
        alone = len(product) == 1 and not number and bare(product[0])[1] >= 5
        factors = [bare(product[0])[0]] if alone else [*number, *map(factor, product)]
        text += (" - " if c < 0 else " + ") + " * ".join(factors)
    text = text[3:] if text.startswith(" + ") else f"-{text[3:]}"
    return text, 4 if len(size.summands) > 1 or text.startswith("-") else 5
