"""Time generate() through torch.compile: python benchmarks/generate_compiled.py"""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
from models import BACKENDS, language_model
from timing import interleaved


def generator(backend: str, dtype: torch.dtype, tokens: int) -> Callable[[], torch.Tensor]:
    model, prompt = language_model(dtype)
    if backend in BACKENDS:
        model.forward = torch.compile(model.forward, **BACKENDS[backend])
    counts = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return lambda: model.generate(**prompt, **counts, do_sample=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-inductor", action="store_true", help="it takes minutes to compile")
    arguments = parser.parse_args()
    # The contenders share one forward function, and so one count of compilations.
    torch._dynamo.config.recompile_limit = 64
    cases = [(name, dtype) for name in ("docc", "eager") for dtype in ("float32", "bfloat16")]
    cases += [] if arguments.no_inductor else [("Inductor", "float32")]
    calls = {
        f"{name}, {dtype}": generator(name, getattr(torch, dtype), arguments.tokens)
        for name, dtype in cases
    }
    with torch.no_grad():
        texts = {name: call() for name, call in calls.items()}
        if not torch.equal(texts["docc, float32"], texts["eager, float32"]):
            raise SystemExit("docc and eager chose different tokens")
        times = interleaved(calls, arguments.rounds)
    print("| | tokens per second | against eager, float32 |\n| --- | --- | --- |")
    for name, seconds in times.items():
        ratio = times["eager, float32"] / seconds
        print(f"| {name} | {arguments.tokens / seconds:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
