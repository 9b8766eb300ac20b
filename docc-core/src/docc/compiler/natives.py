"""The C that the `Native` nodes of an SDFG bring into its library."""

from __future__ import annotations

from collections.abc import Iterator

from docc.compiler.toolchain import Unit
from docc.errors import TargetError
from docc.plugins.target import Target
from docc.sdfg import SDFG, Call, Native


def native_units(sdfg: SDFG, target: Target) -> list[Unit]:
    units = {node.name: Unit(node.source, node.flags) for node in _natives(sdfg)}
    if units and target.device != "cpu":
        raise TargetError(
            f"a C kernel ({min(units)}) works on the host's memory, but the target "
            f"{target.name!r} keeps tensors on {target.device!r}. Choose a target for the CPU."
        )
    return [*units.values(), Unit('#include "docc_native.c"', ())] if units else []


def _natives(sdfg: SDFG) -> Iterator[Native]:
    for node in sdfg.body:
        if isinstance(node, Native):
            yield node
        elif isinstance(node, Call):
            for inner, _ in node.bindings:
                yield from _natives(inner)
