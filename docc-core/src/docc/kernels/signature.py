"""What a C function takes, and how that fits the tensors and numbers of a call."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from docc.errors import GraphError
from docc.kernels.extents import Extent, is_nonzero
from docc.sdfg.dtypes import DTYPES, DType, float64, int64

Shapes = Mapping[str, Sequence[str | int]]

_TYPES = {
    **{"_Bool": "bool", "float": "float32", "double": "float64"},
    **{"_Float16": "float16", "__fp16": "float16", "__bf16": "bfloat16"},
    **{"signed char": "int8", "short": "int16", "int": "int32", "long": "int64"},
    **{"unsigned char": "uint8", "unsigned short": "uint16", "unsigned int": "uint32"},
    **{"unsigned long": "uint64", "long long": "int64", "unsigned long long": "uint64"},
}
_SPELLING = re.compile(r"([\w ]+?) ?(\*[\w ]*|\(\*[\w ]*\))?((?:\[[^][]*\])*)")
_QUALIFIERS = re.compile(r"\b(const|volatile|restrict|__restrict|static)\b")


@dataclass(frozen=True)
class Declaration:
    """A parameter as Clang spells it, with no typedefs left: `const float[rows][4]`."""

    name: str
    type: str
    place: str
    """The file and the line."""

    def refuse(self, problem: str) -> NoReturn:
        raise GraphError(f"{self.place}: {self.name!r} {problem}")


@dataclass(frozen=True)
class Parameter(Declaration):
    role: str
    """One of "input", "output" and "number"."""
    element: str
    """In C."""
    extents: tuple[Extent | None, ...]
    """None where the declaration does not tell."""

    @property
    def keyword(self) -> str:
        """Its name in Python."""
        return self.name + "_" * keyword.iskeyword(self.name)

    @property
    def dtype(self) -> DType:
        return DTYPES[_TYPES[self.element]]

    @property
    def carrier(self) -> DType:
        """The type in which a number travels."""
        return float64 if self.dtype.is_float else int64


def parameter_of(declared: Declaration) -> Parameter:
    parts = _SPELLING.fullmatch(declared.type)
    element = _QUALIFIERS.sub("", parts[1]).strip() if parts else ""
    if not parts or element not in _TYPES:
        declared.refuse(
            f"has the type {declared.type}. A kernel takes numbers, and pointers to or arrays of "
            "them: float, double, _Float16, __bf16, bool, or an integer such as int8_t or size_t."
        )
    texts = [""] * bool(parts[2]) + re.findall(r"\[(.*?)\]", parts[3])
    role = "number" if not texts else "input" if "const" in parts[1].split() else "output"
    extents = tuple(_extent(_QUALIFIERS.sub("", text)) for text in texts)
    return Parameter(declared.name, declared.type, declared.place, role, element, extents)


def _extent(text: str) -> Extent | None:
    try:
        return Extent(text)
    except ValueError:
        return None


class Signature:
    def __init__(self, parameters: Sequence[Parameter], shapes: Shapes, place: str) -> None:
        self.parameters = tuple(parameters)
        self.inputs, self.outputs, numbers = (
            [p for p in parameters if p.role == role] for role in ("input", "output", "number")
        )
        if not (self.inputs and self.outputs):
            raise GraphError(
                f"{place}: a kernel needs an input, which is a pointer to const, and an output, "
                "which is any other pointer"
            )
        arrays = [p.name for p in (*self.inputs, *self.outputs)]
        if strays := [name for name in shapes if name not in arrays]:
            raise GraphError(f"{place}: shapes names {strays[0]!r}, but the arrays are {arrays}")
        self._integers = {p.name: p for p in numbers if not p.dtype.is_float}
        self.shapes = {p.name: self._shape(p, shapes) for p in (*self.inputs, *self.outputs)}
        shown = {extent.name for p in self.inputs for extent in self.shapes[p.name]}
        self.arguments = [p for p in parameters if p.role != "output" and p.name not in shown]
        """What a caller passes. The inputs' shapes give the other numbers."""

    def _shape(self, array: Parameter, shapes: Shapes) -> list[Extent]:
        extents = array.extents
        if array.name in shapes:
            given = shapes[array.name]
            sizes = [given] if isinstance(given, str | int) else given
            extents = tuple(_extent(str(size)) for size in sizes)
        known = [e for e in extents if e is not None and e.names <= self._integers.keys()]
        if len(known) < len(extents):
            size = next(iter(self._integers), "4")
            problem = f"cannot be {shapes[array.name]!r}" if array.name in shapes else "is unknown"
            raise GraphError(
                f"{array.place}: the shape of {array.name!r} {problem}. Declare it as an array, "
                f"as in `{array.element} {array.name}[{size}]`, or pass "
                f"shapes={{{array.name!r}: [{size!r}]}}. An extent may use integers, + - * / and "
                f"the integer parameters: {', '.join(self._integers) or 'there are none'}."
            )
        return known

    def fit(
        self, tensors: Mapping[str, tuple[str, Sequence[Any]]], numbers: Mapping[str, Any]
    ) -> tuple[dict[str, Any], list[tuple[Any, ...]]]:
        """From each input's dtype and shape: all the numbers, and the shape of each output.

        A first extent stands for all leading dimensions of a tensor, which outputs get back.
        """
        numbers, folded = dict(numbers), {}
        leading: dict[str, tuple[Any, ...]] = {}
        for array in self.inputs:
            (dtype, shape), extents = tensors[array.name], self.shapes[array.name]
            if dtype != array.dtype.name:
                array.refuse(f"holds {array.element}, which is {array.dtype}, but got {dtype}")
            split = len(shape) - len(extents) + 1
            if split < 0 or (not extents and len(shape)):
                self._misfit(array, shape, {})
            head = tuple(shape[:split])
            folded[array.name] = (math.prod(head), *shape[split:])[: len(extents)]
            name = extents[0].name if extents else None
            if name and not _same(leading.setdefault(name, head), head):
                self._misfit(array, shape, {name: " * ".join(map(str, leading[name])) or 1})
            for extent, size in zip(extents, folded[array.name], strict=True):
                if extent.name is not None:
                    numbers.setdefault(extent.name, size)
        for name, integer in self._integers.items():
            if isinstance(numbers[name], int):
                low, high = integer.dtype.limits
                if not low <= numbers[name] <= min(high, int64.limits[1]):
                    integer.refuse(f"has the type {integer.element}, but is {numbers[name]}")
        for array in self.inputs:
            if not _same(self._sizes(array, numbers), folded[array.name]):
                self._misfit(array, tensors[array.name][1], numbers)

        def result(array: Parameter) -> tuple[Any, ...]:
            sizes, extents = self._sizes(array, numbers), self.shapes[array.name]
            name = extents[0].name if extents else None
            return (*leading[name], *sizes[1:]) if name and name in leading else sizes

        return numbers, [result(array) for array in self.outputs]

    def _sizes(self, array: Parameter, numbers: Mapping[str, Any]) -> tuple[Any, ...]:
        sizes = []
        for extent in self.shapes[array.name]:
            try:
                sizes.append(extent.value(numbers))
            except ArithmeticError as error:
                array.refuse(f"cannot have the extent {extent}: {error}")
        return tuple(sizes)

    def _misfit(self, array: Parameter, got: Sequence[Any], numbers: Mapping[str, Any]) -> NoReturn:
        extents = self.shapes[array.name]
        used = sorted({name for extent in extents for name in extent.names} & numbers.keys())
        values = "".join(f", with {name} = {numbers[name]}" for name in used)
        array.refuse(
            f"has the shape {''.join(map(str, extents)) or '[]'}{values}, but got {[*got]}"
        )


def _same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and not any(is_nonzero(x - y) for x, y in zip(a, b, strict=True))
