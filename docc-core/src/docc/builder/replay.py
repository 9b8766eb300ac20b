"""Runs a Builder's steps through `docc.ops`, and works out the shapes that were left open."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from docc.builder.values import Input, Step, Value, mapped
from docc.errors import GraphError
from docc.ops import Tensor
from docc.ops.promotion import broadcast_shapes
from docc.sdfg import Container, Graph, Origin, Role, Shape
from docc.sdfg.symbolic import Sym, Symbol, evaluate


class Replay:
    """With `sizes`, each symbol is replaced by its value."""

    def __init__(
        self,
        graph: Graph,
        shapes: Mapping[Input, Shape],
        params: Collection[str] = (),
        sizes: Mapping[Symbol, int] | None = None,
    ) -> None:
        self.graph, self._params, self._sizes = graph, params, sizes
        self.containers: dict[Input, Container] = {}
        self._results: dict[Input | Step, Any] = {}
        for source, shape in shapes.items():
            self._declare(source, self._native(shape))

    def run(self, steps: Sequence[Step]) -> None:
        """Run each step whose operands have shapes, or can be given their partners'."""
        known = -1
        while known < (known := len(self._results)):
            for step in steps:
                if step in self._results:
                    continue
                ready = [x for x in step.operands if x.source in self._results]
                if len(ready) == len(step.operands):
                    self._results[step] = self._apply(step)
                elif ready and step.operator.elementwise:
                    shape = broadcast_shapes(*(self.tensor(x).shape for x in ready))
                    if self._share(step, shape):
                        break  # Earlier steps may have waited for these inputs.

    def tensor(self, value: Value) -> Tensor:
        result = self._results[value.source]
        tensor: Tensor = result if value.part is None else result[value.part]
        return tensor

    def _share(self, step: Step, shape: Shape) -> bool:
        """Give `shape` to the open inputs that reach `step` through elementwise operators alone."""
        waiting, seen, shared = [step], {step}, False
        while waiting:
            for source in (x.source for x in waiting.pop().operands):
                if source in self._results:
                    continue
                if isinstance(source, Input):
                    self._declare(source, shape)
                    shared = True
                elif source.operator.elementwise and source not in seen:
                    seen.add(source)
                    waiting.append(source)
        return shared

    def _declare(self, source: Input, shape: Shape) -> None:
        role = Role.PARAMETER if source.name in self._params else Role.INPUT
        self.containers[source] = self.graph.declare(source.dtype, shape, role)
        self._results[source] = Tensor(self.graph, self.containers[source].field)

    def _native(self, arguments: Any) -> Any:
        def native(leaf: object) -> object:
            if isinstance(leaf, Sym) and self._sizes is not None:
                return evaluate(leaf, self._sizes)
            return self.tensor(leaf) if isinstance(leaf, Value) else leaf

        return mapped(arguments, native)

    def _apply(self, step: Step) -> Any:
        args, kwargs = self._native((step.args, step.kwargs))
        self.graph.origin = (Origin(step.name),)
        try:
            return step.operator.function(*[self.graph] * step.operator.creates, *args, **kwargs)
        except (ValueError, TypeError, AttributeError, IndexError, ZeroDivisionError) as error:
            operands = ", ".join(f"{x}: {self.tensor(x)}" for x in step.operands)
            raise GraphError(f"{step.name}({operands}): {error}") from error


def trial_sizes(symbols: Sequence[Symbol]) -> Iterator[dict[Symbol, int]]:
    """Values that show up a graph which is right only for some sizes.

    Operators check only what they can prove, and leave the rest to whoever made the symbols. So
    each symbol goes in turn from its least value to others, and then all differ at once.
    """

    def above_least(symbol: Symbol, steps: int) -> int:
        least = math.ceil(symbol.low / symbol.multiple_of)
        most = symbol.high // symbol.multiple_of if math.isfinite(symbol.high) else math.inf
        return int(min(least + steps, most)) * symbol.multiple_of

    least = {symbol: above_least(symbol, 0) for symbol in symbols}
    if symbols:
        yield least
        for symbol in symbols:
            yield from ({**least, symbol: above_least(symbol, steps)} for steps in (1, 2))
        yield {symbol: above_least(symbol, 3 + n) for n, symbol in enumerate(symbols)}
        yield {symbol: above_least(symbol, 2**20 + 31 * n) for n, symbol in enumerate(symbols)}
