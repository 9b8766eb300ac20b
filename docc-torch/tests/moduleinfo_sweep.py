"""Runs PyTorch's own ModuleInfo samples through docc, in eval mode, and compares with eager.

    python docc-torch/tests/moduleinfo_sweep.py
    python docc-torch/tests/moduleinfo_sweep.py --dtypes float64 --only 'Pool|Norm'

It judges results as opinfo_sweep.py does, and exits with 1 if one is wrong or docc crashes.
"""

import argparse
import random
import re
import sys
import warnings
from types import SimpleNamespace

import torch
from opinfo_sweep import CRASH, WRONG, Case, Outcome, Settings, check_apart, check_batch, summary
from torch.testing._internal.common_modules import module_db

MODULES = {info.name: info for info in module_db}


def case_of(info, sample, dtype):
    """A module is an operator that has weights."""
    made, called = sample.constructor_input, sample.forward_input
    module = info.module_cls(*made.args, **made.kwargs).to(dtype).eval()
    # Norms start with ones and zeros, which would hide a weight that is left out.
    for weight in module.state_dict().values():
        if not torch.nn.parameter.is_lazy(weight) and weight.is_floating_point():
            weight += torch.rand_like(weight) / 10
    operator = SimpleNamespace(full_name=info.name, get_op=lambda: module)
    first, *others = called.args
    return Case(operator, SimpleNamespace(input=first, args=others, kwargs=called.kwargs))


def check(dtype, name, settings):
    """Compile the chosen samples of one module as one graph."""
    info, dtype = MODULES[name], getattr(torch, dtype)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.manual_seed(settings.seed)
        samples = info.module_inputs_func(
            info, device="cpu", dtype=dtype, requires_grad=False, training=False
        )
        samples = [x for x in samples if x.forward_input is not None and x.forward_input.args]
        random.Random(settings.seed).shuffle(samples)
        cases = [case_of(info, sample, dtype) for sample in samples[: settings.limit]]
        # This first call also gives a lazy module its weights.
        cases = [case for case in cases if case.runs()]
        outcome = Outcome(samples=len(cases))
        if cases:
            check_batch(cases, settings, outcome, extremes=False)
        return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--only", default="", help="a regular expression for modules' names")
    parser.add_argument("--slice", type=int, help="only this many checks, drawn by the seed")
    parser.add_argument("--target", default="openmp", help="a target, or 'interpreter'")
    parser.add_argument("--limit", type=int, default=6, help="samples for each module and type")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    options = parser.parse_args()
    settings = Settings(options.target, options.limit, options.seed, options.dynamic)
    names = [name for name in MODULES if re.search(options.only, name)]
    jobs = [(dtype, name) for dtype in options.dtypes for name in names]
    if options.slice is not None:
        jobs = random.Random(options.seed).sample(jobs, min(options.slice, len(jobs)))

    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork.
    outcomes = {dtype: {} for dtype in options.dtypes}
    for (dtype, name), outcome in check_apart(jobs, settings, check):
        if outcome.samples:
            outcomes[dtype][name] = outcome
            print(
                outcome.status, dtype, name, *outcome.fallbacks, *outcome.detail.split(), flush=True
            )
    print(*summary(outcomes, "modules"), sep="\n")
    return any(x.status in (WRONG, CRASH) for column in outcomes.values() for x in column.values())


if __name__ == "__main__":
    sys.exit(main())
