"""Runs PyTorch's own OpInfo samples through docc, and compares each result with eager's.

    python docc-torch/tests/opinfo_sweep.py --page docs/operators.md     all, and write the page
    python docc-torch/tests/opinfo_sweep.py --dtypes bfloat16 --only 'pool|norm'

With --journal, a run that was stopped goes on where it was, and tries again what had failed.
It exits with 1 if a result is wrong or docc crashes.
"""

import argparse
import gc
import json
import math
import multiprocessing
import os
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_utils import noncontiguous_like
from torch.testing._internal.opinfo import core
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from docc.pytorch.capture.tracing import trace
from docc.pytorch.reference import run_interpreted

OPERATORS = {op.full_name: op for op in common_methods_invocations.op_db}
DTYPES = ("float32", "float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool")

NATIVE, FALLBACK, UNTRACED, WRONG, CRASH = "native", "fallback", "untraced", "WRONG", "CRASH"
SEVERITY = [NATIVE, FALLBACK, UNTRACED, WRONG, CRASH]

TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# PyTorch leaves the contents of these open, and for those which of equal values they point to.
UNINITIALISED = re.compile(r"(new_)?empty.*|resize_|resize_as_")
FREE_TIES = re.compile(r"topk|kthvalue|mode")
NO_EXTREMES = {
    r".*conv.*": "Convolution: kernels differ in whether they multiply an infinite weight by the"
    " padding.",
    r".*attention.*": "Attention: kernels differ in whether they read masked values. A query with a"
    " NaN gives NaN, where PyTorch's CPU kernel gives zeros.",
    r"(var|std)_mean.*|.*(group|batch|instance)_norm.*": "Norms, `var_mean` and `std_mean`: the"
    " order of the arithmetic decides between an infinity and NaN.",
    r".*gelu": "`gelu` of infinity is infinity. One of PyTorch's two CPU kernels gives NaN.",
    r"fft\..*|stft": "Fourier transforms: the way a length is factored decides which results an"
    " infinity or a NaN reaches, and as which of the two.",
    r"geqrf|lu|linalg\.(cholesky_ex|householder_product|lu|lu_factor_ex|qr)": "Factors of a matrix:"
    " the pivots and the order of the steps decide which elements an infinity or a NaN reaches.",
    r"searchsorted|bucketize": "`searchsorted` and `bucketize`: edges with a NaN are not sorted.",
    r".*margin_loss|_softmax_backward_data": "The margin losses and `_softmax_backward_data` follow"
    " PyTorch's decompositions, which can give NaN where its kernels do not.",
}

ELEMENTWISE = core.UnaryUfuncInfo, core.BinaryUfuncInfo


@dataclass(frozen=True)
class Settings:
    target: str = "openmp"
    limit: int = 12
    seed: int = 0
    dynamic: bool = False
    noncontiguous: bool = False


@dataclass
class Outcome:
    status: str = NATIVE
    samples: int = 0
    fallbacks: list = field(default_factory=list)
    detail: str = ""

    def worsen(self, status, detail=""):
        if SEVERITY.index(status) > SEVERITY.index(self.status):
            self.status, self.detail = status, detail


