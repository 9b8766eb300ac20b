"""Reads a function's parameters with libclang.

It gets what the real compiler has preprocessed. So it needs no headers of its own, and sees the
same side of each `#if`. Its complaints are ignored: the real compiler has accepted the code.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from docc.errors import CompilerError, GraphError
from docc.kernels.signature import Declaration

LINE_MARKER = re.compile(r'^# (\d+) "(.*)".*\n', re.MULTILINE)


@dataclass(frozen=True)
class Function:
    place: str
    type: str
    parameters: list[Declaration]
    public: list[str]
    """All that the file defines and does not keep `static`."""


def read_function(text: str, name: str, file: str) -> Function:
    try:
        from clang import cindex
    except ImportError:
        raise CompilerError("reading a C kernel needs libclang: `pip install libclang`") from None
    flags = ["-x", "c", "-std=gnu11", "-w", "-ferror-limit=0"]
    unit = cindex.Index.create().parse("kernel.c", flags, [("kernel.c", text)])
    functions, public = {}, []
    for cursor in unit.cursor.get_children():
        if cursor.location.is_in_system_header or not _is_definition(cursor):
            continue
        if cursor.kind.name == "FUNCTION_DECL":
            functions[cursor.spelling] = cursor
        if cursor.linkage.name == "EXTERNAL":
            public.append(cursor.spelling)
    if name not in functions:
        known = ", ".join(functions) or "none"
        raise GraphError(f"{file} defines no function {name!r}. Its functions are: {known}")

    places = list(_places(text))

    def place(cursor: Any) -> str:
        return places[int(cursor.location.line) - 1]

    function = functions[name]
    spelling = function.type.get_canonical().spelling
    if function.result_type.get_canonical().spelling != "void" or "..." in spelling:
        raise GraphError(
            f"{place(function)}: a kernel returns void and has no `...`, but {name} is {spelling}"
        )
    parameters = [
        Declaration(cursor.spelling, cursor.type.get_canonical().spelling, place(cursor))
        for cursor in function.get_arguments()
    ]
    return Function(place(function), spelling, parameters, list(dict.fromkeys(public)))


def _is_definition(cursor: Any) -> bool:
    """To libclang a variable with no initialiser is no definition, though the linker gets one."""
    if cursor.kind.name == "VAR_DECL":
        return bool(cursor.is_definition() or cursor.storage_class.name != "EXTERN")
    return bool(cursor.kind.name == "FUNCTION_DECL" and cursor.is_definition())


def _places(text: str) -> Iterator[str]:
    """Where each line came from."""
    file, number = "", 1
    for line in text.split("\n"):
        yield f"{file}:{number}"
        number += 1
        if marker := LINE_MARKER.match(line + "\n"):
            escaped = marker[2].encode().decode("unicode_escape")
            file, number = escaped.encode("latin-1").decode(errors="replace"), int(marker[1])
