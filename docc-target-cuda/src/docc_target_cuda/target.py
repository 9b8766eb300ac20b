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
        if arch is None:
            self.check_driver()
        if self.gpu.name.rstrip("af") not in nvrtc.architectures():
            known = ", ".join(nvrtc.architectures())
            raise TargetError(f"{nvrtc.version()} cannot build for {self.gpu.name}, only {known}")

    def describe_compiler(self) -> str:
        return nvrtc.version()

    def compile(self, source: str) -> bytes:
        return nvrtc.compile_cubin(source, self.gpu.name, self.vendor.folders)[0]

    def check_driver(self) -> None:
        """A driver loads the code of every CUDA up to its own major version."""
        version = ctypes.c_int()
        self._ask("cuDriverGetVersion", ctypes.byref(version))
        if (major := version.value // 1000) < nvrtc.major_version():
            raise TargetError(
                f"the driver is for CUDA {major}, and cannot load the code of {nvrtc.version()}. "
                f"Update it, or run `pip install 'cuda-bindings=={major}.*' "
                f"'cuda-toolkit[nvrtc]=={major}.*'`."
            )

    def _first_gpu(self) -> str:
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._ask("cuInit", 0)
        self._ask("cuDeviceGet", ctypes.byref(device), 0)
        for value, attribute in zip((major, minor), CAPABILITY, strict=True):
            self._ask("cuDeviceGetAttribute", ctypes.byref(value), attribute, device)
        return f"sm_{major.value}{minor.value}"

    def _ask(self, name: str, *arguments: object) -> None:
        if code := getattr(self.vendor.open_driver(), name)(*arguments):
            raise TargetError(f"found no GPU: {name} gave error {code}. {self.vendor.advice}")
