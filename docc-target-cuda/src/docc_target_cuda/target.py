"""The target "cuda", or "cuda:sm_90" for a GPU that need not be present."""

from __future__ import annotations

import ctypes
from pathlib import Path

from docc.errors import TargetError
from docc.gpu import GpuTarget, Vendor
from docc_target_cuda import nvrtc
from docc_target_cuda.hardware import gpu_named

CAPABILITY = (75, 76)
"""CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR."""


class Cuda(GpuTarget):
    name = "cuda"
    device = "cuda"
    priority = 1
    vendor = Vendor(
        Path(__file__).with_name("include"),
        "docc_cuda",
        "DOCC_CUDA_DRIVER",
        ("libcuda.so.1",),
        "Running needs NVIDIA's driver. To build without a GPU, name one: 'cuda:sm_90'.",
    )

    def __init__(self, arch: str | None) -> None:
        super().__init__(gpu_named(arch or self._first_gpu()))
        if self.gpu.name.rstrip("af") not in nvrtc.architectures():
            known = ", ".join(nvrtc.architectures())
            raise TargetError(f"{nvrtc.version()} cannot build for {self.gpu.name}, only {known}")

    def describe_compiler(self) -> str:
        return nvrtc.version()

    def compile(self, source: str) -> bytes:
        return nvrtc.compile_cubin(source, self.gpu.name, self.vendor.folders)[0]

    def _first_gpu(self) -> str:
        driver = self.vendor.open_driver()

        def call(name: str, *arguments: object) -> None:
            if code := getattr(driver, name)(*arguments):
                raise TargetError(f"found no GPU: {name} gave error {code}. {self.vendor.advice}")

        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        call("cuInit", 0)
        call("cuDeviceGet", ctypes.byref(device), 0)
        for value, attribute in zip((major, minor), CAPABILITY, strict=True):
            call("cuDeviceGetAttribute", ctypes.byref(value), attribute, device)
        return f"sm_{major.value}{minor.value}"
