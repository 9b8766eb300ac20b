"""Runs PyTorch's own OpInfo samples through docc, and compares each result with eager's.

    python docc-torch/tests/opinfo_sweep.py --page docs/operators.md     all, and write the page
    python docc-torch/tests/opinfo_sweep.py --dtypes bfloat16 --only 'pool|norm'

It exits with 1 if a result is wrong or docc crashes.
"""

import argparse
import multiprocessing
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from docc.pytorch.reference import run_interpreted
from docc.pytorch.tracing import trace

OPERATORS = {op.full_name: op for op in common_methods_invocations.op_db}
DTYPES = ("float32", "float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool")

NATIVE, FALLBACK, UNTRACED, WRONG, CRASH = "native", "fallback", "untraced", "WRONG", "CRASH"
SEVERITY = [NATIVE, FALLBACK, UNTRACED, WRONG, CRASH]

TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# PyTorch leaves the contents of these open, and for those which of equal values they point to.
UNINITIALISED = re.compile(r"(new_)?empty.*|resize_|resize_as_")
FREE_TIES = re.compile(r"topk|kthvalue")


@dataclass
class Outcome:
    status: str = NATIVE
    samples: int = 0
    fallbacks: set = field(default_factory=set)
    detail: str = ""

    def worsen(self, status, detail=""):
        if SEVERITY.index(status) > SEVERITY.index(self.status):
            self.status, self.detail = status, detail


class Case:
    """One sample, split into the tensors that become a graph's inputs and the rest."""

    def __init__(self, op, sample):
        self.op = op.get_op()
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


def _compiled(cases, backend, dynamic, **settings):
    torch._dynamo.reset()
    function = torch.compile(
        _together, backend=backend, fullgraph=True, dynamic=dynamic, **settings
    )
    return _run(function, cases)


def _with_docc(cases, target, dynamic, fallbacks):
    def interpreted(imported, _):
        fallbacks.update(imported.fallbacks)
        return lambda args: run_interpreted(imported, args)

    if target == "interpreter":
        return _compiled(cases, lambda module, inputs: trace(module, inputs, interpreted), dynamic)
    options = {"target": target, "on_compile": lambda graph: fallbacks.update(graph["fallbacks"])}
    return _compiled(cases, "docc", dynamic, options=options)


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


def _first_difference(name, cases, results):
    wanted = _run(_together, cases)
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


def _check_batch(name, cases, target, dynamic, outcome):
    fallbacks = set()
    try:
        results = _with_docc(cases, target, dynamic, fallbacks)
        status, problem = WRONG, _first_difference(name, cases, results)
    except Exception as error:
        cause = error.inner_exception if isinstance(error, BackendCompilerFailed) else error
        status, problem = CRASH, f"{type(cause).__name__}: {str(cause)[:400]}, for {cases[0]}"
    if problem and len(cases) > 1:
        for case in cases:
            _check_batch(name, [case], target, dynamic, outcome)
            if outcome.status in (UNTRACED, WRONG, CRASH) and case is not cases[0]:
                return
        if outcome.status in (NATIVE, FALLBACK):
            outcome.worsen(status, f"only in a batch: {problem}")
    elif problem:
        outcome.worsen(status if _pytorch_traces(name, cases, dynamic) else UNTRACED, problem)
    elif fallbacks:
        outcome.fallbacks |= fallbacks
        outcome.worsen(FALLBACK)


def _pytorch_traces(name, cases, dynamic):
    """Whether torch.compile gets a case right with no compiler behind it."""
    try:
        return not _first_difference(name, cases, _compiled(cases, "aot_eager", dynamic))
    except Exception:
        return False


def _cases(op, dtype, limit, seed):
    torch.manual_seed(seed)
    cases = [Case(op, sample) for sample in op.sample_inputs("cpu", dtype)]
    random.Random(seed).shuffle(cases)
    for case in cases[:limit]:
        try:
            _run(_together, [case])
        except (RuntimeError, TypeError, IndexError):
            continue  # Eager refuses it too.
        yield case


