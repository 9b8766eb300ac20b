"""The transforms of Winograd's F(2 x 2) and F(4 x 4), as formulas and as routines."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from docc.codegen.body import Body
from docc.codegen.loops import Function, Pointer
from docc.sdfg.dtypes import float32, int64
from docc.sdfg.nodes import Field
from docc.sdfg.scalar import Expr, const, equal, op, select
from docc.sdfg.symbolic import Size, symbol
from docc_target_openmp.kernels.winograd.outliers import Energies

Transform = Callable[..., list[Expr]]


def _plus(x: Expr, factor: float, y: Expr) -> Expr:
    return op("fma", y, factor, x)


def _input_2(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a - c, b + c, c - b, b - d]


def _output_2(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a + b + c, b - c - d]


# These points give under half the rounding error of the usual 1 and 2, and their powers are exact.
_P, _Q = 0.625, 1.5


def _input_4(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    def at_both_signs(point: float, other: float) -> list[Expr]:
        even, odd = _plus(e, -(other**2), c), _plus(d, -(other**2), b)
        return [_plus(even, point, odd), _plus(even, -point, odd)]

    def at_an_end(low: Expr, middle: Expr, high: Expr) -> Expr:
        return _plus(_plus(high, -(_P**2 + _Q**2), middle), (_P * _Q) ** 2, low)

    return [at_an_end(a, c, e), *at_both_signs(_P, _Q), *at_both_signs(_Q, _P), at_an_end(b, d, f)]


def _output_4(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    even_p, odd_p, even_q, odd_q = b + c, b - c, d + e, d - e
    return [
        a + even_p + even_q,
        _plus(odd_p * _P, _Q, odd_q),
        _plus(even_p * _P**2, _Q**2, even_q),
        _plus(_plus(f, _P**3, odd_p), _Q**3, odd_q),
    ]


def _weight_4() -> tuple[tuple[float, ...], ...]:
    points = (0, _P, -_P, _Q, -_Q)
    scales = {p: math.prod(p - other for other in points if other != p) for p in points}
    return *((1 / scale, p / scale, p * p / scale) for p, scale in scales.items()), (0, 0, 1)


@dataclass(frozen=True)
class _Form:
    """The transforms in one dimension, at 0, ±1 and infinity, or at 0, ±P, ±Q and infinity."""

    input: Transform
    weight: tuple[tuple[float, ...], ...]
    output: Transform


FORMS = {
    2: _Form(_input_2, ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)), _output_2),
    4: _Form(_input_4, _weight_4(), _output_4),
}


def transformed_weights(weights: Field, m: int) -> Field:
    """[group, panel, 3, 3, c, lane] at the points: [group, panel, m + 2, m + 2, c, lane]."""

    def element(g: Size, panel: Size, y: Size, x: Size, c: Size, lane: Size) -> Expr:
        def factor(point: Size, tap: int) -> Expr:
            return _pick([const(row[tap], float32) for row in FORMS[m].weight], point)

        total: Expr = const(0, float32)
        for i, j in itertools.product(range(3), repeat=2):
            weight = weights.at(g, panel, i, j, c, lane)
            total = op("fma", factor(y, i) * factor(x, j), weight, total)
        return total

    return Field.of((*weights.shape[:2], m + 2, m + 2, *weights.shape[4:]), element)


@cache
def input_routine(m: int, lanes: int) -> Function:
    """Transforms the patch whose pixels lie at `addresses`, and measures its `Energies`."""
    addresses, target = Pointer("addresses", 0, int64), Pointer("points", 0, float32)
    gains, measured = Pointer("gains", 0, float32), Pointer("energies", 0, float32)
    channels, plane, side = symbol("channels"), symbol("plane"), m + 2
    body = Body()
    energies = Energies(body, m, lanes)

    def write(values: Sequence[Expr], first: Size, step: int) -> None:
        for n, value in enumerate(body.lower(*FORMS[m].input(*values))):
            body.store(target.at((first + n * step) * plane + c, lanes), value)

    for x in range(side):
        column = [body.pointer(addresses.at(y * side + x), float32, "pixel") for y in range(side)]
        with body.loop(channels, "rolled", "c", step=lanes) as c:
            pixels = [body.let(source.at(c, lanes)) for source in column]
            energies.include(x, pixels, gains.at(c, lanes))
            write(pixels, x, side)
    with body.loop(side, "rolled", "y") as y, body.loop(channels, "rolled", "c", step=lanes) as c:
        write(
            [body.let(target.at((y * side + x) * plane + c, lanes)) for x in range(side)],
            y * side,
            1,
        )
    energies.store(measured)
    parameters = addresses, channels, target, plane, gains, measured
    return body.function(f"winograd_{m}_input", parameters, "routine")


@cache
def output_routine(m: int, lanes: int, width: int) -> Function:
    source, target = Pointer("points", 0, float32), Pointer("pixels", 0, float32)
    body, side = Body(), m + 2

    def applied(values: Sequence[Expr]) -> list[Expr]:
        return [*map(body.let, FORMS[m].output(*values))]

    with body.loop(width, "rolled", "c", step=lanes) as c:
        columns = [
            applied([body.let(source.at((y * side + x) * width + c, lanes)) for y in range(side)])
            for x in range(side)
        ]
        for y, row in enumerate(zip(*columns, strict=True)):
            for x, value in enumerate(applied(row)):
                body.store(target.at((y * m + x) * width + c, lanes), value)
    return body.function(f"winograd_{m}_output_{width}", [source, target], "routine")


def _pick(values: Sequence[Expr], position: Size) -> Expr:
    result = values[-1]
    for n, value in enumerate(values[:-1]):
        result = select(equal(position, n), value, result)
    return result
