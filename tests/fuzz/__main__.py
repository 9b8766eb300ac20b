"""python -m tests.fuzz --programs 1000

It exits with 1 if a program fails. Ctrl-C ends it early, with the summary.
"""

import argparse
import faulthandler
import gc
import os
import sys
import tempfile
from contextlib import suppress

from .campaign import BATCH, Campaign, programs_of, setting_of


def main():
    parser = argparse.ArgumentParser(description="Compare random programs with eager PyTorch.")
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--target", help="only this one; a GPU is emulated")
    parser.add_argument("--interpret", action="store_true", help="stop after the passes")
    options = parser.parse_args()

    faulthandler.enable()
    gc.freeze()  # Or each collection walks through all of PyTorch.
    campaign, failed = Campaign(), 0
    with tempfile.TemporaryDirectory() as cache, suppress(KeyboardInterrupt):
        os.environ["DOCC_CACHE_DIR"] = cache
        for number in range(options.seed // BATCH, -(-(options.seed + options.programs) // BATCH)):
            print(f"seed {number * BATCH}, {failed} failed", end="\r", file=sys.stderr)
            setting = setting_of(number, options.target, not options.interpret)
            for report in campaign.failures(programs_of(number), setting):
                failed += 1
                print(report, flush=True)
    print(*campaign.summary(), f"{failed:7} failed", sep="\n")
    return failed > 0


sys.exit(main())
