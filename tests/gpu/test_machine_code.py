"""Real compilers on real models: the matrix instructions are there, and nothing spills.

Each architecture gets one model. With DOCC_TEST_ALL=1 it gets all, which takes some minutes.
"""

import itertools
import os
import re
import runpy
import subprocess
from functools import cache
from importlib.metadata import files
from pathlib import Path

import pytest
import torch
import transformers

from docc.compiler import compile_sdfg
from docc.gpu import Rounding
from docc.plugins import find_target
from docc.pytorch.capture.tracing import trace
from docc_target_cuda import nvrtc
from docc_target_rocm import clang

SPECS = ["cuda:sm_80", "rocm:gfx90a", "cuda:sm_90", "rocm:gfx942", "rocm:gfx1100"]
TESTED = runpy.run_path(str(Path(__file__).parents[1] / "test_models.py"))


def bert():
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, vocab_size=200))


def images(batch, side):
    return torch.zeros(batch, 3, side, side)


def tokens(batch, length):
    return torch.zeros(batch, length, dtype=torch.int64)


# The model, its input, its type, and whether sizes are symbolic. Large inputs get large tiles.
CASES = {
    "resnet50-large": (TESTED["VISION"]["resnet50"], images(32, 224), torch.float32, False),
    "bert-float32": (bert, tokens(32, 128), torch.float32, False),
    "bert-float16": (bert, tokens(32, 128), torch.float16, False),
    "bert-bfloat16": (bert, tokens(30, 100), torch.bfloat16, True),
    "gpt2": (TESTED["gpt2"], tokens(2, 9), torch.float16, True),
    "smollm2": (TESTED["smollm2"], tokens(2, 9), torch.bfloat16, True),
    **{
        name: (make, images(2, 64), torch.float32, False) for name, make in TESTED["VISION"].items()
    },
}
SAMPLE = [
    ("resnet50-large", "cuda:sm_90"),
    ("resnet50-large", "rocm:gfx90a"),
    ("bert-float16", "cuda:sm_80"),
    ("bert-float16", "rocm:gfx1100"),
    ("bert-bfloat16", "rocm:gfx942"),
]
PAIRS = list(itertools.product(CASES, SPECS)) if os.environ.get("DOCC_TEST_ALL") else SAMPLE


class Traced(BaseException):
    pass


@cache
def sdfg_of(name):
    def stop(imported, devices):
        raise Traced(imported.sdfg)

    make, x, dtype, dynamic = CASES[name]
    torch.compiler.reset()
    model = make().eval().to(dtype)
    function = torch.compile(model, backend=lambda *graph: trace(*graph, stop), dynamic=dynamic)
    with torch.no_grad(), pytest.raises(Traced) as stopped:
        function(x.to(dtype) if x.is_floating_point() else x)
    return stopped.value.args[0]


def nvidia_listings(target, source, folder):
    """For each kernel, its assembly and how much it spills."""
    flags = ["--ptxas-options=-v"]
    code, log = nvrtc.compile_cubin(source, target.gpu.name, target.vendor.folders, flags)
    (cubin := folder / f"{hash(source)}.cubin").write_bytes(code)
    (tool,) = (file.locate() for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    text = subprocess.check_output([tool, "--print-code", "--no-dataflow", cubin], text=True)
    spills = dict(re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores", log))
    listings = re.findall(r"^\.text\.(\w+):(.*?)(?=^//-+ |\Z)", text, re.S | re.M)
    return {name: (listing, int(spills[name])) for name, listing in listings}


def amd_listings(target, source, _):
    arguments = target.clang, source, target.gpu.name, target.vendor.folders, ["-S"]
    text = clang.compile_code_object(*arguments)[0].decode()
    pattern = r"^(\w+):\s+; @\1(.*?)\.amdhsa_private_segment_fixed_size (\d+)"
    return {name: (code, int(size)) for name, code, size in re.findall(pattern, text, re.S | re.M)}


@pytest.mark.parametrize(("name", "arch"), PAIRS)
def test_machine_code(name, arch, monkeypatch, tmp_path, need):
    need(target=arch)
    monkeypatch.delenv("DOCC_DEBUG")
    target, kernels = find_target(arch).with_rounding(Rounding(conv=True)), {}
    listings = nvidia_listings if target.name == "cuda" else amd_listings
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        target, "compile", lambda source: kernels.update(listings(target, source, tmp_path)) or b""
    )
    source = compile_sdfg(sdfg_of(name), target).source

    bodies = dict(re.findall(r"^DOCC_KERNEL\(\d+\) void (\w+)(.*?)^}", source, re.S | re.M))
    assert bodies.keys() == kernels.keys()
    assert {kernel: spilt for kernel, (_, spilt) in kernels.items() if spilt} == {}
    asking = {kernel for kernel, body in bodies.items() if re.search("docc_(mma|mfma)_", body)}
    having = {kernel for kernel, (code, _) in kernels.items() if re.search("HMMA|v_mfma_", code)}
    assert having == asking
    # Without TF32, NVIDIA has no instruction for products of float32.
    is_plain = arch == "rocm:gfx1100" or (target.name == "cuda" and name == "bert-float32")
    assert any(kernel.startswith("tiledmatmul") for kernel in having) != is_plain


@pytest.mark.parametrize(
    "name", ["add", "matmul", "causal attention 100", "one row, int4", "one query"]
)
def test_instructions_stay_within_their_bounds(name, monkeypatch, need):
    need("g++", target="cuda:sm_90")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import gpu_instructions

    (case,) = (case for case in gpu_instructions.CASES if case.name == name)
    code = gpu_instructions.machine_code(case)
    total, units = code.count(case.unit)
    assert 1 < total / max(units, 1) <= case.bound and (units > 0) == (name != "add")
    assert code.spilt_bytes == 0
    assert not code.has_shared_memory or gpu_instructions.bank_conflicts(case) == 0
