"""AMD's architectures, and the layouts of the MFMA instructions of CDNA.

In the 16 x 16 instructions, lane l serves row l % 16 of A and column l % 16 of B, for quarter
l // 16 of the depth. It holds rows 4 * (l // 16) to 4 * (l // 16) + 3 of column l % 16 of the sums.

`docc_hip.h` gives them their operands the other way round, which transposes the sums. A lane then
has sums of the row that it serves, and so attention's weights can stay in its registers.
"""

from __future__ import annotations

import re

from docc.errors import TargetError
from docc.gpu import Gpu, MatrixInstruction
from docc.sdfg.dtypes import bfloat16, float16, float32
from docc.sdfg.symbolic import Size

_CDNA = {"gfx90a": 104, "gfx942": 304, "gfx950": 256}
"""The compute units of each that has all of the instructions below."""


def _one_register(lane: Size) -> list[tuple[Size, Size]]:
    return [(lane % 16, lane // 16)]


def _two_registers(lane: Size) -> list[tuple[Size, Size]]:
    return [(lane % 16, lane // 16 * 2 + i) for i in range(2)]


def _sums(lane: Size) -> list[tuple[Size, Size]]:
    return [(lane % 16, lane // 16 * 4 + i) for i in range(4)]


# The one for float32 rounds nothing, so it needs no leave.
_MATRIX_CORES = (
    MatrixInstruction("mfma_f32", float32, 16, 16, 4, _one_register, _one_register, _sums, 128),
    MatrixInstruction("mfma_f16", float16, 16, 16, 8, _two_registers, _two_registers, _sums, 512),
    MatrixInstruction("mfma_bf16", bfloat16, 16, 16, 8, _two_registers, _two_registers, _sums, 512),
)


def gpu_named(arch: str) -> Gpu:
    named = re.fullmatch(r"gfx(9|1[0-9])[0-9][0-9a-f]", arch)
    if named is None:
        raise TargetError(f'unknown architecture {arch!r}: write one such as "rocm:gfx942"')
    if arch in _CDNA:
        return Gpu(arch, 64, _CDNA[arch], _MATRIX_CORES)
    # From gfx10 on, HIP runs waves of 32.
    return Gpu(arch, 64 if named[1] == "9" else 32, 48)
