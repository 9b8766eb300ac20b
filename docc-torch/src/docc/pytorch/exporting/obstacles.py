"""What keeps a model from being exported. One error lists it all, so that one try shows it all."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from docc.errors import UnsupportedError
from docc.pytorch.capture.compiled_modules import inner_name
from docc.pytorch.capture.places import place_of
from docc.pytorch.lowerings.selecting import GROUPED_PRODUCTS
from docc.pytorch.translate.layouts import storage_of
from docc.pytorch.translate.measuring import used_as_size
from docc.pytorch.translate.scope import fake, is_complex, operator_name
from docc.sdfg.measured import STATE_A_LIMIT, UNLIMITED

_MOST_MODULES = 3


@dataclass(frozen=True)
class Obstacle:
    what: str
    advice: str
    node: fx.Node | None = None
    """Where the model does it."""
    place: tuple[str, str, int] = ("", "", 0)
    """Or else its module, file and line."""


def refuse(obstacles: Iterable[Obstacle]) -> None:
    """Raise if there are any. The same line in many layers of a model is one item."""
    items: dict[tuple[str, str, str], dict[str, None]] = {}
    for obstacle in obstacles:
        module, file, line = place_of(obstacle.node, {}) if obstacle.node else obstacle.place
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
        name = operator_name(node)
        if reason == f"{UNLIMITED}. {STATE_A_LIMIT}":
            yield Obstacle(f"in {name}, {UNLIMITED}", STATE_A_LIMIT, node)
        else:
            yield Obstacle(f"{name} needs PyTorch: {reason}", _advice(node, reason), node)


def of_measures(aten: fx.GraphModule, target: str) -> Iterator[Obstacle]:
    """For a target that cannot run sizes which depend on data: the operators that make one."""
    for node in aten.graph.nodes:
        if _measures(node):
            yield Obstacle(
                f"{operator_name(node)} makes a size from data, which {target} cannot run",
                "Export for a CPU target. Or keep the shape fixed, with torch.where.",
                node,
            )


def _measures(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload) and node.target.name() in GROUPED_PRODUCTS:
        return True
    if any(map(_depends_on_data, node.all_input_nodes)) or not _depends_on_data(node):
        return False
    return used_as_size(node) or not isinstance(fake(node), torch.SymInt | torch.SymBool)


def of_copies(doubtful: Iterable[fx.Node]) -> Iterator[Obstacle]:
    """No condition on the inputs' shapes can settle one whose size depends on data."""
    for node in doubtful:
        if _depends_on_data(node) and storage_of(fake(node)) != storage_of(fake(node.args[0])):
            yield Obstacle(
                f"data decides whether {node.target} gives a view, through which a write shows",
                "Use .view(), or .clone() the result.",
                node,
            )


def of_complex_outputs(aten: fx.GraphModule, names: Sequence[str]) -> Iterator[Obstacle]:
    results = tree_leaves(aten.graph.output_node().args)
    for name, node in zip(names, results[len(results) - len(names) :], strict=True):
        if isinstance(node, fx.Node) and is_complex(node):
            yield Obstacle(f"the output {name!r} is complex", "Return its view_as_real.", node)


def of_branch_on_data(error: Exception, model: torch.nn.Module) -> Obstacle:
    """Tracing ends there, so its traceback tells the place."""
    names, module, line = {id(x): name for name, x in model.named_modules()}, "", ("", 0)
    libraries = Path(torch.__file__).parent, Path(__file__).parents[1]
    for frame, number in traceback.walk_tb(error.__traceback__):
        module, file = names.get(id(frame.f_locals.get("self")), module), frame.f_code.co_filename
        line = line if any(map(Path(file).is_relative_to, libraries)) else (file, number)
    return Obstacle(
        "Python or an operator needs a value that depends on data, so tracing cannot go on: "
        + str(error).strip().partition("\n")[0],
        "Branch with torch.where or torch.cond, and loop with torch.while_loop. State what is "
        "known of a size with torch._check.",
        place=(module, *line),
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
