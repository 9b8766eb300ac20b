"""Element types."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from docc.errors import GraphError
from docc.sdfg.terms import Term, remembered


@dataclass(frozen=True, eq=False, repr=False)
class DType(Term):
    """`kind` is "bool", "int", "uint" or "float". Only the loop IR has more than one lane."""

    name: str
    kind: str
    bytes: int
    lanes: int

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_half(self) -> bool:
        """Half-precision values are stored, selected and cast. Arithmetic on them is float32."""
        return self.is_float and self.bytes == 2

    @property
    def arithmetic(self) -> DType:
        return float32 if self.is_half else self

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is not bfloat16:
            return np.dtype(self.name)
        import ml_dtypes  # It takes half a second to load.

        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return dtype

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest value."""
        if self.kind in ("int", "uint"):
            info = np.iinfo(self.numpy)
            return int(info.min), int(info.max)
        return (-math.inf, math.inf) if self.is_float else (False, True)

    @remembered
    def vector(self, lanes: int) -> DType:
        return DType(self.name, self.kind, self.bytes, lanes)

    def __repr__(self) -> str:
        return self.name if self.lanes == 1 else f"{self.name}x{self.lanes}"


boolean = DType("bool", "bool", 1, 1)
int8, int16, int32, int64 = (DType(f"int{8 * n}", "int", n, 1) for n in (1, 2, 4, 8))
uint8, uint16, uint32, uint64 = (DType(f"uint{8 * n}", "uint", n, 1) for n in (1, 2, 4, 8))
float16, float32, float64 = (DType(f"float{8 * n}", "float", n, 1) for n in (2, 4, 8))
bfloat16 = DType("bfloat16", "float", 2, 1)

INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
FLOATS = (float16, bfloat16, float32, float64)
DTYPES = {dtype.name: dtype for dtype in (boolean, *INTEGERS, *FLOATS)}


def dtype_named(name: str) -> DType:
    if name not in DTYPES:
        raise GraphError(f"unknown dtype {name!r}; docc has {', '.join(DTYPES)}")
    return DTYPES[name]
