"""Each seed of a test takes the next of `MACHINES`, unless the test has a parameter `machine`.

DOCC_TEST_MACHINE picks one for all tests.
"""

import functools
import os
import platform
import shlex
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from docc.codegen import INCLUDE
from docc.compiler import Options, compile_sdfg
from docc.compiler.driver import optimise
from docc.compiler.toolchain import Toolchain
from docc.errors import TargetError
from docc.ops import Tensor
from docc.passes.implement import cheapest
from docc.plugins import find_target
from docc.sdfg import Graph, Role
from docc.sdfg.dtypes import float32
from docc.sdfg.strides import dense_strides
from docc.sdfg.symbolic import evaluate, symbol
from docc.testing import assert_matches_interpreter, harness

MACHINES = ["native", "x86-64-v3", "aarch64", "x86-64-v2", "sanitized"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
ARM = {"aarch64": ("armv8-a", "cortex-a72"), "aarch64-dot": ("armv8.2-a+dotprod", "cortex-a76")}


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["DOCC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["DOCC_DEBUG"] = "verify"


class Program:
    """An SDFG under construction, which checks itself against the interpreter."""

    def __init__(self, target):
        self.target, self.graph, self.sizes = target, Graph("test"), {}

    def symbol(self, value, low=1):
        size = symbol(f"n{len(self.sizes)}", low=low)
        self.graph.symbols.append(size)
        self.sizes[size] = value
        return size

    def input(self, *shape, dtype=float32, role=Role.INPUT, order=None):
        strides = dense_strides(shape, order)
        return Tensor(self.graph, self.graph.declare(dtype, shape, role, strides).field)

    def parameter(self, *shape, dtype=float32):
        return self.input(*shape, dtype=dtype, role=Role.PARAMETER)

    def output(self, *tensors):
        for tensor in tensors:
            self.graph.store(tensor.field, Role.OUTPUT)

    @property
    def sdfg(self):
        return self.graph.finish()

    def optimised(self, fast_math=True):
        return optimise(self.sdfg, self.target, fast_math, cheapest, lambda *_: None)

    def check(self, inputs=None, threads=(1, 2, 7), **options):
        """Gives the listing after the passes."""
        settings = {"inputs": inputs, "sizes": self.sizes, "threads": threads}
        return assert_matches_interpreter(
            self.sdfg, self.target, options=Options(**options), **settings
        ).sdfg


@functools.cache
def _narrower(arch):
    if platform.machine() != "x86_64":
        pytest.skip(f"this CPU cannot run code for {arch}")
    target = find_target(f"openmp:{arch}")
    try:
        compile_sdfg(Graph("empty").finish(), target).load()
    except TargetError as error:
        pytest.skip(str(error))
    return target


@functools.cache
def _apart(machine, folder):
    """A target whose code this process cannot load, and the command that calls such code."""
    toolchain, emulator, spec = Toolchain.find(), [], "openmp"
    compiler = [*toolchain.command, *SANITIZERS]
    if machine in ARM:
        (arch, core), gcc = ARM[machine], "aarch64-linux-gnu-gcc"
        emulator, spec = [*QEMU, "-cpu", core], f"openmp:{arch}"
        if not (shutil.which(gcc) and shutil.which(QEMU[0])):
            pytest.skip("needs gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
        is_clang = "__clang__" in toolchain.macros()
        compiler = [*toolchain.command, "--target=aarch64-linux-gnu"] if is_clang else [gcc]
    caller, source = folder / f"call-{machine}", Path(__file__).with_name("call_library.c")
    trial = [*compiler, "-x", "c", "-", "-o", caller]
    if subprocess.run(trial, input=b"int main(void) {}", capture_output=True).returncode:
        pytest.skip(f"{shlex.join(compiler)} lacks the libraries that it links")
    subprocess.run([*compiler, f"-I{INCLUDE}", source, "-o", caller, "-ldl"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCC_CC", shlex.join(compiler))
        return find_target(spec), [*emulator, caller]


def _execute_apart(command, library, sdfg, compiled, inputs, sizes=None, threads=1):
    """As `docc.testing.execute`."""
    sizes, blocks, arrays = sizes or {}, [], []
    for container in sdfg.arguments:
        blocks.append(np.full(evaluate(container.bytes, sizes), 0xFF, np.uint8))
        shape = [evaluate(extent, sizes) for extent in container.shape]
        strides = [evaluate(step, sizes) * container.dtype.bytes for step in container.layout]
        arrays.append(np.ndarray(shape, container.dtype.numpy, blocks[-1], 0, strides))
    for array, values in zip(arrays, inputs, strict=False):
        array[...] = values
    blocks += [np.full(packed.bytes, 0xFF, np.uint8) for packed in compiled.signature.packed]
    library.write_bytes(compiled.library)
    done = subprocess.run(
        [*command, library, str(threads), *(str(sizes[size]) for size in sdfg.symbols)],
        input=b"".join(struct.pack("q", block.size) + block.tobytes() for block in blocks),
        capture_output=True,
        # The search for leaks needs ptrace, which containers often forbid.
        env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0"},
    )
    assert done.returncode == 0, done.stderr.decode()
    returned = np.frombuffer(done.stdout, np.uint8)
    for block in blocks:
        block[:], returned = np.split(returned, [block.size])
    return arrays[len(inputs) :]


@pytest.fixture
def program(request, monkeypatch, tmp_path_factory):
    params = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    machine = params.get("machine") or MACHINES[(params.get("seed") or 0) % len(MACHINES)]
    machine = os.environ.get("DOCC_TEST_MACHINE") or machine
    if machine == "native":
        return Program(find_target("openmp"))
    if machine not in ("sanitized", *ARM):
        return Program(_narrower(machine))
    folder = tmp_path_factory.getbasetemp()
    target, command = _apart(machine, folder)
    execute = functools.partial(_execute_apart, command, folder / "library.so")
    monkeypatch.setattr(harness, "execute", execute)
    return Program(target)
