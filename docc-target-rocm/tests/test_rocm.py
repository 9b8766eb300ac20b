"""What can be checked against AMD's own header, from libamdhip64-dev, without a GPU."""

import subprocess

import pytest

from docc.errors import CompilerError
from docc.plugins import find_target
from docc.testing.gpu.declarations import driver_mismatches

NODE = {"kernel": "func", "blocks": "gridDim", "threads": "blockDim", "arguments": "kernelParams"}
FACTS = {
    "sizeof(docc_kernel_node)": "sizeof(hipKernelNodeParams)",
    **{
        f"offsetof(docc_kernel_node, {ours})": f"offsetof(hipKernelNodeParams, {theirs})"
        for ours, theirs in NODE.items()
    },
    "DOCC_OUT_OF_MEMORY": "hipErrorOutOfMemory",
    "DOCC_HOST_MAPPED": "hipHostMallocMapped",
    "DOCC_STREAM_NON_BLOCKING": "hipStreamNonBlocking",
    "DOCC_CAPTURE_RELAXED": "hipStreamCaptureModeRelaxed",
    "hipSuccess": "0",
    "hipStreamCaptureStatusNone": "0",
    "sizeof(hipDeviceProp_t) < 16384": "1",
}


@pytest.fixture(autouse=True)
def _compiler(need):
    need(target="rocm")


def test_declarations_agree_with_the_header():
    header, flags = "hip/hip_runtime_api.h", ["-D__HIP_PLATFORM_AMD__"]
    trial = ["gcc", "-E", *flags, "-include", header, "-x", "c", "/dev/null"]
    if subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("needs the HIP headers of libamdhip64-dev")
    assert driver_mismatches(find_target("rocm:gfx942"), header, flags, FACTS) == []


def test_architectures():
    names = "gfx906", "gfx90a", "gfx942:sramecc+:xnack-", "gfx1100"
    gpus = [find_target(f"rocm:{name}").gpu for name in names]
    described = [(gpu.name, gpu.warp, len(gpu.instructions)) for gpu in gpus]
    assert described == [
        ("gfx906", 64, 0),
        ("gfx90a", 64, 3),
        ("gfx942", 64, 3),
        ("gfx1100", 32, 0),
    ]


def test_errors_name_their_cause(monkeypatch):
    with pytest.raises(CompilerError, match="nonsense"):
        find_target("rocm:gfx942").compile("nonsense x;")
    monkeypatch.setenv("DOCC_HIP_CC", "no-such-clang")
    with pytest.raises(CompilerError, match=r"found no no-such-clang.*lld-19"):
        find_target("rocm:gfx942")
