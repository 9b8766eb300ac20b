"""What a server pays beside the kernels: for a call, for an update of state, and in memory.

python benchmarks/serving.py [calls] [updates] [memory]
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from timing import interleaved
from torch import nn

import docc.pytorch
from docc.runtime import GraphExecutor

_BATCH = 100
"""Calls for each reading of the clock."""

_SERVER = """
import sys, time
import numpy as np
from docc.runtime import GraphExecutor
started = time.perf_counter()
run = GraphExecutor(sys.argv[1])
loading = time.perf_counter() - started
run(np.ones((1, 2048), np.float32))
print(loading, flush=True)
sys.stdin.read()
"""


def _microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    def batch(call: Callable[[], object]) -> None:
        for _ in range(_BATCH):
            call()

    times = interleaved({name: partial(batch, call) for name, call in calls.items()}, 5, 0.2)
    return {name: seconds / _BATCH * 1e6 for name, seconds in times.items()}


def calls(folder: Path) -> None:
    from peers import onnx_runtime

    layers = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)
    model, x = nn.Sequential(*layers).eval(), torch.randn(1, 16)
    torch.onnx.export(model, (x,), folder / "model.onnx", verbose=False)
    times = _microseconds(
        {
            "eager": partial(model, x),
            "torch.compile": partial(torch.compile(model, backend="docc"), x),
            "docc.pytorch.compile": partial(docc.pytorch.compile(model, (x,)), x),
            "GraphExecutor": partial(
                GraphExecutor(docc.pytorch.export(model, x, folder / "mlp")), x.numpy()
            ),
            "ONNX Runtime": onnx_runtime(folder / "model.onnx", x),
        }
    )
    print("| A tiny MLP | µs | Over eager |\n| --- | --- | --- |")
    for name, time in times.items():
        print(f"| {name} | {time:.1f} | {time / times['eager']:.2f} |")


class _Table(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = nn.Buffer(torch.zeros(rows, 64))

    def forward(self, at: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
        self.rows[at] = row
        return self.rows[at - 1] * 2


def updates(folder: Path) -> None:
    inputs, ways = (torch.tensor([7]), torch.randn(1, 64)), {}
    for rows in (200, 200_000):
        model = _Table(rows)
        run = GraphExecutor(docc.pytorch.export(model, inputs, folder / str(rows)))
        compiled = torch.compile(model, backend="docc", dynamic=False)
        ways[f"torch.compile, {rows} rows"] = partial(compiled, *inputs)
        ways[f"GraphExecutor, {rows} rows"] = partial(run, *(x.numpy() for x in inputs))
    print("| Updating one row | µs |\n| --- | --- |")
    for name, time in sorted(_microseconds(ways).items()):
        print(f"| {name} | {time:.1f} |")


def memory(folder: Path) -> None:
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(12)))
    docc.pytorch.export(model, torch.ones(1, 2048), folder / "large")
    print("| 192 MiB of weights | Loading, s | Resident, MiB | Private | With shared pages split |")
    print("| --- " * 5 + "|")
    command, servers = [sys.executable, "-c", _SERVER, str(folder / "large")], []
    for count in (1, 2, 3):
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        servers.append(server)
        loading = float(server.stdout.readline())
        lines = Path(f"/proc/{server.pid}/smaps_rollup").read_text().splitlines()[1:]
        sizes = {line.split(":")[0]: int(line.split()[1]) / 1024 for line in lines}
        figures = " | ".join(f"{sizes[key]:.0f}" for key in ("Rss", "Anonymous", "Pss"))
        print(f"| process {count} | {loading:.2f} | {figures} |")
    for server in servers:
        server.communicate()


def main() -> None:
    parts = {part.__name__: part for part in (calls, updates, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in chosen:
            parts[name](Path(folder))
            print()


if __name__ == "__main__":
    main()
