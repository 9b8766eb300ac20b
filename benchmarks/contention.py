"""How much processes that share the same cores slow each other.

    python benchmarks/contention.py resnet18 minilm-l6

Each process runs the model in a loop on all cores. A fair share is a slowdown equal to the number
of processes. A turn's time is a mean, since the calls that wait longest are the point, and the
table has the medians over the rounds.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

_PAUSE = 0.3
"""Seconds for idle threads to stop spinning."""


def serve(name: str, pipe: Connection) -> None:
    """Run a contender, or a plain loop, until each time that the pipe gives."""
    import models
    import torch

    torch.set_grad_enabled(False)
    model, example = models.load(name)
    compiled = torch.compile(model, backend="docc")
    calls = {"docc": lambda: compiled(example), "eager": lambda: model(example), "loop": int}
    for call in calls.values():
        call()
    pipe.send(None)
    while order := pipe.recv():
        contender, end = order
        started, count = time.monotonic(), 0
        while time.monotonic() < end:
            calls[contender]()
            count += 1
        pipe.send((time.monotonic() - started) / count)


def together(pipes: list[Connection], contenders: list[str], seconds: float) -> float:
    """The mean seconds per call, of the processes that run the first contender."""
    time.sleep(_PAUSE)
    end = time.monotonic() + seconds
    for pipe, contender in zip(pipes, contenders, strict=False):
        pipe.send((contender, end))
    times = [(contender, pipe.recv()) for pipe, contender in zip(pipes, contenders, strict=False)]
    return statistics.harmonic_mean([t for contender, t in times if contender == contenders[0]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["resnet18", "mobilenet_v2", "minilm-l6"])
    parser.add_argument("--seconds", type=float, default=3, help="of each turn")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    print("| model | | alone, ms | beside a second copy | beside one busy thread |")
    print("| --- | --- | --- | --- | --- |")
    for name in arguments.models:
        pipes, ends = map(list, zip(context.Pipe(), context.Pipe(), strict=True))
        servers = [context.Process(target=serve, args=(name, end), daemon=True) for end in ends]
        for server, end in zip(servers, ends, strict=True):
            server.start()
            end.close()
        for pipe in pipes:
            pipe.recv()
        for contender in ("docc", "eager"):
            rounds = [
                [
                    together(pipes, [contender, *others], arguments.seconds)
                    for others in ([], [contender], ["loop"])
                ]
                for _ in range(arguments.rounds)
            ]
            alone = statistics.median(times[0] for times in rounds)
            ratios = (statistics.median(times[n] / times[0] for times in rounds) for n in (1, 2))
            slowdowns = " | ".join(f"{ratio:.1f}x" for ratio in ratios)
            print(f"| {name} | {contender} | {alone * 1e3:.1f} | {slowdowns} |", flush=True)
        for server, pipe in zip(servers, pipes, strict=True):
            pipe.send(None)
            server.join()


if __name__ == "__main__":
    main()
