"""How evenly each model's work divides among many threads: python benchmarks/balance.py

It needs no such machine. Each kernel is timed on one thread, cut into the items that a large team
would share. The thread with the most items then decides how long the kernel would take.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import re
import tempfile
from unittest import mock

import torch
from models import MODELS, load

import docc.pytorch
from docc.report.records import Kernel
from docc_target_openmp.writer import Writer

TEAMS = 16, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    torch.set_num_threads(1)
    print("| | barriers |", " | ".join(f"balance on {n} | µs per barrier" for n in TEAMS), "|")
    print("| --- " * (2 + 2 * len(TEAMS)) + "|")
    for name in parser.parse_args().models or MODELS:
        cells = []
        for threads in TEAMS:
            kernels = _kernels(*load(name), threads)
            longest = sum(kernel.seconds * _largest_part(kernel, threads) for kernel in kernels)
            balance = sum(kernel.seconds for kernel in kernels) / threads / longest
            barriers = _barriers(kernels)
            cells += [f"{balance:.0%}", f"{longest / barriers * 1e6:.0f}"]
        print(f"| {name} | {barriers} | {' | '.join(cells)} |", flush=True)


def _kernels(model: torch.nn.Module, x: torch.Tensor, threads: int) -> list[Kernel]:
    """Written for a team of this size, so that their code shows how many items each has."""
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, DOCC_CACHE_DIR=cache),
        mock.patch.object(Writer, "threads", threads),
    ):
        return list(docc.pytorch.explain(model, x, runs=3).kernels)


def _items(kernel: Kernel) -> list[int]:
    """For each loop that the team shares."""
    return [int(count) for count in re.findall(r"docc_(?:claim|first)\(team, (\d+)", kernel.source)]


def _largest_part(kernel: Kernel, threads: int) -> float:
    *_, items = 1, *_items(kernel)
    return math.ceil(items / threads) / items


def _barriers(kernels: list[Kernel]) -> int:
    """One follows each shared loop, and each run of kernels that one thread does alone."""
    loops = [len(_items(kernel)) for kernel in kernels]
    return sum(loops) + sum(not a and b > 0 for a, b in itertools.pairwise(loops))


if __name__ == "__main__":
    main()
