"""The instructions that multiply several narrow numbers in each 32-bit lane.

    for each lane:  sums[lane] += a[0] * b[lane, 0] + ... + a[depth - 1] * b[lane, depth - 1]

In `docc_isa.h` each is `docc_<name>(a, b, sums)`, and `docc_<name>_line(address)` loads its `b`.
One that takes two words of each factor is `docc_<name>(a, b, next_a, next_b, sums)`.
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
    words: int = 1

    @property
    def depth(self) -> int:
        """Of one word."""
        return 4 // self.a.bytes


BFLOAT16_PAIRS = Dot("paired", bfloat16, float32)
"""`vdpbf16ps` of AVX512-BF16."""
INT16_PAIRS = Dot("int16_pairs", int16, int32, spare_registers=1)
"""`pmaddwd` and an addition, or what other CPUs have for that. `b` is widened as it is loaded."""
UINT8_QUADS = Dot("uint8_quads", uint8, int32)
"""`vpdpbusd` of AVX512-VNNI and AVX-VNNI. Only `b` is signed."""
UINT8_OCTETS = Dot("uint8_octets", uint8, int32, spare_registers=2, words=2)
"""`vpmaddubsw` twice, added in 16 bits. Only `b` is signed. Each half of a lane sums four terms,
and is exact only if no part of that sum leaves int16."""
INT8_QUADS = Dot("int8_quads", int8, int32)
"""NEON's `sdot`."""


def integer_dot(cpu: Cpu, has_short_sums: bool) -> Dot:
    """The fastest that is exact, given whether sums of four terms fit in int16."""
    features, is_wide = dict(cpu.features), cpu.vector_bytes == 64
    if ("AVX512VNNI" if is_wide else "AVXVNNI") in features:
        return UINT8_QUADS
    if has_short_sums and ("AVX512BW" if is_wide else "AVX2") in features:
        return UINT8_OCTETS
    return INT8_QUADS if "DOTPROD" in features else INT16_PAIRS
