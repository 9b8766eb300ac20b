"""Time BERT-base with its length fixed and left open: python benchmarks/dynamic.py"""

from __future__ import annotations

from functools import partial

import torch
from models import BACKENDS, load
from timing import interleaved


def main() -> None:
    model, tokens = load("bert-base")
    # Dynamo would hand either of two wrappers of one function the other's graph.
    static = torch.compile(lambda x: model(x), dynamic=False, **BACKENDS["docc"])
    dynamic = torch.compile(lambda x: model(x), dynamic=True, **BACKENDS["docc"])
    print("| tokens | static, ms | dynamic, ms | dynamic / static |\n| --- | --- | --- | --- |")
    with torch.no_grad():
        for length in (128, 77, 20):
            x = tokens[:, :length].clone()
            torch.testing.assert_close(dynamic(x), static(x), rtol=1e-4, atol=1e-4)
            calls = {"static": partial(static, x), "dynamic": partial(dynamic, x)}
            fixed, free = interleaved(calls, rounds=9).values()
            print(f"| {length} | {fixed * 1e3:.1f} | {free * 1e3:.1f} | {free / fixed:.2f} |")


if __name__ == "__main__":
    main()
