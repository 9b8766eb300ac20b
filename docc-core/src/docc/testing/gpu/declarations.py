"""Compares a target's account of its driver with the vendor's real header. It needs libclang."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from clang import cindex

from docc.gpu import GpuTarget

_NEVER_CALLED = "begin_capture", "end_capture"


def driver_mismatches(
    target: GpuTarget, header: str, flags: Sequence[str], facts: Mapping[str, str]
) -> list[str]:
    """What differs between the target's driver file and `header`, which `flags` let one find.

    Each function that the file binds must be declared there under that very name, and pass and
    return its values in the same way. `facts` pairs C expressions that must be equal.
    """
    file = target.vendor.include / f"{target.vendor.prefix}_driver.c"
    asserts = (f'_Static_assert(({a}) == ({b}), "{a}");' for a, b in facts.items())
    text = "\n".join([f"#include <{header}>", f'#include "{file.name}"', *asserts])
    # The libclang wheel has no stddef.h.
    command = [*target.toolchain.command, "-print-file-name=include"]
    folders = [*target.vendor.folders, subprocess.check_output(command, text=True).strip()]
    arguments = [*flags, *(f"-I{folder}" for folder in folders)]
    unit = cindex.Index.create().parse("check.c", arguments, [("check.c", text)])
    problems = [str(said) for said in unit.diagnostics if said.severity >= said.Error]

    declared = {cursor.spelling: cursor for cursor in unit.cursor.get_children()}
    bindings = re.findall(r'\{&(\w+)\.(\w+), "(\w+)"\}', file.read_text("utf-8"))
    ours = {
        (table, field.spelling): field.type.get_pointee()
        for table in {table for table, _, _ in bindings}
        for field in declared[table].type.get_canonical().get_fields()
    }
    for table, field, name in bindings:
        signature = _signature(ours.pop((table, field)))
        if name not in declared:
            problems.append(f"{header} does not declare {name}")
        elif (theirs := _signature(declared[name].type)) != signature:
            problems.append(f"{name} is {theirs}, but {table}.{field} is {signature}")
    unbound = (f"{table}.{field}" for table, field in ours if field not in _NEVER_CALLED)
    return problems + [f"{name} is not bound" for name in unbound]


def _signature(function: Any) -> list[str]:
    function = function.get_canonical()
    return [_passing(type_) for type_ in (function.get_result(), *function.argument_types())]


def _passing(type_: Any) -> str:
    """As much of a type as a call depends on. A handle is as good as any 64-bit integer."""
    type_ = type_.get_canonical()
    if type_.kind == cindex.TypeKind.POINTER:
        pointee = type_.get_pointee()
        is_opaque = pointee.kind in (cindex.TypeKind.VOID, cindex.TypeKind.RECORD)
        return "8 bytes" if is_opaque else f"to {_passing(pointee)}"
    if type_.kind in (cindex.TypeKind.FLOAT, cindex.TypeKind.DOUBLE, cindex.TypeKind.RECORD):
        return str(type_.spelling)
    return f"{type_.get_size()} bytes"
