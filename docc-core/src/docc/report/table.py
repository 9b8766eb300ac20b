"""A report as plain text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tabulate import tabulate

from docc.report import words
from docc.report.records import GraphRecord, Kernel, Rounding

if TYPE_CHECKING:
    from docc.report.report import Report

_HEADINGS = ("#", "time", "floor", "%", "bound", "algorithm", "result", "modules", "line")
_LONGEST_MODULES = 44
"""Past this many characters, only the first is named."""


def table(report: Report) -> str:
    lines = [f"{report.title}: {report.summary}"]
    for graph in report.graphs:
        lines += ["", *_graph(graph, len(report.graphs) > 1)]
    lines += ["", *report.machines]
    return "\n".join(map(words.printable, lines)).rstrip()


def _graph(graph: GraphRecord, is_one_of_many: bool) -> Iterator[str]:
    if is_one_of_many or graph.calls > 1:
        yield f"{graph.name}, {words.counted(graph.calls, 'call')}"
    if rows := [map(words.printable, _row(n, k)) for n, k in enumerate(graph.kernels)]:
        alignment = ["right"] * 4 + ["left"] * 5
        yield from tabulate(rows, _HEADINGS, disable_numparse=True, colalign=alignment).splitlines()
    for number, kernel in enumerate(graph.kernels):
        if kernel.fallback is not None:
            yield f"Fallback {number}: {kernel.name}, because {kernel.fallback}."
    if graph.rounding and graph.rounding.layers:
        yield from ["", *_layers(graph.rounding), words.rounding(graph.rounding), ""]
    yield from graph.notes
    yield f"Memory: {words.memory(graph)}."


def _layers(rounding: Rounding) -> list[str]:
    rows = [
        [words.printable(x.name), x.precision, f"{x.error:.2%}", f"{rounding.share(x):.1%}"]
        for x in rounding.layers
    ]
    headings, alignment = ("layer", "precision", "error", "share"), ["left"] * 2 + ["right"] * 2
    return tabulate(rows, headings, disable_numparse=True, colalign=alignment).splitlines()


def _modules(kernel: Kernel) -> str:
    """Code outside any submodule is known by its operators."""
    if not kernel.origins:
        return ""
    if not kernel.modules:
        return (
            f"({textwrap.shorten(words.operators(kernel), _LONGEST_MODULES, placeholder=' ...')})"
        )
    first, *others = kernel.modules
    text = words.modules(kernel)
    return f"{first} +{len(others)}" if others and len(text) > _LONGEST_MODULES else text


def _row(number: int, kernel: Kernel) -> list[str]:
    floor, share = kernel.floor, words.efficiency(kernel)
    results = (
        f"{str(x).replace(' ', '')} {x.layout}".removesuffix(" row-major") for x in kernel.writes
    )
    return [
        str(number),
        words.duration(kernel.seconds),
        words.duration(floor.seconds) if floor else "",
        "" if share is None else f"{share * 100:.0f}",
        floor.bound if floor else "fallback" if kernel.fallback else "",
        words.operator(kernel.name) if kernel.fallback else kernel.algorithm,
        ", ".join(results),
        _modules(kernel),
        kernel.lines[0] if kernel.lines else "",
    ]
