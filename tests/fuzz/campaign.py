"""Checks batch after batch, each in the next setting, and shrinks what fails."""

import functools
import platform
import traceback
from collections import Counter, defaultdict

import numpy as np
import torch

from docc.compiler import compile_sdfg
from docc.errors import TargetError
from docc.plugins import find_target
from docc.sdfg import Graph

from .batch import Batch, Setting
from .generator import generate
from .programs import shrink

BATCH = 10
GPUS = ["cuda:sm_90", "rocm:gfx942"]


@functools.cache
def cpus():
    """This CPU, and the narrower ones whose code it can run."""
    found = ["openmp"]
    for level in ("v3", "v2") if platform.machine() == "x86_64" else ():
        try:
            compile_sdfg(Graph("empty").finish(), find_target(f"openmp:x86-64-{level}")).load()
        except TargetError:
            continue
        found.append(f"openmp:x86-64-{level}")
    return found


def setting_of(number, target=None, native=True):
    """Of 11 batches, one goes to a GPU. Of 3, one has strict math."""
    if target is None and number % 11 == 10:
        target = GPUS[number % 2]
    rotation = ["openmp", *cpus()]
    target = target or rotation[number % len(rotation)]
    return Setting(target, "strict" if number % 3 == 2 else "fast", native)


def programs_of(number):
    """Every fifth has a symbolic size."""
    return [generate(seed, seed % 5 == 4) for seed in range(number * BATCH, (number + 1) * BATCH)]


class Campaign:
    def __init__(self):
        self.counts, self.errors = Counter(), defaultdict(list)

    @torch.no_grad()
    def failures(self, programs, setting):
        """A report on each program that fails, shrunk as far as it fails alone."""
        try:
            batch = Batch(programs, setting)
            suspects = {programs[position]: fault for position, fault in batch.check().items()}
        except Exception:
            batch, error = None, traceback.format_exc()
        if batch is None:
            if len(programs) == 1:
                return [_report(programs[0], setting, error)]
            alone = [report for p in programs for report in self.failures([p], setting)]
            return alone or [f"{setting}, from seed {programs[0].seed}, only as a batch:\n{error}"]
        self.counts += batch.counts
        for math, dtype, *errors in batch.errors:
            self.errors[math, dtype].append(errors)
        return [_report(program, setting, fault) for program, fault in suspects.items()]

    def summary(self):
        yield from (f"{count:7} {what}" for what, count in sorted(self.counts.items()))
        yield "Errors against float64 over the largest element: median, 99th percentile, largest"
        for (math, dtype), errors in sorted(self.errors.items()):
            columns = zip(("docc", "eager", "allowed"), np.array(errors).T, strict=True)
            figures = (
                f"{who} " + " ".join(f"{x:.1e}" for x in np.percentile(column, [50, 99, 100]))
                for who, column in columns
            )
            yield f"{math:6} {dtype:14} {len(errors):5} outputs   {'   '.join(figures)}"


def _report(program, setting, fault):
    def fault_of(candidate):
        try:
            for feed in candidate.feeds:
                candidate.values(candidate.arguments(feed))
        except Exception:  # Eager mode refuses it.
            return None
        try:
            return Batch([candidate], setting).check().get(0)
        except Exception:
            return traceback.format_exc(-4)

    if fault.startswith("the interpreter"):
        setting = Setting(setting.target, setting.math, native=False)
    smallest = shrink(program, fault_of)
    return f"{setting}\n{smallest}\n{fault_of(smallest) or fault}\n"
