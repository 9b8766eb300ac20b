"""The processor that code is built for, as the C compiler describes it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace

from docc.compiler.toolchain import Toolchain
from docc.errors import CompilerError, TargetError
from docc.sdfg.dtypes import DType

# Each extension that -march may turn on: its CPUID leaf, subleaf, register (a to d) and bit.
_X86_FEATURES = {
    **{
        "SSE3": (1, 0, 2, 0),
        "SSSE3": (1, 0, 2, 9),
        "SSE4_1": (1, 0, 2, 19),
        "SSE4_2": (1, 0, 2, 20),
    },
    **{"FMA": (1, 0, 2, 12), "MOVBE": (1, 0, 2, 22), "POPCNT": (1, 0, 2, 23)},
    **{"AVX": (1, 0, 2, 28), "F16C": (1, 0, 2, 29), "AVX2": (7, 0, 1, 5)},
    **{"BMI": (7, 0, 1, 3), "BMI2": (7, 0, 1, 8), "GFNI": (7, 0, 2, 8)},
    **{"AVX512F": (7, 0, 1, 16), "AVX512DQ": (7, 0, 1, 17), "AVX512IFMA": (7, 0, 1, 21)},
    **{"AVX512CD": (7, 0, 1, 28), "AVX512BW": (7, 0, 1, 30), "AVX512VL": (7, 0, 1, 31)},
    **{"AVX512VBMI": (7, 0, 2, 1), "AVX512VBMI2": (7, 0, 2, 6), "AVX512VNNI": (7, 0, 2, 11)},
    **{"AVX512BITALG": (7, 0, 2, 12), "AVX512VPOPCNTDQ": (7, 0, 2, 14)},
    **{"AVX512FP16": (7, 0, 3, 23), "AVXVNNI": (7, 1, 0, 4), "AVX512BF16": (7, 1, 0, 5)},
    **{"AVXIFMA": (7, 1, 0, 23), "MOVRS": (7, 1, 0, 31), "AVXVNNIINT8": (7, 1, 3, 4)},
    **{"AVXNECONVERT": (7, 1, 3, 5), "AVXVNNIINT16": (7, 1, 3, 10)},
    # Clang may name only APX's extra registers. AVX10.1 is the AVX-512 above under another name.
    **{"APX_F": (7, 1, 3, 21), "EGPR": (7, 1, 3, 21), "AVX10_2": (7, 1, 3, 19)},
    **{"LZCNT": (0x80000001, 0, 2, 5), "SSE4A": (0x80000001, 0, 2, 6)},
    **{"XOP": (0x80000001, 0, 2, 11), "FMA4": (0x80000001, 0, 2, 16)},
}
# The same for AArch64: the auxiliary vector's entry (AT_HWCAP or AT_HWCAP2), and the bit.
_ARM_FEATURES = {
    **{"ATOMICS": (16, 0, 0, 8), "FP16_VECTOR_ARITHMETIC": (16, 0, 0, 10)},
    **{"DOTPROD": (16, 0, 0, 20), "SVE": (16, 0, 0, 22), "SVE2": (26, 0, 0, 1)},
    **{"MATMUL_INT8": (26, 0, 0, 13), "BF16": (26, 0, 0, 14)},
}
_LEVEL2_CACHE_SIZE = 191
"""The number of `_SC_LEVEL2_CACHE_SIZE` in glibc, for which Python has no name."""


@dataclass(frozen=True)
class Cpu:
    name: str
    flags: tuple[str, ...]
    vector_bytes: int
    registers: int
    """How many vector registers there are."""
    cache_bytes: int
    """Of a core's second-level cache. For a CPU that is only named, it is the usual size."""
    features: tuple[tuple[str, tuple[int, int, int, int]], ...]
    has_amx: bool = False
    """It is not among the `features`, since the code also runs without the matrix unit."""

    @property
    def multiplies_pairs(self) -> bool:
        """Whether one instruction adds two products of bfloat16 to each float32 lane."""
        return self.vector_bytes == 64 and "AVX512BF16" in dict(self.features)

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.arithmetic.bytes


def probe(toolchain: Toolchain, arch: str | None) -> Cpu:
    """`arch` is anything that the compiler takes for -march, such as "x86-64-v3"."""
    cpu = _described(toolchain, arch)
    # The C library asks the CPU. It answers with 0 where it cannot, as on AArch64.
    own = os.sysconf(_LEVEL2_CACHE_SIZE) if arch is None else 0
    return replace(cpu, cache_bytes=own) if own > 0 else cpu


def _described(toolchain: Toolchain, arch: str | None) -> Cpu:
    if arch is not None and not re.fullmatch(r"[\w.+-]+", arch):
        raise TargetError(f"{arch!r} is not the name of a CPU; try one such as 'x86-64-v3'")
    is_x86 = "__x86_64__" in toolchain.macros()
    name = arch or "native"
    flags = [f"-march={name}" if is_x86 or name.startswith("armv") else f"-mcpu={name}"]
    try:
        macros = toolchain.macros(*flags)
    except CompilerError as error:
        raise TargetError(f"the compiler cannot build for the CPU {name!r}: {error}") from None
    if not is_x86:
        found = [(f, where) for f, where in _ARM_FEATURES.items() if f"__ARM_FEATURE_{f}" in macros]
        return Cpu(f"{name} (NEON)", tuple(flags), 16, 32, 1 << 20, tuple(found))
    features = tuple((f, where) for f, where in _X86_FEATURES.items() if f"__{f}__" in macros)
    if "__AVX512F__" in macros:
        # Compilers default to 256 bits, since 512 lower the clock. Our kernels gain anyway.
        flags.append("-mprefer-vector-width=512")
        has_amx = "__AMX_INT8__" in macros and "__AMX_BF16__" in macros
        return Cpu(f"{name} (AVX-512)", tuple(flags), 64, 32, 1 << 20, features, has_amx)
    if "__AVX2__" in macros:
        return Cpu(f"{name} (AVX2)", tuple(flags), 32, 16, 1 << 19, features)
    return Cpu(f"{name} (SSE2)", tuple(flags), 16, 16, 1 << 18, features)
