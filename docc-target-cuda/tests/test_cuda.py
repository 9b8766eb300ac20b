"""What can be checked against NVIDIA's own header and compiler, without a GPU."""

from importlib.metadata import files

import pytest

from docc.errors import CompilerError, TargetError
from docc.plugins import find_target
from docc.testing.gpu.declarations import driver_mismatches
from docc_target_cuda import target

NODE = {"kernel": "func", "blocks": "gridDimX", "threads": "blockDimX", "arguments": "kernelParams"}
FACTS = {
    "sizeof(docc_kernel_node)": "sizeof(CUDA_KERNEL_NODE_PARAMS_v2)",
    **{
        f"offsetof(docc_kernel_node, {ours})": f"offsetof(CUDA_KERNEL_NODE_PARAMS_v2, {theirs})"
        for ours, theirs in NODE.items()
    },
    "DOCC_OUT_OF_MEMORY": "CUDA_ERROR_OUT_OF_MEMORY",
    "DOCC_HOST_MAPPED": "CU_MEMHOSTALLOC_DEVICEMAP",
    "DOCC_STREAM_NON_BLOCKING": "CU_STREAM_NON_BLOCKING",
    "DOCC_CAPTURE_RELAXED": "CU_STREAM_CAPTURE_MODE_RELAXED",
    "CUDA_SUCCESS": "0",
    "CU_STREAM_CAPTURE_STATUS_NONE": "0",
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": str(target.CAPABILITY[0]),
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": str(target.CAPABILITY[1]),
}


def test_declarations_agree_with_cuda_h():
    (header,) = (file.locate() for file in files("nvidia-cuda-runtime") if file.name == "cuda.h")

    def mismatches(facts, *flags):
        arguments = [f"-I{header.parent}", *flags]
        return driver_mismatches(find_target("cuda:sm_90"), "cuda.h", arguments, facts)

    # With its macros, the header declares only the newest version of each function.
    assert mismatches(FACTS) == ["cuda.h does not declare cuEventElapsedTime"]
    assert mismatches({}, "-D__CUDA_API_VERSION_INTERNAL") == []
    assert "DOCC_HOST_MAPPED" in mismatches({"DOCC_HOST_MAPPED": "CU_MEMHOSTALLOC_PORTABLE"})[0]


def test_errors_name_their_cause():
    with pytest.raises(TargetError, match=r"cannot build for sm_35, only .*sm_90"):
        find_target("cuda:sm_35")
    with pytest.raises(CompilerError, match="nonsense"):
        find_target("cuda:sm_90").compile("nonsense x;")
