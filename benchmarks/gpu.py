"""Runs the GPU tests, then times docc beside eager mode and Inductor's reduce-overhead mode.

    python benchmarks/gpu.py

It runs from the checkout, and installs nothing. Tests and compilations share the cores. Timing
starts when they are over, one model at a time. The status is 0 if all tests and results are right.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import checkout
from timing import interleaved

CASES = [(name, batch) for name in ("resnet18", "resnet50", "bert-base") for batch in (1, 32)]
TESTS = [f"test_{name}" for name in ("maps", "products", "math", "driver", "exports", "torch")]
TESTS.append("on_device")
CONTENDERS = {
    "docc": {"backend": "docc", "options": {"fallback": "error"}},
    "Inductor": {"mode": "reduce-overhead"},
}
SECONDS_TO_PREPARE, SECONDS_TO_TIME = 350, 15
"""For all tests and compilations, and for each case. What takes longer is reported as failed."""


def measure(name: str, batch: int, dtype_name: str, parent: Connection) -> None:
    """In a process of its own. It sends the errors once it is ready, and the times when asked."""
    import models
    import torch

    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    model, example = models.load(name)
    example = example.expand(batch, *example.shape[1:]).contiguous()

    def placed(dtype: torch.dtype) -> tuple[torch.nn.Module, torch.Tensor]:
        x = example.to("cuda", dtype if example.is_floating_point() else example.dtype)
        return copy.deepcopy(model).to("cuda", dtype), x

    precise, x = placed(torch.float64)
    exact = precise(x)
    eager, x = placed(getattr(torch, dtype_name))
    functions = {key: torch.compile(eager, **settings) for key, settings in CONTENDERS.items()}
    functions["eager"] = eager

    def finished(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[], None]:
        def call() -> None:
            function(x)
            torch.cuda.synchronize()

        return call

    def error(function: Callable[[torch.Tensor], torch.Tensor]) -> float:
        # Later calls replay graphs, so they count too.
        gaps = torch.stack([(function(x) - exact).abs().max() for _ in range(5)])
        return (gaps.max() / exact.abs().max()).item()

    parent.send({key: error(function) for key, function in functions.items()})
    parent.recv()
    parent.send(interleaved({key: finished(f) for key, f in functions.items()}, 3, 0.25))


def answer(child: Connection, deadline: float) -> dict[str, float] | None:
    try:
        return child.recv() if child.poll(max(deadline - time.monotonic(), 0)) else None
    except EOFError:
        return None


def start_tests(target: str, logs: Path) -> dict[str, subprocess.Popen[bytes]]:
    commands = {
        name: ["-m", "pytest", "-q", "-p", "no:cacheprovider", f"tests/gpu/{name}.py"]
        for name in TESTS
    }
    docc = "import sys; from docc.cli import main; sys.exit(main())"
    commands["conformance"] = ["-c", docc, "check-target", target]
    settings = {"cwd": checkout.ROOT, "env": {**os.environ, "DOCC_TEST_GPU": target}}
    running = {}
    for name, command in commands.items():
        with (logs / name).open("w") as log:
            running[name] = subprocess.Popen(
                [sys.executable, *command], stdout=log, stderr=log, **settings
            )
    return running


def report_tests(running: dict[str, subprocess.Popen[bytes]], logs: Path, deadline: float) -> bool:
    for name, process in running.items():
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
        lines = (logs / name).read_text(errors="replace").splitlines()
        verdict = "FAILED" if process.wait() else "passed"
        print(f"{name}: {verdict}", *lines[-40 if process.returncode else -1 :], sep="\n    ")
    return not any(process.returncode for process in running.values())


def report_case(
    label: str, errors: dict[str, float] | None, times: dict[str, float] | None
) -> bool:
    if errors is None or times is None:
        print(f"| {label} | FAILED, or too slow to compile |")
        return False
    is_right = errors["docc"] <= max(5 * errors["eager"], 1e-4)
    cells = [f"{times[key] * 1e3:.3f}" for key in ("docc", "eager", "Inductor")]
    cells.append(f"{times['docc'] / min(times['eager'], times['Inductor']):.2f}")
    cells += [f"{errors['docc']:.0e}{'' if is_right else ' WRONG'}", f"{errors['eager']:.0e}"]
    print(f"| {label} | {' | '.join(cells)} |")
    return is_right


def run(dtype: str, folder: Path) -> bool:
    deadline = time.monotonic() + SECONDS_TO_PREPARE
    import torch

    from docc.errors import DoccError
    from docc.plugins import find_target

    try:
        target = find_target("rocm" if torch.version.hip else "cuda")
    except DoccError as error:
        sys.exit(str(error))
    if not torch.cuda.is_available():
        sys.exit(f"docc can build for {target.describe()}, but PyTorch finds no GPU.")
    print(f"{torch.cuda.get_device_name()}, {target.describe()}, torch {torch.__version__}\n")

    tests, children = start_tests(target.name, folder), []
    context = multiprocessing.get_context("spawn")
    for case in CASES:
        ours, theirs = context.Pipe()
        children.append((context.Process(target=measure, args=(*case, dtype, theirs)), ours))
        children[-1][0].start()
        theirs.close()
    try:
        verdicts = [report_tests(tests, folder, deadline)]
        errors = [answer(pipe, deadline) for _, pipe in children]
        for (process, _), error in zip(children, errors, strict=True):
            if error is None:
                process.kill()
        print(f"\n| ms, {dtype} | docc | eager | Inductor | docc / best | its error | eager's |")
        print("| --- " * 7 + "|")
        for (name, batch), (_, pipe), error in zip(CASES, children, errors, strict=True):
            if error is not None:
                pipe.send("go")
            times = error and answer(pipe, time.monotonic() + SECONDS_TO_TIME)
            verdicts.append(report_case(f"{name}, batch {batch}", error, times))
    finally:
        for process, _ in children:
            process.join(2)
            process.kill()
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    dtype = parser.parse_args().dtype
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="docc-gpu-") as folder:
        checkout.activate(Path(folder))
        os.environ["DOCC_CACHE_DIR"] = str(Path(folder, "cache"))
        # Each of the processes would start a compiler for every core.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
        sys.exit(0 if run(dtype, Path(folder)) else 1)


if __name__ == "__main__":
    main()
