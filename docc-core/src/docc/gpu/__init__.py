"""What all GPU targets share: kernels, their plans, and the host code that launches them.

A target subclasses `GpuTarget`. It describes its hardware as a `Gpu`, compiles device source, and
brings two files of C: the header of `include/docc_gpu.h`, and the driver of `docc_gpu_driver.h`.

A graph goes through `planning`, then through `scheduler`, which has the `kernels` write their
loops, and then through `build`.
"""

from docc.gpu.hardware import Gpu, MatrixInstruction, Rounding
from docc.gpu.target import INCLUDE, GpuTarget, Vendor

__all__ = ["INCLUDE", "Gpu", "GpuTarget", "MatrixInstruction", "Rounding", "Vendor"]
