"""An exported language model beside llama.cpp: python benchmarks/generate.py FOLDER

FOLDER keeps the exports and the GGUF files, so that a second run only measures.
"""

from __future__ import annotations

import argparse
import functools
import pydoc_data.topics
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import llamacpp
import numpy as np
import torch
import transformers
from timing import PAUSE

import docc.pytorch
from docc.plugins import find_target
from docc.report.machine import WORKING_SETS, Machine
from docc.runtime import GraphExecutor
from docc.runtime.manifest import WEIGHTS

PRECISIONS = {"float32": "F32", "int8": "Q8_0", "int4": "Q4_0"}
"""Each of docc's, and its peer in llama.cpp."""
MAX_LENGTH, PROMPT, CONTEXT, STEPS, COMPARED = 2560, 192, 2000, 64, 256
"""In tokens."""
COLUMNS = {
    "decoding": "decoding, tokens/s (share of bandwidth)",
    "context": f"decoding at {CONTEXT:,} tokens",
    "prompt": f"{PROMPT}-token prompt, tokens/s",
    "divergence": "KL from eager",
}


class Session(Protocol):
    def feed(self, ids: np.ndarray) -> np.ndarray:
        """Appends tokens, and gives the logits of the next."""

    def reset(self) -> None: ...


class DoccSession:
    def __init__(self, folder: Path, threads: int) -> None:
        executor = GraphExecutor(folder, "cpu")
        executor.threads = threads
        self._session = executor.session()
        self.reset = self._session.reset

    def feed(self, ids: np.ndarray) -> np.ndarray:
        return self._session(ids[None])[0][0]


class Files:
    """What is made of the model. Each file is made when it is first needed, and then kept."""

    def __init__(self, name: str, folder: Path, export_again: bool) -> None:
        self._name, self._export_again = name, export_again
        self._folder = folder / Path(name).name
        self._folder.mkdir(parents=True, exist_ok=True)

    @functools.cached_property
    def _model(self) -> transformers.PreTrainedModel:
        return transformers.AutoModelForCausalLM.from_pretrained(self._name, dtype=torch.float32)

    def _kept(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (path := self._folder / name).exists():
            make(draft := path.with_stem("draft"))
            draft.rename(path)
        return path

    def export(self, precision: str) -> Path:
        path, started = self._folder / f"docc-{precision}", time.perf_counter()
        if self._export_again or not path.exists():
            quantize = None if precision == "float32" else precision
            docc.pytorch.export_generator(self._model, path, MAX_LENGTH, quantize=quantize)
            print(f"Exported in {precision} in {time.perf_counter() - started:.0f} s.")
        return path

    def gguf(self, kind: str) -> Path:
        whole = self._kept("F32.gguf", lambda path: llamacpp.write_gguf(self._model, path))
        return self._kept(f"{kind}.gguf", lambda path: llamacpp.quantize(whole, path, kind))

    def reference(self) -> Mapping[str, np.ndarray]:
        """English text as tokens, with eager's logits for it and generate()'s continuation."""

        @torch.no_grad()
        def make(path: Path) -> None:
            # From Python's language reference, which every interpreter has.
            parts = (pydoc_data.topics.topics[x] for x in ("objects", "execmodel", "types"))
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._name)
            text = " ".join(" ".join(parts).split()[:MAX_LENGTH])
            ids = tokenizer(text, return_tensors="pt").input_ids
            counts = {"max_new_tokens": STEPS, "eos_token_id": None, "repetition_penalty": 1}
            greedy = self._model.generate(ids[:, :PROMPT], do_sample=False, **counts)
            logits = self._model(ids[:, :COMPARED]).logits
            np.savez(path, ids=ids[0], logits=logits[0], greedy=greedy[0, PROMPT:])

        return dict(np.load(self._kept("eager.npz", make)))


def greedy(session: Session, prompt: np.ndarray) -> list[int]:
    session.reset()
    tokens = [session.feed(prompt).argmax()]
    while len(tokens) < STEPS:
        tokens.append(session.feed(np.array(tokens[-1:])).argmax())
    return tokens


