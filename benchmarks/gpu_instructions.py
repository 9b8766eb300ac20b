"""Counts the instructions in the machine code of GPU kernels for sm_90. It needs no GPU.

    python benchmarks/gpu_instructions.py [--listings FOLDER]

A count says how busy a warp is with other things than its matrix instructions, or in decoding than
its loads of 16 bytes. It is no time.
Bank conflicts are counted by the stand-in driver, which runs the same kernel on small inputs.
The status is 0 if every kernel is within its bounds.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import files
from pathlib import Path

from tabulate import tabulate

from docc.compiler import Options, compile_sdfg
from docc.ops import Tensor, convolution, products
from docc.plugins import find_target
from docc.sdfg import SDFG, Graph, Role
from docc.sdfg.dtypes import DType, bfloat16, float16
from docc.sdfg.strides import dense_strides
from docc.sdfg.symbolic import symbol
from docc.testing import execute, random_inputs
from docc.testing.gpu import StandIn
from docc_target_cuda import nvrtc

ARCHITECTURE = "sm_90"
MMA, LOAD = "HMMA", "LDG.E.128"


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Tensor]
    shapes: list[tuple[int, ...]]
    bound: float
    """For each `unit` in the inner loop, or without any, for the whole kernel."""
    dtype: DType = float16
    order: tuple[int, ...] | None = None
    batched: int = 1
    """How many of the operands have the batch as their first extent."""
    unit: str = MMA
    kernel: str = ""
    """How its name starts, if there are several. The last operand of "dots" is a parameter."""
    quantize: str | None = None

    def sdfg(self, is_dynamic: bool = False) -> SDFG:
        graph, operands = Graph(self.name.replace(" ", "_")), []
        batch = symbol("batch", low=1, hint=self.shapes[0][0])
        graph.symbols += [batch] * is_dynamic
        for n, shape in enumerate(self.shapes):
            extents = (batch, *shape[1:]) if is_dynamic and n < self.batched else shape
            strides = dense_strides(extents, self.order)
            role = Role.PARAMETER if n and self.kernel.endswith("dots") else Role.INPUT
            operands.append(Tensor(graph, graph.declare(self.dtype, extents, role, strides).field))
        graph.store(self.function(*operands).field, Role.OUTPUT)
        return graph.finish()


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return products.attention(q, k, v, causal=True)


def padded_conv(x: Tensor, weight: Tensor) -> Tensor:
    return convolution.conv(x, weight, padding=1)


def decoding(name: str, kernel: str, columns: int, quantize: str | None = None) -> Case:
    shapes = [(1, 4096), (columns, 4096)]
    return Case(name, products.linear, shapes, 20, bfloat16, None, 0, LOAD, kernel, quantize)


CACHE = [(32, 1, 128), (8, 2048, 128), (8, 2048, 128)]
CASES = [
    Case("add", Tensor.__add__, [(4096, 768)] * 2, 30, batched=2),
    Case("linear", products.linear, [(8192, 768), (768, 768)], 4),
    Case("linear", products.linear, [(8192, 768), (768, 768)], 4, bfloat16),
    Case("matmul", Tensor.__matmul__, [(8192, 768), (768, 768)], 4),
    Case("conv 3x3", padded_conv, [(64, 128, 28, 28), (128, 128, 3, 3)], 4, order=(0, 2, 3, 1)),
    Case("attention 64", products.attention, [(256, 256, 64)] * 3, 10, batched=3),
    Case("causal attention 64", causal, [(256, 256, 64)] * 3, 10, batched=3),
    Case("causal attention 128", causal, [(256, 256, 128)] * 3, 10, bfloat16, batched=3),
    Case("causal attention 100", causal, [(256, 256, 100)] * 3, 10, batched=3),
    decoding("one row", "floatdots", 14336),
    decoding("one row, int8", "bytedots", 14336, "int8"),
    decoding("one row, int8 in groups", "groupeddots", 32000, "int8"),
    decoding("one row, int4", "groupeddots", 14336, "int4"),
    Case(
        "one query", products.attention, CACHE, 40, bfloat16, unit=LOAD, kernel="attentioninparts"
    ),
]


@dataclass(frozen=True)
class Code:
    listing: str
    registers: int
    spilt_bytes: int
    has_shared_memory: bool

    def loops(self) -> Iterator[list[str]]:
        """The instructions from each label to a later jump back to it."""
        for jump in re.finditer(r"BRA.*`\((\S+)\).*", self.listing):
            if 0 <= (label := self.listing.find(f"\n{jump[1]}:")) < jump.start():
                yield instructions(self.listing[label : jump.end()])

    def count(self, unit: str) -> tuple[int, int]:
        """All instructions and those of one kind, in the inner loop that has any."""
        counts = [(len(loop), sum(unit in line for line in loop)) for loop in self.loops()]
        whole = instructions(self.listing[: self.listing.rindex("EXIT")] + "EXIT ;")
        return min((count for count in counts if count[1]), default=(len(whole), 0))


def instructions(listing: str) -> list[str]:
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", listing)


def machine_code(case: Case) -> Code:
    target = find_target(f"cuda:{ARCHITECTURE}")
    compiled = compile_sdfg(case.sdfg(), target, Options(quantize=case.quantize))
    (name,) = (x.split()[0] for x in compiled.signature.kernels if x.startswith(case.kernel))
    (text,) = re.findall(rf"^DOCC_KERNEL\(\d+\) void {name}\(.*?^}}", compiled.source, re.S | re.M)
    source = f'#include "docc_cuda.h"\n#include "docc_gpu.h"\n{text}'
    flags = ["--ptxas-options=-v"]
    cubin, log = nvrtc.compile_cubin(source, ARCHITECTURE, target.vendor.folders, flags)
    (tool,) = (file.locate() for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        listing = subprocess.check_output(
            [tool, "--print-code", "--no-dataflow", file.name], text=True
        )
    registers, spilt = (
        int(re.findall(x, log)[0]) for x in (r"(\d+) registers", r"(\d+) bytes spill stores")
    )
    return Code(listing, registers, spilt, "DOCC_SHARED" in text)


def bank_conflicts(case: Case) -> int:
    """The batch's hint gets it the tiles of the large case."""
    with StandIn(find_target(f"cuda:{ARCHITECTURE}")).installed() as stand_in:
        sdfg = case.sdfg(is_dynamic=True)
        compiled, sizes = compile_sdfg(sdfg, stand_in.target), dict.fromkeys(sdfg.symbols, 1)
        # The first call also runs the check of the matrix instruction.
        for counts in (False, True):
            stand_in.panel.counts_conflicts = counts
            execute(sdfg, compiled, random_inputs(sdfg, sizes), sizes)
        return int(stand_in.panel.bank_conflicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--listings", type=Path, help="a folder for the machine code")
    folder, rows = parser.parse_args().listings, []
    for case in CASES:
        code = machine_code(case)
        conflicts = bank_conflicts(case) if code.has_shared_memory else 0
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{case.name} {case.dtype}.txt").write_text(code.listing)
        total, units = code.count(case.unit)
        ratio = total / max(units, 1)
        is_good = ratio <= case.bound and code.spilt_bytes == conflicts == 0
        counts = (
            total,
            f"{units} {case.unit}",
            ratio,
            case.bound,
            code.registers,
            code.spilt_bytes,
            conflicts,
        )
        rows.append((f"{case.name}, {case.dtype}", *counts, "" if is_good else "FAILED"))
    headers = "instructions", "of which", "for each", "bound", "registers", "spilt", "conflicts"
    print(tabulate(rows, (nvrtc.version(), *headers, ""), "github", floatfmt=".1f"))
    sys.exit(any(row[-1] for row in rows))


if __name__ == "__main__":
    main()