class Case:
    """One sample, split into the tensors that become a graph's inputs and the rest."""

    def __init__(self, op, sample):
        self.info, self.op = op, op.get_op()
        self.leaves, self.spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]

    def __call__(self, tensors):
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.spec)
        return self.op(*args, **kwargs)

    def inputs(self):
        """Copies, since some operators change their operands, with the same gaps and offsets."""
        return [_copy(x) for x in self.tensors]

    def make_extreme(self, seed):
        """Put NaN, infinities, zeros and the ends of the integer range among the operands."""
        generator, before = random.Random(seed), self.tensors
        self.tensors = self.inputs()
        elementwise = isinstance(self.info, ELEMENTWISE)
        for x in self.tensors:
            if x.is_floating_point():
                values = [math.nan, math.inf, -math.inf, 0.0, -0.0]
            elif x.dtype is not torch.bool and not x.is_complex() and elementwise:
                # The lowest value over -1 would bring down eager mode.
                values = [torch.iinfo(x.dtype).min + 1, torch.iinfo(x.dtype).max, 1]
            else:
                continue
            memory = x.new_empty(0).set_(x.untyped_storage())
            count = len(memory) // 2 if elementwise else min(len(memory) // 8, 3)
            for place in generator.sample(range(len(memory)), min(count, 100)):
                memory[place] = generator.choice(values)
        if not self.runs():
            self.tensors = before

    def runs(self):
        try:
            _run(_together, [self])
        except Exception:  # Eager mode refuses it too.
            return False
        return True

    def __str__(self):
        arguments = tree_unflatten(self.leaves, self.spec)
        return str(tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", arguments))


def _copy(x):
    if x.layout is not torch.strided or x.is_conj() or x.is_neg():
        return x.clone()
    storage = x.untyped_storage().clone()
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def _run(function, cases, change=lambda x: x):
    """The results of each case, followed by its operands as the call has left them."""
    inputs = [list(map(change, case.inputs())) for case in cases]
    torch.manual_seed(0)
    return [tree_leaves(pair) for pair in zip(function(cases, inputs), inputs, strict=True)]


def _together(cases, inputs):
    return [case(tensors) for case, tensors in zip(cases, inputs, strict=True)]


def _compiled(backend, dynamic, **more):
    torch._dynamo.reset()
    return torch.compile(_together, backend=backend, fullgraph=True, dynamic=dynamic, **more)


def _with_docc(settings, fallbacks):
    def interpreted(imported, _):
        fallbacks.update(imported.fallbacks)
        return lambda args: run_interpreted(imported, args)

    def note(graph):
        fallbacks.update(graph["fallbacks"])

    if settings.target == "interpreter":
        return _compiled(lambda *graph: trace(*graph, interpreted), settings.dynamic)
    options = {"target": settings.target, "on_compile": note}
    return _compiled("docc", settings.dynamic, options=options)


class _Imported(BaseException):
    """Ends a compilation early. Dynamo would wrap an `Exception`."""


def fallbacks_of(cases):
    """The operators that docc would leave to PyTorch, each with the reason. This compiles no C."""

    def stop(imported, _):
        raise _Imported(imported.fallbacks)

    try:
        _run(_compiled(lambda *graph: trace(*graph, stop), dynamic=False), cases)
    except _Imported as imported:
        return imported.args[0]
    return {}  # Dynamo has found nothing to compute.


def difference(got, want, exact=None):
    """What is wrong with one result, or None.

    A float passes if it is close to eager's, or no more than twice as far from the result in
    float64 as eager's worst element is.
    """
    if not isinstance(want, torch.Tensor):
        return None if got == want or (got != got and want != want) else f"{got} is not {want}"
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)} is not {want.dtype}{list(want.shape)}"
    if want.layout is not torch.strided:
        got, want = got.to_dense(), want.to_dense()
    if want.is_complex():
        got, want = (torch.view_as_real(x.resolve_conj()) for x in (got, want))
    tolerance = TOLERANCE.get(want.dtype)
    if tolerance is None:
        good = got == want
    else:
        got, want = got.double(), want.double()
        good = torch.isclose(got, want, tolerance, min(tolerance, 1e-3), equal_nan=True)
        if isinstance(exact, torch.Tensor) and exact.shape == want.shape and want.numel():
            allowed = 2 * (want - exact).abs().nan_to_num(0, 0, 0).max()
            good |= (got - exact).abs() <= allowed + tolerance * exact.abs().nan_to_num(0, 0, 0)
    if good.all():
        return None
    return f"{got[~good][:3].tolist()} is not {want[~good][:3].tolist()}"


def _first_difference(function, cases):
    name, results, wanted = cases[0].info.full_name, _run(function, cases), _run(_together, cases)
    for case, got, want in zip(cases, results, wanted, strict=True):
        if UNINITIALISED.fullmatch(name):
            got, want = ([torch.zeros_like(x) for x in side] for side in (got, want))
        if FREE_TIES.fullmatch(name):
            got, want = got[:1], want[:1]
        if not any(map(difference, got, want)):
            continue
        try:
            (exact,) = _run(_together, [case], lambda x: x.double() if x.is_floating_point() else x)
        except (RuntimeError, TypeError):
            exact = [None] * len(want)
        for problem in filter(None, map(difference, got, want, exact)):
            return f"{problem}, for {case}"
    return None


def _difference_at_extremes(function, cases, seed):
    """The same library again, on other values."""
    before = [case.tensors for case in cases]
    try:
        for number, case in enumerate(cases):
            case.make_extreme(seed + number)
        problem = _first_difference(function, cases)
        return problem and f"at extreme values, {problem}"
    finally:
        for case, tensors in zip(cases, before, strict=True):
            case.tensors = tensors


