"""The target "rocm", or "rocm:gfx942" for a GPU that need not be present."""

from __future__ import annotations

import ctypes
import re
from pathlib import Path

from docc.errors import TargetError
from docc.gpu import GpuTarget, Vendor
from docc_target_rocm import clang
from docc_target_rocm.hardware import gpu_named

_PROPERTIES_BYTES = 16384
"""Many times the size of hipDeviceProp_t, whose layout changes between releases."""


class Rocm(GpuTarget):
    name = "rocm"
    device = "cuda"
    vendor = Vendor(
        Path(__file__).with_name("include"),
        "docc_hip",
        "DOCC_HIP_DRIVER",
        ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"),
        "Running needs ROCm 6.2 or later. To build without a GPU, name one: 'rocm:gfx942'.",
    )

    def __init__(self, arch: str | None) -> None:
        # Code that leaves the features in "gfx942:sramecc+:xnack-" open runs with any setting.
        super().__init__(gpu_named((arch or self._first_gpu()).partition(":")[0]))
        self.clang = clang.find()

    def describe_compiler(self) -> str:
        return clang.version(self.clang)

    def compile(self, source: str) -> bytes:
        return clang.compile_code_object(self.clang, source, self.gpu.name, self.vendor.folders)[0]

    def _first_gpu(self) -> str:
        properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        code = self.vendor.open_driver().hipGetDeviceProperties(properties, 0)
        named = re.search(rb"gfx[0-9a-f]{3,4}", properties.raw)
        if code or named is None:
            raise TargetError(
                f"found no GPU: hipGetDeviceProperties gave error {code}. {self.vendor.advice}"
            )
        return named[0].decode()
