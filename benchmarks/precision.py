"""Time and error of each precision, beside ONNX Runtime's int8: python benchmarks/precision.py

The models have their pretrained weights, since outliers decide the error. The peers run the file
that ONNX Runtime's quantiser writes: static and per channel for images, dynamic for text.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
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
from timing import interleaved

import docc.pytorch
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
    "bert-base": partial(_text, "google-bert/bert-base-uncased", 128),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    print(f"{cpuinfo.get_cpu_info()['brand_raw']}, {arguments.threads} threads\n")
    speedups = []
    for name in arguments.models or MODELS:
        model, samples = MODELS[name]()
        calibration, unseen = samples[::2], samples[1::2]
        with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
            folder, x = Path(temporary), unseen[0].numpy()
            expected = np.stack([model.eval()(x).numpy() for x in unseen])
            peers = _peers(model, calibration, folder, arguments.threads)
            ours = dict(_docc(model, calibration, folder, arguments.threads))
            runs = ours | peers
            times = interleaved({k: partial(run, x) for k, run in runs.items()}, arguments.rounds)
            errors = {way: _error(run, unseen, expected) for way, run in runs.items()}
            sizes = {way: (folder / way / "weights.safetensors").stat().st_size for way in ours}
        fastest = min(times[way] for way in peers if "int8" in way)
        speedups.append(fastest / times["int8"])
        cells = [f"{times[way] * 1e3:.3g}, {errors[way]:.2%}" for way in runs]
        cells += [f"{speedups[-1]:.2f}", f"{sizes['int8'] / sizes['float32']:.3f}"]
        if len(speedups) == 1:
            print("| ms, error |", " | ".join(runs), "| peer / int8 | int8's size |")
            print("| --- " * (len(runs) + 3) + "|")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"\ngeometric mean: {statistics.geometric_mean(speedups):.2f}")


def _docc(
    model: torch.nn.Module, samples: Samples, folder: Path, threads: int
) -> Iterator[tuple[str, Run]]:
    """Like the peers, int8 is calibrated for images and not for text."""
    program = torch.export.export(model, (samples[0],))
    calibration = samples if samples[0].is_floating_point() else None
    ways = {"float32": {}, "bf16": {"quantize": "bf16"}}
    ways["int8"] = {"quantize": "int8", "calibration": calibration}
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
    core = openvino.Core()

    def in_openvino(model: Path, **more: str) -> Run:
        settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", **more}
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda x: request.infer([x])[0]

    peers = {"ONNX Runtime int8": lambda x: session.run(None, {"x": x})[0]}
    peers["OpenVINO int8"] = in_openvino(file)
    if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        peers["OpenVINO bf16"] = in_openvino(exact, INFERENCE_PRECISION_HINT="bf16")
    return peers


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: Samples) -> None:
        self.feeds = ({"x": x.numpy()} for x in samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def _error(run: Run, samples: Sequence[torch.Tensor], expected: np.ndarray) -> float:
    got = np.stack([run(x.numpy()) for x in samples])
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


if __name__ == "__main__":
    main()