def check_batch(cases, settings, outcome, extremes=True):
    name, fallbacks = cases[0].info.full_name, set()
    try:
        function = _with_docc(settings, fallbacks)
        status, problem = WRONG, _first_difference(function, cases)
        # Operators that run in PyTorch are spared: LAPACK may never return from a NaN.
        skip = not extremes or problem or fallbacks or re.fullmatch("|".join(NO_EXTREMES), name)
        if not skip and (problem := _difference_at_extremes(function, cases, settings.seed)):
            return outcome.worsen(WRONG, problem)
    except Exception as error:
        cause = error.inner_exception if isinstance(error, BackendCompilerFailed) else error
        status, problem = CRASH, f"{type(cause).__name__}: {str(cause)[:400]}, for {cases[0]}"
    if not problem:
        outcome.fallbacks = sorted(fallbacks.union(outcome.fallbacks))
        outcome.worsen(FALLBACK if fallbacks else NATIVE)
    elif _pytorch_traces(cases, settings):
        outcome.worsen(status, problem)
    elif len(cases) == 1:
        outcome.worsen(UNTRACED, problem)
    else:
        traced = [case for case in cases if _pytorch_traces([case], settings)]
        outcome.worsen(UNTRACED, problem)
        for batch in [traced] if 0 < len(traced) < len(cases) else [[case] for case in traced]:
            check_batch(batch, settings, outcome, extremes)


def _pytorch_traces(cases, settings):
    """Whether torch.compile gets these cases right with no compiler behind it."""
    try:
        return not _first_difference(_compiled("aot_eager", settings.dynamic), cases)
    except Exception:
        return False


def cases_of(op, dtype, settings):
    torch.manual_seed(settings.seed)
    samples = list(op.sample_inputs("cpu", dtype))
    random.Random(settings.seed).shuffle(samples)
    for sample in samples[: settings.limit]:
        case = Case(op, sample)
        if settings.noncontiguous:
            case.tensors = [
                noncontiguous_like(x) if x.layout is torch.strided else x for x in case.tensors
            ]
        if case.runs():
            yield case


def unseeded():
    """Dynamo cannot trace the seeding in OpInfo's random operators, so `_run` seeds instead."""
    return mock.patch.object(
        common_methods_invocations, "wrapper_set_seed", lambda op, *args, **kw: op(*args, **kw)
    )


def check(dtype, name, settings):
    """Compile the chosen samples of one operator as one graph."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), unseeded():
        cases = list(cases_of(OPERATORS[name], getattr(torch, dtype), settings))
        outcome = Outcome(samples=len(cases))
        if cases:
            check_batch(cases, settings, outcome)
        return outcome


def check_apart(jobs, settings, check_job=check):
    """The outcome of each job. They run in child processes, which native code may bring down."""
    context, pending = multiprocessing.get_context("fork"), list(jobs)

    def work(chunk, sender):
        for job in chunk:
            sender.send(check_job(*job, settings))

    # Load once what tracing loads lazily, and keep the collector from copying it into each child.
    trial = check("float32", "t", settings)
    if trial.status != NATIVE:
        sys.exit(f"docc cannot compile even a transposition: {trial.detail}")
    gc.freeze()
    while chunk := pending[:40]:  # Dynamo's memory grows with every graph.
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=work, args=(chunk, sender), daemon=True)
        process.start()
        sender.close()
        try:
            for _ in chunk:
                outcome = receiver.recv()
                yield pending.pop(0), outcome
        except EOFError:
            yield pending.pop(0), Outcome(CRASH, samples=1, detail="the process died")
        process.join()


def summary(outcomes, subjects="operators"):
    yield f"| dtype | {subjects} | samples | native | fallback | untraced | wrong | crashes |"
    yield "| --- " * 8 + "|"
    for dtype, column in outcomes.items():
        counts = Counter(outcome.status for outcome in column.values())
        native = f"{counts[NATIVE]} ({counts[NATIVE] / max(len(column), 1):.0%})"
        samples = sum(outcome.samples for outcome in column.values())
        cells = dtype, len(column), samples, native, *(counts[status] for status in SEVERITY[1:])
        yield f"| {' | '.join(map(str, cells))} |"


PAGE = """\
# Supported operators

Each operator of PyTorch {version}'s OpInfo database was compiled for the target `{target}`, with up
to {limit} of its samples, and compared with eager mode. This command writes the page:

    python docc-torch/tests/opinfo_sweep.py --page docs/operators.md --dtypes {dtypes}

{summary}

