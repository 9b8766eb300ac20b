"""Records a graph, and builds it."""

from __future__ import annotations

import difflib
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from docc import plugins
from docc.builder.operators import OPERATORS, Operator
from docc.builder.program import Program
from docc.builder.replay import Replay, trial_sizes
from docc.builder.values import Input, Step, Value, leaves, mapped
from docc.compiler import Options
from docc.errors import DoccError, GraphError, InputError
from docc.exporter import compile_bundle
from docc.kernels.kernel import Kernel
from docc.model import Dimension, Entry, Model, Weight
from docc.plugins.registry import registry
from docc.runtime import dlpack
from docc.runtime.tensors import Array, dense, view_of
from docc.sdfg import Graph, Role, Shape
from docc.sdfg.dtypes import DType, dtype_named
from docc.sdfg.symbolic import Size, Sym, Symbol, symbol
from docc.sdfg.terms import free

ShapeLike = Sequence[int | Sym | str]

_USUAL_SIZE = 64


class Builder:
    """Each operator of `docc.ops` is a method: `b.sqrt(x)`, `b.conv(x, w, padding=1)` and so on."""

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self._inputs: dict[str, Input] = {}
        self._steps: dict[Step, list[Value]] = {}
        self._outputs: dict[str, Value] = {}
        self._dims: dict[str, Symbol] = {}

    def input(self, name: str, shape: ShapeLike | None = None, dtype: Any = "float32") -> Value:
        """A string in `shape` names a dynamic dimension. `build` may supply the shape instead."""
        if not isinstance(name, str) or name in self._inputs:
            raise GraphError(f"an input needs a name of its own, but got {name!r}")
        known = None if shape is None else self._shape(name, shape)
        self._inputs[name] = Input(name, known, _dtype(dtype))
        return Value(self, self._inputs[name], name)

    def dim(self, name: str, low: int = 1, high: int | None = None, multiple_of: int = 1) -> Size:
        """A dynamic dimension with bounds, for shapes and for arithmetic on sizes."""
        if name in self._dims:
            if (low, high, multiple_of) != (1, None, 1):
                raise GraphError(f"the dimension {name!r} is in use, so its bounds are settled")
            return self._dims[name]
        if not all(
            isinstance(n, int | np.integer) and n > 0 for n in (low, high or 1, multiple_of)
        ):
            raise GraphError(f"the bounds of the dimension {name!r} must be positive integers")
        multiple_of = int(multiple_of)
        least = int(low) + -int(low) % multiple_of
        most = math.inf if high is None else int(high) - int(high) % multiple_of
        if least > most:
            raise GraphError(f"no size fits the bounds of the dimension {name!r}")
        usual = min(max(least, _USUAL_SIZE + -_USUAL_SIZE % multiple_of), most)
        # A symbol's name goes into C, so it is not the user's.
        self._dims[name] = symbol(f"s{len(self._dims)}", least, most, multiple_of, int(usual))
        return self._dims[name]

    def output(self, value: Value, name: str | None = None) -> None:
        name = f"output{len(self._outputs)}" if name is None else name
        if not isinstance(value, Value) or value.builder is not self:
            raise GraphError(f"an output must be a value of this builder, but got {value!r}")
        if not isinstance(name, str) or name in self._outputs:
            raise GraphError(f"an output needs a name of its own, but got {name!r}")
        self._outputs[name] = value

    def apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An operator of your own: a C kernel, or a function from `docc.ops` tensors to one."""
        name = re.sub(r"\W", "", getattr(function, "__name__", "apply"), flags=re.ASCII)
        count = len(function.signature.outputs) if isinstance(function, Kernel) else 1
        results = None if count == 1 else lambda *_, **__: count
        return self._record(name, Operator(function, results=results), *args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPERATORS:
            near = ", ".join(difflib.get_close_matches(name, OPERATORS, cutoff=0))
            raise AttributeError(f"a Builder has no operator {name!r}. The nearest are: {near}")
        return partial(self._record, name, OPERATORS[name])

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *OPERATORS]

    def _record(self, name: str, op: Operator, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = mapped((args, kwargs), partial(self._argument, name))
        if kwargs.get("dtype") is not None and not isinstance(op.function, Kernel):
            kwargs["dtype"] = _dtype(kwargs["dtype"])
        if op is OPERATORS["convert"] and len(args) == 2:
            args = args[0], _dtype(args[1])
        for operand in (*args, *(x for key, x in kwargs.items() if key != "dtype")):
            if op.elementwise and not isinstance(operand, Value | int | float | Sym | DType):
                raise GraphError(f"{name}: expected a value or a number, but got {operand!r}")
        step, label = Step(name, op, args, kwargs), f"%{len(self._steps)}"
        if op.results is None:
            self._steps[step] = [Value(self, step, label)]
            return self._steps[step][0]
        parts = range(op.results(*args, **kwargs))
        self._steps[step] = [Value(self, step, f"{label}.{part}", part) for part in parts]
        return tuple(self._steps[step])

    def _argument(self, name: str, leaf: object) -> object:
        if isinstance(leaf, Value) and leaf.builder is not self:
            raise GraphError(f"{name}: {leaf} belongs to another builder")
        if isinstance(leaf, np.generic):
            return leaf.item()
        if hasattr(leaf, "__dlpack__"):
            raise GraphError(f"{name}: an array is no operand. Make it an input, and a param.")
        return leaf

    def _shape(self, name: str, shape: ShapeLike) -> Shape:
        def extent(given: Any) -> Size:
            if isinstance(given, str | Sym):
                return self.dim(given) if isinstance(given, str) else given
            if operator.index(given) < 0:
                raise TypeError
            return operator.index(given)

        try:
            return tuple(map(extent, shape))
        except TypeError:
            raise GraphError(
                f"the shape of {name!r} must list sizes, and names for dynamic ones: {shape!r}"
            ) from None

    def __str__(self) -> str:
        lines = [f"graph {self.name}"]
        lines += [f"  dim {name} = {dim}" for name, dim in self._dims.items()]
        for x in self._inputs.values():
            lines.append(f"  input {x.name}: {x.dtype}{'[?]' if x.shape is None else [*x.shape]}")
        for step, values in self._steps.items():
            arguments = [*map(repr, step.args), *(f"{k}={v!r}" for k, v in step.kwargs.items())]
            lines.append(f"  {', '.join(map(repr, values))} = {step.name}({', '.join(arguments)})")
        lines += [f"  output {name} = {value}" for name, value in self._outputs.items()]
        return "\n".join(lines)

    def build(
        self,
        target: str | None = None,
        shapes: Mapping[str, ShapeLike] | None = None,
        params: Mapping[str, Any] | None = None,
        math: str = "fast",
        tune: bool = False,
    ) -> Program:
        """Compile for `target`: by default a GPU if one is available, and else the CPU.

        The inputs named in `params` become weights. What depends on them alone is computed ahead.
        """
        shapes, params = shapes or {}, params or {}
        for name in (*shapes, *params):
            if name not in self._inputs:
                raise GraphError(f"there is no input {name!r}; the inputs are {[*self._inputs]}")
        if not self._outputs:
            raise GraphError(f"the graph {self.name!r} has no output. Mark one with output().")
        weights = {name: self._weight(name, value) for name, value in params.items()}
        model = self._model(self._known_shapes(shapes, weights), weights)
        chosen = _best_target() if target is None else plugins.find_target(target)
        bundle, (compiled,) = compile_bundle(model, [chosen], Options(math, tune))
        return Program(bundle, compiled, weights)

    def _weight(self, name: str, value: object) -> Array:
        label = f'weight "{name}"', str(self._inputs[name].dtype)
        tensor = dense(view_of(value, *label, "cpu", dlpack.HOST), *label)
        if tensor.dtype != label[1] or tensor.device != "cpu":
            raise InputError(f"{label[0]}: expected {label[1]} on cpu, but got {tensor}")
        copy = tensor.memory.copy()
        copy.flags.writeable = False
        return copy

    def _known_shapes(
        self, shapes: Mapping[str, ShapeLike], weights: Mapping[str, Array]
    ) -> dict[Input, Shape]:
        known = {}
        for name, source in self._inputs.items():
            claims = [] if source.shape is None else [source.shape]
            claims += [self._shape(name, shapes[name])] if name in shapes else []
            claims += [weights[name].shape] if name in weights else []
            if len(set(claims)) > 1:
                raise GraphError(f"{name!r} has the shapes {' and '.join(map(str, claims))}")
            if claims:
                known[source] = claims[0]
        return known

    def _model(self, known: Mapping[Input, Shape], weights: Mapping[str, Array]) -> Model:
        graph = Graph(re.sub(r"\W", "_", self.name, flags=re.ASCII))
        replay = Replay(graph, known, weights)
        replay.run(list(self._steps))
        if unshaped := [x.name for x in self._inputs.values() if x not in replay.containers]:
            raise GraphError(f"the shapes of {unshaped} are unknown. Give them in shapes={{...}}.")
        graph.origin = ()
        outputs = [
            (name, graph.store(replay.tensor(value).field, Role.OUTPUT))
            for name, value in self._outputs.items()
        ]
        containers = {name: replay.containers[source] for name, source in self._inputs.items()}
        inputs = [(name, c) for name, c in containers.items() if name not in weights]
        shapes = {source: container.shape for source, container in replay.containers.items()}
        symbols = self._dimensions([container.shape for _, container in inputs])
        self._check_all_sizes(shapes, symbols)
        graph.symbols = list(symbols)
        held = {name: containers[name] for name in weights}
        positions = {container.name: n for n, container in enumerate(held.values())}
        entry = Entry("forward", graph.finish(), inputs, outputs, positions, symbols)
        return Model([entry], [Weight((name,), c.dtype, c.shape) for name, c in held.items()])

    def _dimensions(self, shapes: Sequence[Shape]) -> dict[Symbol, Dimension]:
        """The dimensions in use, each with the input that shows it."""
        arguments = [(step.args, step.kwargs) for step in self._steps]
        used = {term for leaf in leaves([shapes, arguments]) for term in free(leaf)}
        found = {}
        for name, dim in self._dims.items():
            places = [(n, shape.index(dim)) for n, shape in enumerate(shapes) if dim in shape]
            if places:
                found[dim] = Dimension(name, *places[0])
            elif dim in used:
                raise GraphError(f"the dimension {name!r} must be a whole dimension of an input")
        if not used <= found.keys():
            raise GraphError("a dimension belongs to another builder")
        return found

    def _check_all_sizes(
        self, shapes: Mapping[Input, Shape], symbols: Mapping[Symbol, Dimension]
    ) -> None:
        for sizes in trial_sizes(list(symbols)):
            try:
                Replay(Graph("trial"), shapes, sizes=sizes).run(list(self._steps))
            except GraphError as error:
                values = ", ".join(f"{symbols[s].name} = {size}" for s, size in sizes.items())
                raise GraphError(
                    f"with {values}, {error}. Give sizes that must be equal one name, and state "
                    "bounds with dim(name, low, high, multiple_of)."
                ) from None


def _dtype(dtype: Any) -> DType:
    if isinstance(dtype, DType):
        return dtype
    return dtype_named(dtype if isinstance(dtype, str) else np.dtype(dtype).name)


def _best_target() -> plugins.Target:
    for device in sorted({target.device for target in registry().targets.values()} - {"cpu"}):
        try:
            return plugins.default_target(device)
        except DoccError:
            continue  # Its hardware is not here.
    return plugins.default_target("cpu")
