"""Time an exported model's loading, and its calls beside torch.compile's.

python benchmarks/exported.py [MODEL]
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
from functools import partial

import torch
from models import MODELS, load
from timing import interleaved

import docc.pytorch
from docc.runtime import GraphExecutor

_LOAD = """
import sys, time
started = time.perf_counter()
from docc.runtime import GraphExecutor
imported = time.perf_counter()
run = GraphExecutor(sys.argv[1], "cpu")
print(imported - started, time.perf_counter() - imported)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet18", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    model, x = load(arguments.model)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        docc.pytorch.export(model, x, folder)
        command = [sys.executable, "-c", _LOAD, folder]
        loads = [map(float, subprocess.check_output(command).split()) for _ in range(5)]
        importing, loading = map(statistics.median, zip(*loads, strict=True))
        print(f"in a new process: importing {importing:.3f} s, loading {loading:.3f} s")

        run, compiled = GraphExecutor(folder, "cpu"), torch.compile(model, backend="docc")
        run.threads = torch.get_num_threads()
        calls = {"GraphExecutor": partial(run, x.numpy()), "torch.compile": partial(compiled, x)}
        for name, seconds in interleaved(calls, arguments.rounds).items():
            print(f"{name}, {run.threads} threads: {seconds * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
