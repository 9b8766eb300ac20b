"""A report as one page of HTML. `templates/` has the markup, which escapes every value."""

from __future__ import annotations

import linecache
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

import jinja2

from docc.report import drawing, words
from docc.report.records import GraphRecord, Kernel
from docc.sdfg import Origin

if TYPE_CHECKING:
    from docc.report.report import Report

_COLOURED = ("conv", "matmul", "attention", "reduction", "fallback")


@dataclass(frozen=True)
class Group:
    """The steps of a graph that share one function."""

    number: int
    """Of the first."""
    kernels: list[Kernel]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def floor(self) -> float:
        return sum(kernel.floor.seconds for kernel in self.kernels if kernel.floor)


def page(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": words.duration, "amount": words.amount}
    for function in (_family, _families, _groups, _places, _place, _code):
        environment.filters[function.__name__.lstrip("_")] = function
    template = environment.get_template("page.html")
    return template.render(report=report, words=words, drawing=drawing)


def _family(kernel: Kernel) -> str:
    name = kernel.algorithm.partition(":")[0]
    return name if name in _COLOURED else "other"


def _families(graph: GraphRecord) -> list[tuple[str, float]]:
    seconds: dict[str, float] = defaultdict(float)
    for kernel in graph.kernels:
        seconds[_family(kernel)] += kernel.seconds
    return sorted(seconds.items(), key=lambda item: -item[1])


def _groups(graph: GraphRecord) -> list[Group]:
    numbers = defaultdict(list)
    for number, kernel in enumerate(graph.kernels):
        numbers[kernel.name].append(number)
    groups = (Group(each[0], [graph.kernels[n] for n in each]) for each in numbers.values())
    return sorted(groups, key=lambda group: -group.seconds)


def _places(kernel: Kernel) -> list[tuple[Origin, list[str]]]:
    """Each line in each module, with the operators that it gave."""
    places = defaultdict(list)
    for origin in kernel.origins:
        places[replace(origin, operator="")].append(words.operator(origin.operator))
    return list(places.items())


def _place(origin: Origin) -> str:
    return f"{PurePath(origin.file).name}:{origin.line}" if origin.file else ""


def _code(origin: Origin) -> str:
    return linecache.getline(origin.file, origin.line).strip()
