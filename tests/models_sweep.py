"""Exports the models of torchvision, timm and transformers, and compares them with eager mode.

    python tests/models_sweep.py results.jsonl                   every model that has no result yet
    python tests/models_sweep.py results.jsonl 'timm/*' '*/t5'   some of them
    python tests/models_sweep.py results.jsonl --again           also those that did not agree

docs/models.md has the method and the results.
"""

import argparse
import copy
import fnmatch
import gc
import json
import multiprocessing
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import model_zoo
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map_only

import docc.pytorch
from docc.runtime import GraphExecutor

TOLERANCE = 1e-4
RANGES = {"batch": Dim.DYNAMIC, "length": Dim.DYNAMIC(min=8)}
EXAMPLE = {"batch": 2, "length": 19}
OTHERS = {"batch": 3, "length": 27}, {"batch": 1, "length": 14}


class UntracedError(Exception):
    """torch.export does not take the model."""


class WrongError(Exception):
    """The export runs, and differs from the model."""


def tensors(results):
    return [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]


def distance(results, exact):
    """The largest error, relative to the largest element of its output."""
    if [x.shape for x in results] != [x.shape for x in exact]:
        return float("inf")
    pairs = [(a.double(), b.double()) for a, b in zip(results, exact, strict=True) if b.numel()]
    errors = [(a - b).abs().max() / b.abs().max().clamp(min=1e-30) for a, b in pairs]
    return torch.stack(errors).max().item()


def in_float64(model, inputs):
    wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs)
    return tensors(copy.deepcopy(model).double()(**wide))


def compare(results, model, inputs):
    """A deep model magnifies any rounding, so a larger error is judged beside eager mode's own."""
    eager = tensors(model(**inputs))
    assert any(x.double().std() > 1e-3 * x.abs().max() for x in eager), "the outputs are constant"
    if (error := distance(results, eager)) <= TOLERANCE:
        return error
    exact = in_float64(model, inputs)
    error, own = distance(results, exact), distance(eager, exact)
    verdict = f"{error:.1e} from float64, where eager mode is {own:.1e} from it"
    assert own < 100 * TOLERANCE, f"rounding hides the result: {verdict}"
    if not error <= max(TOLERANCE, 2 * own):
        raise WrongError(verdict)
    return error


def torch_export_takes(model, example, shapes):
    try:
        torch.export.export(model, (), example, dynamic_shapes=shapes)
    except Exception:
        return False
    return True


def export(case, folder):
    """Gives the axes that vary, which are as many as torch.export takes."""
    example = case.inputs(**EXAMPLE)
    for count in range(len(case.axes), -1, -1):
        varying = {n: RANGES[axis] for n, axis in enumerate(case.axes[:count])}
        shapes = dict.fromkeys(example, varying) if count else None
        try:
            docc.pytorch.export(case.model, example, folder, dynamic_shapes=shapes)
        except Exception as error:
            if torch_export_takes(case.model, example, shapes):
                raise
            refusal = error
        else:
            return case.axes[:count]
    raise UntracedError(refusal)


@torch.no_grad()
def check(name):
    case, errors = model_zoo.build(name), []
    with tempfile.TemporaryDirectory() as folder:
        axes = export(case, folder)
        run = GraphExecutor(folder)
        for other in OTHERS:
            inputs = case.inputs(**EXAMPLE | {axis: other[axis] for axis in axes})
            results = [torch.as_tensor(x) for x in run(*tree_leaves(inputs))]
            errors.append(compare(results, case.model, inputs))
    return {"status": "agrees", "axes": axes, "error": max(errors)}


def result_of(name):
    try:
        return check(name)
    except Exception as error:
        traceback.print_exc()
        status = {WrongError: "wrong", UntracedError: "untraced"}.get(type(error), "fails")
        return {"status": status, "cause": f"{type(error).__name__}: {error}"[:600]}


def in_a_process(name, seconds):
    """A fork has everything imported, and its crash ends no more than itself."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(result_of(name)))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(seconds) else {"status": "timeout"}
    except EOFError:
        return {"status": "crashed"}
    finally:
        process.kill()
        process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="a file that gets a line for each model")
    parser.add_argument("patterns", nargs="*", default=["*"], help="of names, in the order to run")
    parser.add_argument("--again", action="store_true", help="repeat those that did not agree")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each model")
    arguments = parser.parse_args()
    matches = (fnmatch.filter(model_zoo.MODELS, pattern) for pattern in arguments.patterns)
    if not (names := [*dict.fromkeys(name for match in matches for name in match)]):
        parser.error(f"no model has such a name. They are: {' '.join(model_zoo.MODELS)}")
    arguments.results.touch()
    results = {x["name"]: x for x in map(json.loads, arguments.results.read_text().splitlines())}
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Tracing takes most of the time. It is quicker without source lines, warm, and with rare GC.
    torch.fx.config.do_not_emit_stack_traces = True
    check("transformers/bert")
    gc.freeze()
    gc.set_threshold(100_000)
    for name in names:
        if name not in results or (arguments.again and results[name]["status"] != "agrees"):
            start = time.monotonic()
            result = {"name": name, **in_a_process(name, arguments.timeout)}
            results[name] = result | {"seconds": round(time.monotonic() - start)}
            with arguments.results.open("a") as file:
                print(json.dumps(results[name]), file=file)
            print(*results[name].values(), flush=True)
    counts = Counter((name.split("/")[0], results[name]["status"]) for name in names)
    for (library, status), count in sorted(counts.items()):
        print(f"{library:14}{status:10}{count}")
    sys.exit(any(status not in ("agrees", "untraced") for _, status in counts))


if __name__ == "__main__":
    main()