- **native**: every sample compiles with `fallback="error"`.
- **fallback**: for at least one sample, the operators in the last column run in PyTorch. The rest
  of the graph stays native.
- **untraced**: for at least one sample, `torch.compile(fullgraph=True)` fails or differs from eager
  mode even with PyTorch's `aot_eager` backend. Most of these depend on data, and run in PyTorch at
  a graph break.
- An empty cell: PyTorch has no such operator for that type on the CPU.

Integers and bools must be equal. Floats must agree within 1e-9 (float64), 2e-5 (float32), 2e-3
(float16) or 1.6e-2 (bfloat16), or be at most twice as far from the float64 result as eager mode is.
docc's sorts are stable. Where PyTorch leaves the order of equal values open, as in `topk` and
`mode`, their indices may differ.

At a pole or an overflow of `polygamma`, `zeta` and the orthogonal polynomials, docc gives the
infinity or the zero, where PyTorch may give NaN or a finite number. `torch.linalg` is native for
matrices whose sides are static and at most 16. Its check for a singular matrix runs in PyTorch, so
export `inv_ex`, `solve_ex` or `cholesky_ex`, and return their `info`.

## NaN and infinity

Each native operator is run once more with NaN, infinities and zeros among its operands, and each
elementwise one also with integers at the ends of their range. These are left out of that second
run, and may differ from eager mode where an operand is not finite:

{spared}

## Operators

{table}
"""


def spared(_):
    return (f"- {reason}" for reason in NO_EXTREMES.values())


def table(outcomes):
    yield f"| operator | {' | '.join(outcomes)} | left to PyTorch |"
    yield "| --- " * (len(outcomes) + 2) + "|"
    for name in sorted({name for column in outcomes.values() for name in column}):
        row = [column.get(name) for column in outcomes.values()]
        left = {op.split(".")[1] if "." in op else op for x in row if x for op in x.fallbacks}
        cells = (x.status if x else "" for x in row)
        yield f"| `{name}` | {' | '.join(cells)} | {', '.join(f'`{op}`' for op in sorted(left))} |"


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--only", default="", help="a regular expression for operators' names")
    parser.add_argument("--slice", type=int, help="only this many checks, drawn by the seed")
    parser.add_argument("--target", default="openmp", help="a target, or 'interpreter'")
    parser.add_argument("--limit", type=int, default=12, help="samples for each operator and type")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    parser.add_argument("--noncontiguous", action="store_true", help="leave gaps in the operands")
    parser.add_argument("--journal", type=Path, default=Path(os.devnull), help="keeps outcomes")
    parser.add_argument("--page", type=Path, help="write the table of operators to this file")
    return parser.parse_args()


def _recalled(journal, settings):
    entries = map(json.loads, journal.read_text().splitlines() if journal.exists() else [])
    return {
        tuple(job): Outcome(**outcome)
        for job, theirs, outcome in entries
        if theirs == asdict(settings) and outcome["status"] not in (WRONG, CRASH)
    }


def main():
    options = _arguments()
    settings = Settings(**{name: getattr(options, name) for name in asdict(Settings())})
    jobs = [
        (dtype, name)
        for dtype in options.dtypes
        for name, op in OPERATORS.items()
        if op.supports_dtype(getattr(torch, dtype), "cpu") and re.search(options.only, name)
    ]
    if options.slice is not None:
        jobs = random.Random(options.seed).sample(jobs, min(options.slice, len(jobs)))

    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork.
    known = _recalled(options.journal, settings)
    with options.journal.open("a") as journal:
        for job, outcome in check_apart([job for job in jobs if job not in known], settings):
            known[job] = outcome
            print(json.dumps([job, asdict(settings), asdict(outcome)]), file=journal, flush=True)
            print(outcome.status, *job, *outcome.fallbacks, *outcome.detail.split(), flush=True)

    outcomes = {dtype: {} for dtype in options.dtypes}
    for dtype, name in jobs:
        if known[dtype, name].samples:
            outcomes[dtype][name] = known[dtype, name]
    print(*summary(outcomes), sep="\n")
    if options.page:
        tables = {part.__name__: "\n".join(part(outcomes)) for part in (summary, spared, table)}
        facts = {"version": torch.__version__.split("+")[0], "dtypes": " ".join(options.dtypes)}
        options.page.write_text(PAGE.format(**asdict(settings), **tables, **facts))
    return any(known[job].status in (WRONG, CRASH) for job in jobs)


if __name__ == "__main__":
    sys.exit(main())
