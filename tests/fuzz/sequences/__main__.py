"""python -m tests.fuzz.sequences --sequences 5000 --jobs 2

It exits with 1 if a sequence fails.
"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import repeat

from docc.errors import DoccPerformanceWarning
from docc.gpu import GpuTarget
from docc.plugins import find_target
from docc.testing.gpu import StandIn

from .campaign import check_model, warm_up


def main():
    parser = argparse.ArgumentParser(description="Compare sequences of events with eager PyTorch.")
    parser.add_argument("--sequences", type=int, default=1000)
    parser.add_argument("--per-model", type=int, default=200, help="sequences that share graphs")
    parser.add_argument("--seed", type=int, default=0, help="of the first model")
    parser.add_argument("--jobs", type=int, default=1, help="models that are checked at a time")
    parser.add_argument("--target", default="openmp", help="for torch.compile; a GPU is emulated")
    options = parser.parse_args()
    starts = range(0, options.sequences, options.per_model)
    shares = [min(options.per_model, options.sequences - start) for start in starts]
    seeds = range(options.seed, options.seed + len(shares))

    faulthandler.enable()
    warnings.simplefilter("ignore", DoccPerformanceWarning)
    totals = Counter()
    with ExitStack() as stack:
        os.environ["DOCC_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        if isinstance(target := find_target(options.target), GpuTarget):
            stack.enter_context(StandIn(target).installed())
        warm_up()
        context = multiprocessing.get_context("fork")
        pool = stack.enter_context(ProcessPoolExecutor(options.jobs, context))
        for counts, reports in pool.map(check_model, seeds, shares, repeat(options.target)):
            totals += counts
            for report in reports:
                print(report, flush=True)
            print(f"{totals['sequences']} sequences, {totals['failed']} failed", file=sys.stderr)
    failed = totals.pop("failed", 0)
    for what, count in [*sorted(totals.items()), ("failed", failed)]:
        print(f"{count:7} {what}")
    return failed > 0


sys.exit(main())