def check(name, dtype, target="openmp", limit=12, seed=0, dynamic=False):
    """Compile up to `limit` samples of one operator as one graph."""
    # Dynamo cannot trace the seeding in OpInfo's random operators, so `_run` seeds instead.
    unseeded = mock.patch.object(
        common_methods_invocations, "wrapper_set_seed", lambda op, *args, **kw: op(*args, **kw)
    )
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), unseeded:
        cases = list(_cases(OPERATORS[name], getattr(torch, dtype), limit, seed))
        outcome = Outcome(samples=len(cases))
        if cases:
            _check_batch(name, cases, target, dynamic, outcome)
        return outcome


def supported(dtype):
    return [n for n, op in OPERATORS.items() if op.supports_dtype(getattr(torch, dtype), "cpu")]


def _check_apart(*arguments):
    """In a process of its own, so that a fault in native code ends only this check."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(check(*arguments)))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return Outcome(CRASH, samples=1, detail="the process died")
    finally:
        process.join()


def summary(outcomes):
    yield "| dtype | operators | samples | native | fallback | untraced | wrong | crashes |"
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

    python docc-torch/tests/opinfo_sweep.py {arguments}

{summary}

- **native**: every sample compiles with `fallback="error"`.
- **fallback**: for at least one sample, the operators in the last column run in PyTorch. The rest of
  the graph stays native.
- **untraced**: for at least one sample, `torch.compile(fullgraph=True)` fails or differs from eager
  mode even with PyTorch's `aot_eager` backend. Most of these have shapes that depend on data, and
  run in PyTorch at a graph break.
- An empty cell: PyTorch has no such operator for that type on the CPU.

Integers and bools must be equal. Floats must agree within 1e-9 (float64), 2e-5 (float32), 2e-3
(float16) or 1.6e-2 (bfloat16), or be at most twice as far from the float64 result as eager mode is.

{table}
"""


def table(outcomes):
    yield f"| operator | {' | '.join(outcomes)} | left to PyTorch |"
    yield "| --- " * (len(outcomes) + 2) + "|"
    for name in sorted({name for column in outcomes.values() for name in column}):
        row = [column.get(name) for column in outcomes.values()]
        left = {op.split(".")[1] if "." in op else op for x in row if x for op in x.fallbacks}
        cells = (x.status if x else "" for x in row)
        yield f"| `{name}` | {' | '.join(cells)} | {', '.join(f'`{op}`' for op in sorted(left))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--only", default="", help="a regular expression for operators' names")
    parser.add_argument("--target", default="openmp", help="a target, or 'interpreter'")
    parser.add_argument("--limit", type=int, default=12, help="samples for each operator and type")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    parser.add_argument("--page", type=Path, help="write the table of operators to this file")
    options = parser.parse_args()
    settings = options.target, options.limit, options.seed, options.dynamic

    # Load once what tracing loads lazily. OpenMP's threads would not survive a fork.
    torch.set_num_threads(1)
    check("add", "float32", *settings)
    outcomes = {dtype: {} for dtype in options.dtypes}
    for dtype, column in outcomes.items():
        for name in filter(re.compile(options.only).search, supported(dtype)):
            outcome = _check_apart(name, dtype, *settings)
            if outcome.samples:
                column[name] = outcome
                detail = outcome.detail or " ".join(sorted(outcome.fallbacks))
                print(outcome.status, dtype, name, " ".join(detail.split()), flush=True)
    print(*summary(outcomes), sep="\n")
    if options.page:
        tables = {part.__name__: "\n".join(part(outcomes)) for part in (summary, table)}
        facts = {"version": torch.__version__.split("+")[0], "arguments": " ".join(sys.argv[1:])}
        options.page.write_text(PAGE.format(**vars(options), **tables, **facts))
    return any(x.status in (WRONG, CRASH) for column in outcomes.values() for x in column.values())


if __name__ == "__main__":
    sys.exit(main())
