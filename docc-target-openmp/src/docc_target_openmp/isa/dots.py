"""The instructions that multiply several narrow numbers in each 32-bit lane.

    for each lane:  sums[lane] += a[0] * b[lane, 0] + ... + a[depth - 1] * b[lane, depth - 1]

In `docc_isa.h` each is `docc_<name>(a, b, sums)`, and `docc_<name>_line(address)` loads its `b`.
The integer ones are exact. That rules out AVX2's `vpmaddubsw`, whose sums of two terms saturate.
"""

from __future__ import annotations

from dataclasses import dataclass

from docc.sdfg.dtypes import DType, bfloat16, float32, int8, int16, int32, uint8
from docc_target_openmp.isa.cpu import Cpu


@dataclass(frozen=True)
class Dot:
    name: str
    a: DType
    sums: DType
    spare_registers: int = 0
    """How many it needs for products that are yet to be added."""

    @property
    def depth(self) -> int:
        return 4 // self.a.bytes


BFLOAT16_PAIRS = Dot("paired", bfloat16, float32)
"""`vdpbf16ps` of AVX512-BF16."""
INT16_PAIRS = Dot("int16_pairs", int16, int32, spare_registers=1)
"""`pmaddwd` and an addition, or what other CPUs have for that. `b` is widened as it is loaded."""
UINT8_QUADS = Dot("uint8_quads", uint8, int32)
"""`vpdpbusd` of AVX512-VNNI and AVX-VNNI. Only `b` is signed."""
INT8_QUADS = Dot("int8_quads", int8, int32)
"""NEON's `sdot`."""


def integer_dot(cpu: Cpu) -> Dot:
    """The fastest for weights of int8."""
    vnni = "AVX512VNNI" if cpu.vector_bytes == 64 else "AVXVNNI"
    return UINT8_QUADS if vnni in dict(cpu.features) else signed_dot(cpu)


def signed_dot(cpu: Cpu) -> Dot:
    """The fastest whose factors are both signed, so that its sums need no correction."""
    return INT8_QUADS if "DOTPROD" in dict(cpu.features) else INT16_PAIRS
