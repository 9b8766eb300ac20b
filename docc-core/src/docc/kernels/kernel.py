"""A user's C function as an operator of `docc.ops`."""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from docc.errors import GraphError, OutOfRangeError
from docc.kernels.signature import Parameter, Signature
from docc.ops import Tensor
from docc.ops.creation import scalar
from docc.runtime.loader import load_library
from docc.sdfg import Container, Field, Graph, Native
from docc.sdfg.scalar import Expr
from docc.sdfg.strides import dense_strides
from docc.sdfg.symbolic import Sym


class Kernel:
    """What `load_kernel` gives: an operator for `Builder.apply` and `docc.pytorch.as_operator`.

    It takes the function's inputs, and the numbers that their shapes do not show, in C's order or
    by name. It gives the output, or a tuple if there are several.
    """

    def __init__(
        self,
        name: str,
        signature: Signature,
        symbol: str,
        source: str,
        flags: tuple[str, ...],
        library: bytes,
    ) -> None:
        self.__name__, self.signature, self.symbol = name, signature, symbol
        self._source, self._flags, self._library = source, flags, library
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(argument.keyword, kind) for argument in signature.arguments]
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...]:
        signature = self.signature
        try:
            values = self.__signature__.bind(*args, **kwargs).args
        except TypeError as error:
            raise GraphError(f"{error}, for {self}") from None
        for argument, value in zip(signature.arguments, values, strict=True):
            _check_kind(argument, value)
        given = {p.name: value for p, value in zip(signature.arguments, values, strict=True)}
        tensors = {p.name: given.pop(p.name) for p in signature.inputs}
        described = {name: (x.dtype.name, x.shape) for name, x in tensors.items()}
        numbers, shapes = signature.fit(described, given)

        graph: Graph = tensors[signature.inputs[0].name].graph
        fields = [
            tensors[p.name].field if p.role == "input" else _number(p, numbers[p.name])
            for p in signature.parameters
            if p.role != "output"
        ]
        reads = tuple(_row_major(graph, field).name for field in fields)
        outputs = [
            graph.declare(output.dtype, shape, strides=dense_strides(shape))
            for output, shape in zip(signature.outputs, shapes, strict=True)
        ]
        writes = tuple(output.name for output in outputs)
        graph.add(Native(reads, writes, self.symbol, self._source, self._flags))
        results = tuple(Tensor(graph, output.field) for output in outputs)
        return results if len(results) > 1 else results[0]

    def run(self, addresses: Mapping[str, int], numbers: Mapping[str, Any]) -> None:
        """Call the function at once, on row-major arrays whose shapes `signature.fit` has given."""
        held = {
            p.name: np.array(numbers[p.name], p.carrier.numpy)
            for p in self.signature.parameters
            if p.role == "number"
        }
        places = {**addresses, **{name: array.ctypes.data for name, array in held.items()}}
        slots = sorted(self.signature.parameters, key=lambda p: p.role == "output")
        if self._function((ctypes.c_void_p * len(slots))(*(places[p.name] for p in slots))):
            raise OutOfRangeError(f"a number is too large for its parameter of {self}")

    @cached_property
    def _function(self) -> Any:
        return load_library(self._library, f"the kernel {self.__name__}")[self.symbol]

    def __repr__(self) -> str:
        def listed(parameters: Sequence[Parameter]) -> str:
            shapes = self.signature.shapes
            extents = {name: "".join(map(str, shape)) or "[]" for name, shape in shapes.items()}
            return ", ".join(f"{p.keyword}: {p.dtype}{extents.get(p.name, '')}" for p in parameters)

        arguments, outputs = listed(self.signature.arguments), listed(self.signature.outputs)
        return f"{self.__name__}({arguments}) -> {outputs}"


def _check_kind(argument: Parameter, value: object) -> None:
    if argument.role == "input":
        wanted, fits = "a tensor", isinstance(value, Tensor)
    elif argument.dtype.is_float:
        wanted, fits = "a number", isinstance(value, int | float | Sym | Expr)
    else:
        wanted, fits = "an integer", isinstance(value, int | Sym)
    if not fits:
        argument.refuse(f"takes {wanted}, but got {value!r}")


def _number(parameter: Parameter, value: Any) -> Field:
    return Field((), scalar(value, parameter.carrier))


def _row_major(graph: Graph, field: Field) -> Container:
    """A copy, unless the field is a whole container that is laid out so already."""
    strides = dense_strides(field.shape)
    source = graph.containers.get(getattr(field.value, "container", ""))
    if source is not None and source.field == field and source.strides == strides:
        return source
    return graph.store(field, strides=strides)
