"""Time docc beside eager, Inductor, ONNX Runtime and OpenVINO: python benchmarks/compare.py"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import cpuinfo
import torch
from models import MODELS, OTHERS, load
from peers import contenders
from timing import interleaved
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

WAYS = "docc", "docc, exported"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--others", action="store_true", help=f"run {', '.join(OTHERS)}")
    parser.add_argument("--no-inductor", action="store_true", help="it takes minutes to compile")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write the times here, for chart.py")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - {*MODELS, *OTHERS}:
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    torch.set_num_threads(arguments.threads)
    peak = fma_peak(arguments.threads)
    cpu = cpuinfo.get_cpu_info()["brand_raw"]
    print(f"{cpu}, {arguments.threads} threads, FMA peak {peak / 1e9:.0f} GFLOP/s\n")

    results: dict[str, dict[str, float]] = {}
    for name in arguments.models or (OTHERS if arguments.others else MODELS):
        model, x = load(name)
        flops = direct_flops(model, x)
        with torch.no_grad():
            calls = contenders(model, x, with_inductor=not arguments.no_inductor)
            times = results[name] = interleaved(calls, arguments.rounds)
        if len(results) == 1:
            print("| ms |", " | ".join(times), "| peer / docc | peer / exported | share of peak |")
            print("| --- " * (len(times) + 4) + "|")
        cells = [f"{seconds * 1e3:.3g}" for seconds in times.values()]
        cells += [f"{speedup(times, way):.2f}" for way in WAYS]
        cells += [f"{flops / times[WAYS[-1]] / peak:.0%}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    for way in WAYS:
        mean = statistics.geometric_mean(speedup(times, way) for times in results.values())
        print(f"\ngeometric mean for {way}: {mean:.2f}")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


def speedup(times: dict[str, float], way: str) -> float:
    """Over the fastest peer."""
    return min(seconds for name, seconds in times.items() if name not in WAYS) / times[way]


def direct_flops(model: torch.nn.Module, x: torch.Tensor) -> int:
    """Of the products and direct convolutions. Winograd does fewer, and so can pass 100%."""
    # The counter does not look into the fused attention of the CPU.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def fma_peak(threads: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "peak"), Path(__file__).with_name("peak.c")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run(["gcc", *flags, source, "-o", program], check=True)
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        return float(subprocess.check_output([program], env=environment))


if __name__ == "__main__":
    main()
