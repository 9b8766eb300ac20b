"""What keeps a model from being exported. One error lists it all, so that one try shows it all."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from docc.errors import UnsupportedError
from docc.pytorch.capture.compiled_modules import inner_name
from docc.pytorch.capture.places import place_of
from docc.pytorch.translate.scope import fake, is_complex, operator_name

_MOST_MODULES = 3


@dataclass(frozen=True)
class Obstacle:
    what: str
    advice: str
    node: fx.Node | None = None
    """Where the model does it."""


def refuse(obstacles: Iterable[Obstacle]) -> None:
    """Raise if there are any. The same line in many layers of a model is one item."""
    items: dict[tuple[str, str, str], dict[str, None]] = {}
    for obstacle in obstacles:
        module, file, line = place_of(obstacle.node, {}) if obstacle.node else ("", "", 0)
        source = f"{file}:{line}" if file else ""
        items.setdefault((obstacle.what, obstacle.advice, source), {})[
            inner_name(f"{module}.")[:-1]
        ] = None
    if not items:
        return
    lines = [f"docc cannot take this model, for {len(items)} reason{'s' * (len(items) > 1)}:"]
    for number, ((what, advice, source), modules) in enumerate(items.items(), 1):
        where = " ".join(
            filter(None, [_in_modules([*filter(None, modules)]), source and f"at {source}"])
        )
        lines += [f"{number}. {what}", *(f"   {text}" for text in (where, advice) if text)]
    raise UnsupportedError("\n".join(lines))


def _in_modules(names: list[str]) -> str:
    shown, more = ", ".join(map(repr, names[:_MOST_MODULES])), len(names) - _MOST_MODULES
    return shown and f"in {shown}" + f" and {more} more" * (more > 0)


def of_operators(reasons: Mapping[fx.Node, str]) -> Iterator[Obstacle]:
    """An operator that only takes what docc cannot hold is left out for the one that makes it."""
    causes = {node: why for node, why in reasons.items() if not _follows(node, reasons)}
    for node, reason in (causes or reasons).items():
        yield Obstacle(
            f"{operator_name(node)} needs PyTorch: {reason}", _advice(node, reason), node
        )


def _follows(node: fx.Node, refused: Mapping[fx.Node, str]) -> bool:
    made = (x for x in node.all_input_nodes if is_complex(x) or _depends_on_data(x))
    return any(x in refused or _follows(x, refused) for x in made)


def _depends_on_data(node: fx.Node) -> bool:
    kinds = torch.Tensor, torch.SymInt, torch.SymBool
    return any(free_unbacked_symbols(x) for x in tree_leaves(fake(node)) if isinstance(x, kinds))


def is_random(node: fx.Node) -> bool:
    """Attention has the tag too, for its dropout."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged and "attention" not in str(node.target)


def is_dropout(node: fx.Node) -> bool:
    """Or one of the operators that PyTorch has made of it."""
    return "dropout" in f"{node.target} {node.meta.get('torch_fn')}"


def _advice(node: fx.Node, reason: str) -> str:
    if is_dropout(node) or "dropout" in reason or "rrelu" in str(node.target):
        return "The model is in training mode. Call .eval() on it, and give no dropout otherwise."
    if is_random(node):
        return (
            "Draw with rand, randn, randint or their like, with no generator and outside cond and "
            "while_loop. Or make the random numbers an input."
        )
    if _depends_on_data(node) or "depends on data" in reason:
        return "Select with masks, nonzero or unique. Or keep the shape fixed, with torch.where."
    if is_complex(node):
        return "Keep real and imaginary parts as two tensors, or do this outside the model."
    return (
        "Write it with other operators, or in C with docc.pytorch.as_operator, or do it outside "
        "the model. torch.compile can run it as it is."
    )
