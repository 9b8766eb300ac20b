"""The passes in order, and the loop that runs them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from docc.passes.attention import recognise_attention
from docc.passes.concatenation import fuse_concatenations
from docc.passes.dequantized import integer_products
from docc.passes.epilogues import fuse_epilogues
from docc.passes.fast_math import fold_scales, skip_rounding
from docc.passes.hoisting import hoist_from_loops
from docc.passes.in_place import expose_updates, update_in_place
from docc.passes.inline import fuse_pointwise, fuse_reductions
from docc.passes.layout import choose_layouts
from docc.passes.memory import plan_memory
from docc.passes.prepare import split_prepare
from docc.passes.quantize import quantize_products
from docc.passes.simplify import remove_dead_nodes, share_equal_nodes
from docc.sdfg.nodes import SDFG, Call

Pass = Callable[[SDFG], SDFG]
Observer = Callable[[str, SDFG, float], None]
"""Is given a pass's name, its result and the seconds that it took."""


def pipeline(
    implement_library_nodes: Pass,
    for_target: Callable[[list[Pass]], list[Pass]],
    fast_math: bool,
    precision: str | None,
) -> list[Pass]:
    """All that happens to an SDFG between the front end and the scheduling of its kernels."""

    def quantize(sdfg: SDFG) -> SDFG:
        return quantize_products(sdfg, precision) if precision else sdfg

    optimising = [
        remove_dead_nodes,
        expose_updates,
        remove_dead_nodes,
        share_equal_nodes,
        *([integer_products(rounds_activations=bool(precision))] if fast_math else []),
        fuse_pointwise,
        fuse_concatenations,
        fuse_epilogues,
        recognise_attention,
        remove_dead_nodes,
        fuse_reductions,
        fold_scales,
        *([quantize] if precision else []),
        implement_library_nodes,
        # Plans and expansions have brought new maps.
        share_equal_nodes,
        fuse_pointwise,
        fuse_epilogues,
        skip_rounding,
        remove_dead_nodes,
        choose_layouts,
    ]
    inexact = (recognise_attention, fold_scales, skip_rounding)
    return [
        *for_target([step for step in optimising if fast_math or step not in inexact]),
        hoist_from_loops,
        update_in_place,
        split_prepare,
        plan_memory,
    ]


def run_passes(sdfg: SDFG, passes: Sequence[Pass], observe: Observer) -> SDFG:
    for step in passes:
        started = time.perf_counter()
        # A library has one `prepare`, which serves the outermost graph.
        sdfg = step(sdfg) if step is split_prepare else _everywhere(step, sdfg)
        observe(step.__name__, sdfg, time.perf_counter() - started)
    return sdfg


def _everywhere(step: Pass, sdfg: SDFG) -> SDFG:
    body = tuple(
        node.with_nested(lambda inner: _everywhere(step, inner)) if isinstance(node, Call) else node
        for node in sdfg.body
    )
    return step(replace(sdfg, body=body))
