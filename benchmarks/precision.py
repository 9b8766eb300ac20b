"""Time and error of each precision, beside ONNX Runtime's int8: python benchmarks/precision.py

The models have their pretrained weights, since outliers decide the error. The peers run the file
that ONNX Runtime's quantiser writes: static and per channel for images, dynamic for text.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import cpuinfo
import numpy as np
import onnxruntime
import openvino
import skimage.data
import timm
import torch
import transformers
from onnxruntime import quantization
from PIL import Image

import docc.pytorch
from docc.compiler.options import PRECISIONS
from docc.runtime import GraphExecutor

Samples = list[torch.Tensor]
Run = Callable[[np.ndarray], np.ndarray]

_PHOTOS = ["astronaut", "brick", "camera", "cat", "coffee", "grass", "hubble_deep_field", "rocket"]


class _Encoder(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens).last_hidden_state


def _vision(name: str) -> tuple[torch.nn.Module, Samples]:
    model = timm.create_model(name, pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photos = (Image.fromarray(getattr(skimage.data, photo)()) for photo in _PHOTOS)
    return model, [transform(photo.convert("RGB"))[None] for photo in photos]


def _text(name: str, length: int) -> tuple[torch.nn.Module, Samples]:
    from pydoc_data.topics import topics

    tokenize = partial(transformers.AutoTokenizer.from_pretrained(name), return_tensors="pt")
    pages = [page for _, page in sorted(topics.items()) if len(page) > 3000][: len(_PHOTOS)]
    return _Encoder(name), [
        tokenize(p, max_length=length, truncation=True).input_ids for p in pages
    ]


MODELS = {
    "resnet18": partial(_vision, "resnet18.a1_in1k"),
    "resnet50": partial(_vision, "resnet50.a1_in1k"),
    "mobilenet_v2": partial(_vision, "mobilenetv2_100.ra_in1k"),
    "minilm-l6": partial(_text, "sentence-transformers/all-MiniLM-L6-v2", 32),
    "bert-base": partial(_text, "bert-base-uncased", 128),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    print(f"{cpuinfo.get_cpu_info()['brand_raw']}, {arguments.threads} threads\n")
    # For one thread, the time on the processor leaves out the turns of other programs.
    clock = time.process_time if arguments.threads == 1 else time.perf_counter
    for number, name in enumerate(arguments.models or MODELS):
        model, samples = MODELS[name]()
        calibration, unseen = samples[::2], samples[1::2]
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            expected = np.stack([model.eval()(x).numpy() for x in unseen])
            peers = _peers(model, calibration, Path(folder), arguments.threads)
            runs = dict(_docc(model, calibration, Path(folder), arguments.threads)) | peers
            times = _fastest(runs, unseen[0].numpy(), arguments.rounds, clock)
            cells = [
                f"{times[key] * 1e3:.3g}, {_error(run, unseen, expected):.2%}"
                for key, run in runs.items()
            ]
        if number == 0:
            print("| ms, error |", " | ".join(runs), "|\n" + "| --- " * (len(runs) + 1) + "|")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _docc(
    model: torch.nn.Module, samples: Samples, folder: Path, threads: int
) -> Iterator[tuple[str, Run]]:
    program = torch.export.export(model, (samples[0],))
    ways = {"float32": {}, **{mode: {"quantize": mode} for mode in PRECISIONS}}
    ways["int8, calibrated"] = {"quantize": "int8", "calibration": samples}
    for name, options in ways.items():
        executor = GraphExecutor(docc.pytorch.export(program, None, folder / name, **options))
        executor.threads = threads
        yield name, lambda x, executor=executor: executor(x)[0]


def _peers(model: torch.nn.Module, samples: Samples, folder: Path, threads: int) -> dict[str, Run]:
    exact, file = folder / "float32.onnx", folder / "int8.onnx"
    torch.onnx.export(model, (samples[0],), exact, input_names=["x"], verbose=False)
    if samples[0].is_floating_point():
        types = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
        quantization.quantize_static(exact, file, _Reader(samples), **types)
    else:
        quantization.quantize_dynamic(exact, file)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(file, "CPU", settings).create_infer_request()
    return {
        "ONNX Runtime int8": lambda x: session.run(None, {"x": x})[0],
        "OpenVINO int8": lambda x: request.infer([x])[0],
    }


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: Samples) -> None:
        self.feeds = ({"x": x.numpy()} for x in samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def _fastest(
    runs: Mapping[str, Run], x: np.ndarray, rounds: int, clock: Callable[[], float]
) -> dict[str, float]:
    """The least seconds of each, in turns. The first call of a turn warms the caches."""
    times = dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):
        for name, run in runs.items():
            for _ in range(2):
                started = clock()
                run(x)
                times[name] = min(times[name], clock() - started)
    return times


def _error(run: Run, samples: Sequence[torch.Tensor], expected: np.ndarray) -> float:
    got = np.stack([run(x.numpy()) for x in samples])
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


if __name__ == "__main__":
    main()
