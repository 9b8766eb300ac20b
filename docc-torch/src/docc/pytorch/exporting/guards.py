"""The conditions on the shapes of the inputs under which a traced graph is the model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from docc.errors import UnsupportedError
from docc.exporter import Formula
from docc.exporter.formulas import Value
from docc.pytorch.exporting.sizes import DynamicSizes
from docc.pytorch.exporting.sources import Source, graph_arguments, user_positions
from docc.pytorch.scope import fake


@dataclass(frozen=True)
class Stages:
    """A model, the program that was traced from it, and the ATen graph traced from that."""

    model: torch.nn.Module | None
    program: ExportedProgram
    aten: fx.GraphModule
    inputs: Sequence[Source]
    weights: Sequence[Source]
    sizes: DynamicSizes

    def conditions(self) -> list[Value]:
        """The guards of both tracings, except that a trial decides about the size 1.

        Guards are no guide there. Tracing may take a size to be above 1 and not say so, and code
        often asks whether a size is 1 to no effect, as attention does before it masks.
        """
        of_model = self._guards_of_model()
        guards = [*self.sizes.conditions(), *of_model]
        for dimension, size in zip(self.sizes.dimensions, self.sizes.values, strict=True):
            not_one = Formula("ne", (dimension, 1)), Formula("lt", (1, dimension))
            right = self._is_right_at_one(size) if Formula("le", (1, dimension)) in guards else None
            if right:
                # Without the model, nothing shows what its Python does at that size.
                kept = of_model if self.model is None else ()
                guards = [guard for guard in guards if guard not in not_one or guard in kept]
            elif right is False:
                guards.append(not_one[0])
        return guards

    def _guards_of_model(self) -> list[Value]:
        """A program keeps them as Python. Running that on new symbols turns it into formulas."""
        if not self.program._guards_code:
            return []
        check = getattr(self.program.module(), "_guards_fn", None)
        if check is None:
            raise UnsupportedError("the program has conditions on shapes, but no example_inputs")
        sizes = DynamicSizes(self.program, self.inputs)
        fakes = [sizes.fake(source.example) for source in self.inputs]
        arguments = graph_arguments(self.program, self.inputs, fakes)
        check(*(arguments[position] for position in user_positions(self.program)))
        return list(sizes.conditions())

    def _is_right_at_one(self, size: torch.SymInt) -> bool | None:
        """Run all stages on the example, cut down to where `size` is 1. None if they cannot run."""
        values = {n.node._expr: 1 if n is size else n.node.hint for n in self.sizes.values}
        evaluate = functools.cache(lambda expression: int(expression.subs(values)))

        def extent(n: int | torch.SymInt) -> int:
            return evaluate(n.node.expr) if isinstance(n, torch.SymInt) else n

        fakes = [self.sizes.fake(source.example) for source in self.inputs]
        examples = self.program.example_inputs or [
            torch.zeros([_hint(n) for n in x.shape], dtype=x.dtype, device=x.device) for x in fakes
        ]
        shapes = (x.shape for x in fakes)
        cut = pytree.tree_map_only(
            torch.Tensor,
            lambda x: x[tuple(slice(extent(n)) for n in next(shapes))].contiguous(),
            examples,
        )
        tensors = [x for x in pytree.tree_leaves(cut) if isinstance(x, torch.Tensor)]
        tensors += [weight.example.contiguous() for weight in self.weights]
        trial = _ShapeChecker(self.aten, extent)
        try:
            if self.model is not None:
                expected = self.model(*cut[0], **cut[1])
            else:
                sources = [*self.inputs, *self.weights]
                expected = self.program.graph_module(
                    *graph_arguments(self.program, sources, tensors)
                )
            got = trial.run(*tensors, *map(extent, self.sizes.values))
        except Exception:  # An example may make no sense once it is cut, as when it holds indices.
            return None if trial.shapes_hold else False
        wanted = [torch.as_tensor(x) for x in pytree.tree_leaves(expected) if x is not None]
        return trial.shapes_hold and len(got) == len(wanted) and all(map(_alike, got, wanted))


class _ShapeChecker(fx.Interpreter):
    """docc goes by the shapes that tracing has noted, which PyTorch's own operators do not."""

    def __init__(self, module: fx.GraphModule, extent: Callable[[Any], int]) -> None:
        super().__init__(module)
        self._extent, self.shapes_hold = extent, True

    def run_node(self, n: fx.Node) -> Any:
        result, noted = super().run_node(n), fake(n)
        if isinstance(result, torch.Tensor) and isinstance(noted, torch.Tensor):
            self.shapes_hold &= result.shape == tuple(map(self._extent, noted.shape))
        return result


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def _alike(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Loosely: this tells one computation from another, which rounding must not seem to be."""
    if got.shape != wanted.shape:
        return False
    share = 0 if not got.is_floating_point() else 1e-3 if got.itemsize > 2 else 5e-2
    got, wanted = got.cpu().double(), wanted.cpu().double()
    largest = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
    return torch.allclose(got, wanted, rtol=0, atol=share * max(largest, 1e-3), equal_nan=True)