def divergence(session: Session, ids: np.ndarray, expected: np.ndarray) -> float:
    """The mean KL divergence from eager, over tokens that are fed one by one."""
    session.reset()
    logits = np.array([session.feed(ids[n : n + 1]).copy() for n in range(len(expected))])
    ours, theirs = (torch.from_numpy(x).double().log_softmax(1) for x in (logits, expected))
    return float((theirs.exp() * (theirs - ours)).sum(1).mean())


def rates(
    sessions: Mapping[str, Session], pieces: list[np.ndarray], rounds: int, resets: bool
) -> list[float]:
    """The median tokens per second. The sessions take turns, so that all meet the same machine."""
    samples: dict[str, list[float]] = {name: [] for name in sessions}
    for _ in range(rounds):
        for name, session in sessions.items():
            time.sleep(PAUSE)
            if resets:
                session.reset()
            started = time.perf_counter()
            for piece in pieces:
                session.feed(piece)
            samples[name].append(sum(map(len, pieces)) / (time.perf_counter() - started))
    return list(map(statistics.median, samples.values()))


def measure(
    what: str, sessions: Mapping[str, Session], reference: Mapping[str, np.ndarray], rounds: int
) -> list[float]:
    ids = reference["ids"]
    steps = np.split(ids[:STEPS], STEPS)
    if what == "divergence":
        return [divergence(x, ids, reference["logits"]) for x in sessions.values()]
    if what == "context":
        # Each round goes on from the last, so the steps lie on both sides of the context.
        rates(sessions, [ids[: CONTEXT - STEPS // 2]], 1, resets=True)
        return rates(sessions, steps[: -(-STEPS // rounds)], rounds, resets=False)
    return rates(sessions, steps if what == "decoding" else [ids[:PROMPT]], rounds, resets=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=[*PRECISIONS])
    parser.add_argument("--measure", nargs="+", choices=COLUMNS, default=[*COLUMNS])
    parser.add_argument("--rounds", type=int, default=5, help="0 only makes the files")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--export-again", action="store_true", help="after a change to docc")
    arguments = parser.parse_args()
    files = Files(arguments.model, arguments.folder, arguments.export_again)
    paths = {x: (files.export(x), files.gguf(PRECISIONS[x])) for x in arguments.precisions}
    reference, threads = files.reference(), arguments.threads
    # Memory is shared with whatever else runs on the host, so one measurement may be far too low.
    machines = (Machine(find_target("openmp"), "fast", threads) for _ in range(5))
    bandwidth = max(machine.bandwidth(WORKING_SETS[-1]) for machine in machines)
    if not arguments.rounds:
        return

    print(f"{arguments.model}, {threads} threads, {bandwidth / 1e9:.1f} GB/s from memory\n")
    print("| |", *(f"{COLUMNS[what]} |" for what in arguments.measure), "weights, MB |")
    print("| --- " * (len(arguments.measure) + 2) + "|")
    for precision, (export, gguf) in paths.items():
        ours, theirs = f"docc, {precision}", f"llama.cpp, {PRECISIONS[precision]}"
        sessions: dict[str, Session] = {
            ours: DoccSession(export, threads),
            theirs: llamacpp.Session(gguf, MAX_LENGTH, threads),
        }
        prompt, expected = reference["ids"][:PROMPT], reference["greedy"].tolist()
        if precision == "float32" and greedy(sessions[ours], prompt) != expected:
            raise SystemExit("docc and generate() chose different tokens")
        found = {x: measure(x, sessions, reference, arguments.rounds) for x in arguments.measure}
        for side, (name, file) in enumerate({ours: export / WEIGHTS, theirs: gguf}.items()):
            size, cells = file.stat().st_size, []
            for what, pair in found.items():
                cell = f"{pair[side]:.3g}" if what == "divergence" else f"{pair[side]:.0f}"
                share = f" ({pair[side] * size / bandwidth:.0%})" if what == "decoding" else ""
                cells.append(f"{cell}{share} |")
            print(f"| {name} |", *cells, f"{size / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
