"""NVIDIA's architectures, and the layouts of `mma.sync`.

The layouts are those of the PTX ISA's section "Matrix Fragments for mma". Counted in 32-bit
registers, m16n8k16 for half precision has the same as m16n8k8 for TF32.
"""

from __future__ import annotations

import re

from docc.errors import TargetError
from docc.gpu import Gpu, MatrixInstruction
from docc.sdfg.dtypes import DType, bfloat16, float16, float32
from docc.sdfg.symbolic import Size

_PROCESSORS = {80: 108, 86: 82, 89: 128, 90: 132, 100: 148, 120: 170}


def _a(lane: Size) -> list[tuple[Size, Size]]:
    return [(lane // 4 + 8 * (i % 2), lane % 4 + 4 * (i // 2)) for i in range(4)]


def _b(lane: Size) -> list[tuple[Size, Size]]:
    return [(lane // 4, lane % 4 + 4 * i) for i in range(2)]


def _c(lane: Size) -> list[tuple[Size, Size]]:
    return [(lane // 4 + 8 * (i // 2), lane % 4 * 2 + i % 2) for i in range(4)]


def _mma(name: str, dtype: DType, rate: int, rounding: str | None = None) -> MatrixInstruction:
    return MatrixInstruction(
        name,
        dtype,
        16,
        8,
        8,
        _a,
        _b,
        _c,
        rate,
        rounding,
        loads_fragments=True,
        loads_turned=dtype.is_half,
    )


_TENSOR_CORES = (
    _mma("mma_tf32", float32, 512, "round_to_tf32"),
    _mma("mma_f16", float16, 1024),
    _mma("mma_bf16", bfloat16, 1024),
)


def gpu_named(arch: str) -> Gpu:
    named = re.fullmatch(r"sm_([1-9][0-9]{1,2})[af]?", arch)
    if named is None:
        raise TargetError(f'unknown architecture {arch!r}: write one such as "cuda:sm_90"')
    number = int(named[1])
    if number < 80:
        return Gpu(arch, 32, 64)
    return Gpu(arch, 32, _PROCESSORS.get(number, 64), _TENSOR_CORES, copies_ahead=True)
