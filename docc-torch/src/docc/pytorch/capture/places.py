"""Finds where in the user's model each operator of an ATen graph was called."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import fx

_FRAME = re.compile(r'^ *File "(.*)", line (\d+)', re.MULTILINE)
_ROOT = re.compile(r"^[LG]\['\w+'\]\.?")
"""Dynamo starts a module's path with the variable through which it reached it."""
_TABLES = "_modules", "_parameters", "_buffers", "_orig_mod"
_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parent


def mark_places(aten: fx.GraphModule, names: Mapping[int, str]) -> None:
    """Give each node the module, file and line that the importer puts in its origin.

    `names` are modules' paths by their `id`. After a graph break, Dynamo's own paths start from
    whichever module's method was running.
    """
    for graph in aten.modules():
        for node in graph.graph.nodes if isinstance(graph, fx.GraphModule) else ():
            node.meta["docc_place"] = place_of(node, names)


def place_of(node: fx.Node, names: Mapping[int, str]) -> tuple[str, str, int]:
    return _module(node, names), *_line(node)


def weight_name(placeholder: fx.Node) -> str:
    """As in a state dict, for an input of Dynamo's graph."""
    name = placeholder._dynamo_source.name  # type: ignore[attr-defined]
    steps = re.findall(r"\['(.*?)'\]|[.[](\w+)", name)[1:]
    return ".".join(x for step in steps if (x := "".join(step)) not in _TABLES)


def _module(node: fx.Node, names: Mapping[int, str]) -> str:
    for key, (path, _) in reversed((node.meta.get("nn_module_stack") or {}).items()):
        identity = key.partition("@")[0]  # What follows counts the calls of one module.
        known = names.get(int(identity)) if identity.isdecimal() else None
        return _ROOT.sub("", path) if known is None else known
    return ""


def _line(node: fx.Node) -> tuple[str, int]:
    """The innermost frame that is neither PyTorch's nor docc's own."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.stack_trace or "")]
    return next(
        (f for f in reversed(frames) if not any(map(Path(f[0]).is_relative_to, _LIBRARIES))),
        ("", 0),
    )
