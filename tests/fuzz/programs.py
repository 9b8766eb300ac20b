"""A program is a list of PyTorch expressions, so a failure prints as its own reproducer."""

import functools
import math
import re
from dataclasses import dataclass, replace

import torch

N = "n"
"""The extent of a dimension that is symbolic."""

SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0])


def changed(x, mutate):
    mutate(x := x.clone())
    return x


LIBRARY = {"torch": torch, "F": torch.nn.functional, "changed": changed, "inf": math.inf}


@dataclass(frozen=True)
class Feed:
    """One set of values for a program's inputs."""

    size: int
    special: bool = False


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple
    dtype: torch.dtype
    order: tuple
    """The dimensions from the outermost in memory inwards."""
    constant: bool
    seed: int
    scale: float = 1.0

    def empty(self, size):
        shape = [size if extent == N else extent for extent in self.shape]
        return torch.empty_permuted(shape, self.order, dtype=self.dtype)

    def value(self, feed):
        x, source = self.empty(feed.size), torch.Generator().manual_seed(self.seed)
        if not self.dtype.is_floating_point:
            low, high = (0, 2) if self.dtype is torch.bool else (-9, 10)
            return x.copy_(torch.randint(low, high, x.shape, generator=source))
        values = torch.randn(x.numel(), generator=source, dtype=torch.float64) * self.scale
        if self.seed % 4 == 0:  # Ties, and sums that cancel.
            values = (values * 2).round() / 2
        if feed.special and not self.constant and len(values):
            places, kinds = (torch.randint(n, [2], generator=source) for n in (len(values), 5))
            values[places] = SPECIAL[kinds].double()
        return x.copy_(values.view(x.shape))


@dataclass(frozen=True)
class Step:
    name: str
    source: str
    kind: str
    """The family in the generator that it came from."""

    @property
    def operands(self):
        return re.findall(r"\b[xv]\d+\b", self.source)

    def run(self, values):
        return eval(_compiled(self.source), {**LIBRARY, **values})


@functools.lru_cache(4096)
def _compiled(source):
    return compile(source, "<step>", "eval")


@dataclass(frozen=True)
class Program:
    seed: int
    inputs: tuple
    steps: tuple
    outputs: tuple
    feeds: tuple

    def values(self, arguments):
        values = {x.name: value for x, value in zip(self.inputs, arguments, strict=True)}
        for step in self.steps:
            values[step.name] = step.run(values)
        return values

    def arguments(self, feed):
        return [x.value(feed) for x in self.inputs]

    def pruned(self):
        """Without what no output needs."""
        needed = set(self.outputs)
        for step in reversed(self.steps):
            if step.name in needed:
                needed.update(step.operands)
        inputs, steps = (
            tuple(x for x in items if x.name in needed) for items in (self.inputs, self.steps)
        )
        return replace(self, inputs=inputs, steps=steps)

    def smaller(self):
        """Programs with one output only, an earlier output, or an input in place of a step."""
        for step in self.steps:
            if self.outputs != (step.name,):
                yield replace(self, outputs=(step.name,)).pruned()
        size = self.feeds[0].size
        values = self.values(self.arguments(self.feeds[0]))
        for step in reversed(self.steps):
            if step.name not in self.outputs:
                x = values[step.name]
                shape = tuple(N if extent == size else extent for extent in x.shape)
                stand_in = Input(step.name, shape, x.dtype, tuple(range(x.ndim)), False, 1)
                steps = tuple(other for other in self.steps if other is not step)
                yield replace(self, inputs=(*self.inputs, stand_in), steps=steps).pruned()

    def __str__(self):
        lines = [f"# seed {self.seed}, {self.feeds}"]
        for x in self.inputs:
            role = "constant" if x.constant else "input"
            lines.append(f"# {x.name}: {role} {x.dtype}{list(x.shape)} in the order {x.order}")
        lines += [f"{step.name} = {step.source}" for step in self.steps]
        return "\n".join([*lines, f"return {', '.join(self.outputs)}"])


def shrink(program, fails):
    """A program that still fails, but none of whose smaller programs does."""
    while (smaller := next(filter(fails, program.smaller()), None)) is not None:
        program = smaller
    return program
