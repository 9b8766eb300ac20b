"""Time first calls, each in a new process: python benchmarks/first_call.py

`backend="eager"` compiles nothing, so its time is Dynamo's. A backend's own share is what it adds
to that, and is given as a multiple of it.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from models import BACKENDS, language_model, load, text_encoder


def first_call(case: str, backend: str, cache: str) -> float:
    """From `torch.compile` to the first result. Importing torch and the model is left out."""
    os.environ.update(DOCC_CACHE_DIR=f"{cache}/docc", TORCHINDUCTOR_CACHE_DIR=f"{cache}/inductor")
    if case == "smollm2":
        model, prompt = language_model(torch.float32)
    elif case.endswith("-layers"):
        layers = int(case.removesuffix("-layers"))
        model, x = text_encoder(
            32, hidden_size=192, intermediate_size=768, num_hidden_layers=layers
        )
    else:
        model, x = load(case)
    arguments = {"backend": "eager"} if backend == "eager" else BACKENDS[backend]
    started = time.perf_counter()
    model.eval().forward = torch.compile(model.forward, **arguments)
    with torch.no_grad():
        if case == "smollm2":
            model.generate(**prompt, max_new_tokens=8, do_sample=False)
        else:
            model(x)
    return time.perf_counter() - started


def one_round(case: str, backends: list[str]) -> list[float]:
    """Eager's seconds, and then each backend's with an empty cache and with a full one."""
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for backend in ["eager", *(name for name in backends for _ in ("cold", "warm"))]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds.append(process.submit(first_call, case, backend, cache).result())
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        default=["resnet18", "smollm2"],
        help="a model of compare.py, smollm2, or N-layers for a narrow BERT",
    )
    parser.add_argument("--rounds", type=int, default=1, help="of which the median is taken")
    parser.add_argument("--inductor", action="store_true", help="it takes minutes")
    options = parser.parse_args()
    backends = ["docc", "Inductor"] if options.inductor else ["docc"]
    print("| model | backend | eager, s | cold, s | warm, s | own share, cold | own share, warm |")
    print("| --- " * 7 + "|")
    for case in options.cases:
        rounds = [one_round(case, backends) for _ in range(options.rounds)]
        eager, *others = map(statistics.median, zip(*rounds, strict=True))
        for backend, cold, warm in zip(backends, others[::2], others[1::2], strict=True):
            figures = eager, cold, warm, cold / eager - 1, warm / eager - 1
            print(f"| {case} | {backend} | {' | '.join(f'{x:.2f}' for x in figures)} |", flush=True)


if __name__ == "__main__":
    main()
