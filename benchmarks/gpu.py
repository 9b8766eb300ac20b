"""Runs the GPU tests, then times docc beside eager mode and Inductor's reduce-overhead mode.

    python benchmarks/gpu.py [--dry-run]

It runs from the checkout, and installs nothing. Tests and compilations share the cores. Timing
starts when they are over, one model at a time. The status is 0 if all tests and results are right.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import files
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import checkout
from timing import interleaved


class Case(NamedTuple):
    model: str
    way: str = "compiled"
    batch: int = 1
    quantize: str | None = None

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.model, self.way, f"batch {self.batch}", self.quantize)))


CASES = [
    *(Case(name, batch=n) for name in ("resnet18", "resnet50", "bert-base") for n in (1, 32)),
    Case("resnet18", "exported"),
    Case("resnet18", "captured"),
    Case("bert-base", quantize="int8"),
    *(Case("smollm2", "decoding", quantize=quantize) for quantize in (None, "int8", "int4")),
]
TESTS = ["maps", "products", "decoding", "math", "driver", "exports", "generation", "torch"]
TESTS = [*(f"test_{name}" for name in TESTS), "on_device"]
SECONDS_TO_PREPARE, SECONDS_TO_TIME = 350, 9
"""For all tests and compilations, and for each case. What takes longer is reported as failed."""


def measure(case: Case, dtype: str, is_dry: bool, parent: Connection) -> None:
    """In a process of its own. It sends the errors once it is ready, and the times when asked."""
    import gpu_cases
    import torch

    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    if is_dry:  # Eager mode then runs on the CPU, which has no TF32.
        torch.backends.cudnn.allow_tf32 = False
    if case.way == "decoding":
        exact, calls = gpu_cases.decoding(gpu_cases.Setting(torch.bfloat16, is_dry), case.quantize)
    else:
        exact, calls = gpu_cases.inference(gpu_cases.Setting(getattr(torch, dtype), is_dry), *case)

    def finished(call: Callable[[], object]) -> Callable[[], object]:
        return lambda: (call(), torch.cuda.synchronize())

    def error(call: Callable[[], torch.Tensor]) -> float:
        results = torch.stack([call().cpu() for _ in range(gpu_cases.CHECKED_CALLS)])
        return ((results - exact).abs().max() / exact.abs().max()).item()

    parent.send({key: error(call) for key, call in calls.items()})
    parent.recv()
    timed = {key: finished(call) for key, call in calls.items() if key != "CPU"}
    parent.send(interleaved(timed, 1 if is_dry else 3, 0.25))


def runtime_headers() -> list[Path]:
    """The folders for a stand-in of libcudart, whose header includes one that Triton has too."""

    def folder_of(package: str, header: str) -> Path:
        (found,) = (x for x in files(package) if x.as_posix().endswith(f"include/{header}"))
        return Path(found.locate()).parents[header.count("/")]

    own = folder_of("nvidia-cuda-runtime", "cuda_runtime_api.h")
    return [own, folder_of("triton", "crt/host_defines.h")]


def answer(child: Connection, deadline: float) -> dict[str, float] | None:
    try:
        return child.recv() if child.poll(max(deadline - time.monotonic(), 0)) else None
    except EOFError:
        return None


def start_tests(target: str, logs: Path, is_dry: bool) -> dict[str, subprocess.Popen[bytes]]:
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
    paths = {name: f"tests/gpu/{name}.py" for name in TESTS}
    commands = {name: [*pytest, path] for name, path in paths.items()}
    docc = "import sys; from docc.cli import main; sys.exit(main())"
    commands["conformance"] = ["-c", docc, "check-target", target]
    if is_dry:
        commands = {"finding the tests": [*pytest, "--collect-only", *paths.values()]}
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
    case: Case, errors: dict[str, float] | None, times: dict[str, float] | None
) -> bool:
    if errors is None or times is None:
        print(f"| {case} | FAILED, or too slow to compile |")
        return False
    usual = max(errors["eager"], errors.get("CPU", 0))
    is_right = errors["docc"] <= max(5 * errors["eager"], 1.5 * usual, 1e-4)
    cells = [f"{times[x] * 1e3:.3f}" if x in times else "" for x in ("docc", "eager", "Inductor")]
    cells.append(f"{times['docc'] / min(times[x] for x in times if x != 'docc'):.2f}")
    cells += [f"{errors['docc']:.0e}{'' if is_right else ' WRONG'}", f"{usual:.0e}"]
    print(f"| {case} | {' | '.join(cells)} |")
    return is_right


def use_stand_in() -> str:
    """For the processes that are started from now on. Gives the name of its target."""
    from docc.plugins import find_target
    from docc.testing.gpu import StandIn

    os.environ.update(StandIn(find_target("cuda:sm_90"), runtime_headers()).environment)
    print("A dry run, with tiny models on the stand-in. Its times mean nothing.\n")
    return "cuda"


def use_gpu() -> str:
    """Gives the name of its target."""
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
    return target.name


def run(dtype: str, folder: Path, is_dry: bool) -> bool:
    deadline = time.monotonic() + SECONDS_TO_PREPARE
    tests, children = start_tests(use_stand_in() if is_dry else use_gpu(), folder, is_dry), []
    cases = [*dict.fromkeys(x._replace(model="tiny", batch=1) for x in CASES)] if is_dry else CASES
    context = multiprocessing.get_context("spawn")
    for case in cases:
        ours, theirs = context.Pipe()
        children.append((context.Process(target=measure, args=(case, dtype, is_dry, theirs)), ours))
        children[-1][0].start()
        theirs.close()
    try:
        verdicts = [report_tests(tests, folder, deadline)]
        errors = [answer(pipe, deadline) for _, pipe in children]
        for (process, _), error in zip(children, errors, strict=True):
            if error is None:
                process.kill()
        print(f"\n| ms, {dtype} | docc | eager | Inductor | docc / best | its error | usual |")
        print("| --- " * 7 + "|")
        for case, (_, pipe), error in zip(cases, children, errors, strict=True):
            if error is not None:
                pipe.send("go")
            times = error and answer(pipe, time.monotonic() + SECONDS_TO_TIME)
            verdicts.append(report_case(case, error, times))
    finally:
        deadline = time.monotonic() + 2
        for process, _ in children:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--dry-run", action="store_true", help="try this command without a GPU")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="docc-gpu-") as folder:
        checkout.activate(Path(folder))
        os.environ.update(DOCC_CACHE_DIR=str(Path(folder, "cache")), TMPDIR=folder)
        # Each of the processes would start a compiler for every core.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
        sys.exit(0 if run(arguments.dtype, Path(folder), arguments.dry_run) else 1)


if __name__ == "__main__":
    main()
