"""The object that a user gets."""

from __future__ import annotations

import html
import os
from dataclasses import dataclass
from pathlib import Path

from docc.report import words
from docc.report.page import page
from docc.report.records import GraphRecord, Kernel
from docc.report.table import table


@dataclass(frozen=True, repr=False)
class Report:
    """It prints as a table. In a notebook it shows as the page that `save` writes."""

    title: str
    seconds: float
    """For a whole call of the model, with Python's share and without the kernels' timers."""
    graphs: tuple[GraphRecord, ...]
    machines: tuple[str, ...]
    """For each device, the target and the rates behind the floors."""

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for graph in self.graphs for kernel in graph.kernels]

    @property
    def floor(self) -> float:
        """The sum of the kernels' floors, in seconds."""
        return sum(kernel.floor.seconds for kernel in self.kernels if kernel.floor)

    @property
    def summary(self) -> str:
        call = f"{words.duration(self.seconds)} a call"
        if not self.graphs:
            return f"{call}. No graph reached docc, so all of it ran in Python."
        own = [kernel.seconds for kernel in self.kernels if kernel.fallback is None]
        others = [kernel.seconds for kernel in self.kernels if kernel.fallback is not None]
        parts = [
            f"{words.duration(sum(own))} in {words.counted(len(own), 'kernel')}",
            f"with a floor of {words.duration(self.floor)}",
        ]
        if others:
            parts += [
                f"and {words.duration(sum(others))} in {words.counted(len(others), 'fallback')}"
            ]
        return f"{call}; {', '.join(parts)}."

    def html(self) -> str:
        """One page, which loads nothing from elsewhere."""
        return page(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.html(), "utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        return table(self)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        look = 'sandbox="allow-scripts" style="width: 100%; height: 800px; border: 0"'
        return f'<iframe {look} srcdoc="{html.escape(self.html())}"></iframe>'
