"""Time first calls, each in a new process, beside Inductor's: python benchmarks/first_call.py"""

from __future__ import annotations

import argparse
import multiprocessing
import os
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
    started = time.perf_counter()
    model.eval().forward = torch.compile(model.forward, **BACKENDS[backend])
    with torch.no_grad():
        if case == "smollm2":
            model.generate(**prompt, max_new_tokens=8, do_sample=False)
        else:
            model(x)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        default=["resnet18", "smollm2", "6-layers", "60-layers"],
        help="a model of compare.py, smollm2, or N-layers for a narrow BERT",
    )
    print("| seconds | docc, empty cache | full cache | Inductor, empty cache | full cache |")
    print("| --- " * 5 + "|")
    context = multiprocessing.get_context("spawn")
    for case in parser.parse_args().cases:
        cells = []
        with tempfile.TemporaryDirectory() as cache:
            for backend in ("docc", "docc", "Inductor", "Inductor"):
                with ProcessPoolExecutor(1, context) as process:
                    cells.append(f"{process.submit(first_call, case, backend, cache).result():.1f}")
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
