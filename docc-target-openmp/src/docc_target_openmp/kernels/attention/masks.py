"""Finds the keys that a mask hides, as a causal mask, a window and an unfilled cache do."""

from __future__ import annotations

import math

from docc.codegen.body import Body
from docc.codegen.loops import Break
from docc.sdfg.dtypes import int32
from docc.sdfg.nodes import Field
from docc.sdfg.scalar import cast, const, index, op, widen
from docc.sdfg.symbolic import Size, larger, smaller

_RUN = 16
"""Keys that are looked at together."""


def visible_keys(body: Body, bias: Field, first: Size, last: Size) -> tuple[Size, Size]:
    """The range, less the runs at its ends in which the `bias` [queries, keys] is all -inf."""
    queries, keys = bias.shape

    def leave_if_visible(start: Size, stop: Size) -> None:
        seen = body.variable(const(0, int32), "seen")
        with (
            body.loop(queries, "rolled", "r") as r,
            body.loop(keys, "serial", "j", start=start, stop=stop) as j,
        ):
            body.assign(seen, seen | cast(op("ne", widen(bias.at(r, j)), -math.inf), int32))
        with body.when(op("ne", seen, 0) | op("le", stop, start)):
            body.add(Break())

    low, high = body.variable(index(first), "low"), body.variable(index(last), "high")
    with body.repeat():
        stop = body.size(high, keys + 1, "stop")
        leave_if_visible(start := larger(stop - _RUN, first), stop)
        body.assign(high, index(start))
    last = body.size(high, keys + 1, "last")
    with body.repeat():
        start = body.size(low, keys + 1, "start")
        leave_if_visible(start, stop := smaller(start + _RUN, last))
        body.assign(low, index(stop))
    return body.size(low, keys + 1, "first"), last
