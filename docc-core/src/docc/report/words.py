"""How the table and the page spell a report's facts."""

from __future__ import annotations

import re
from itertools import takewhile

from docc.report.records import GraphRecord, Kernel, Rounding


def duration(seconds: float) -> str:
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.{1 if seconds < 1e-5 else 0}f} µs"
    return f"{seconds * 1e3:#.3g}".rstrip(".") + " ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def amount(value: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G"):
        if value < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.4g} T{unit}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def efficiency(kernel: Kernel) -> float | None:
    """The floor as a share of the time."""
    return kernel.floor.seconds / kernel.seconds if kernel.floor and kernel.seconds else None


def modules(kernel: Kernel) -> str:
    """As in "layer1.0.{conv1, bn1, relu}"."""
    levels = zip(*(module.split(".") for module in kernel.modules), strict=False)
    path = ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
    inner = [name.removeprefix(path).lstrip(".") for name in kernel.modules if name != path]
    if len(inner) < 2:
        return ".".join(filter(None, [path, *inner]))
    return f"{path}.{{{', '.join(inner)}}}" if path else ", ".join(inner)


def operator(name: str) -> str:
    """As in "add" for "aten.add.Tensor". A custom operator keeps its namespace."""
    return re.sub(r"^aten\.([^.]+)\.\w+$", r"\1", name)


def operators(kernel: Kernel) -> str:
    return ", ".join(dict.fromkeys(operator(origin.operator) for origin in kernel.origins))


def memory(graph: GraphRecord) -> str:
    parts = graph.weight_bytes, graph.packed_bytes, graph.workspace_bytes
    return "{} of weights, {} of packed copies, {} of workspace".format(
        *(amount(size, "B") for size in parts)
    )


def rounding(measured: Rounding) -> str:
    return (
        f"Rounding all layers moves the results by {measured.error:.2%}. A layer's error is what "
        "rounding it alone does, and its share is of the sum of their squares."
    )


def printable(text: str) -> str:
    """A name cannot move a terminal's cursor, or turn the direction of the text after it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
