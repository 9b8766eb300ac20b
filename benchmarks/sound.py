"""LSTMs beside ONNX Runtime, and FFTs beside eager mode: python benchmarks/sound.py"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from peers import onnx_runtime
from timing import interleaved
from torch import nn

import docc.pytorch
from docc.runtime import GraphExecutor


class _Transform(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [self.function(x).abs() ** 2]


def _stft(x: torch.Tensor) -> torch.Tensor:
    return torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True)


CASES = {
    "LSTM of 10, 31 steps": (nn.LSTM(6, 10), (31, 1, 6)),
    "LSTM of 128, 100 steps": (nn.LSTM(128, 128), (100, 1, 128)),
    "LSTM of 512, 100 steps": (nn.LSTM(256, 512), (100, 1, 256)),
    "LSTM of 256, 100 steps, batch 16": (nn.LSTM(128, 256), (100, 16, 128)),
    "Two layers of 64 in both directions, 50 steps, batch 4": (
        nn.LSTM(40, 64, 2, bidirectional=True),
        (50, 4, 40),
    ),
    "STFT of 30 s": (_Transform(_stft), (1, 480_000)),
    "256 transforms of 1024": (_Transform(torch.fft.rfft), (256, 1024)),
}


def row(model: nn.Module, x: torch.Tensor, folder: Path) -> str:
    is_lstm, peer = isinstance(model, nn.LSTM), partial(model, x)
    shapes = ({0: torch.export.Dim("length", min=2, max=500)},) if is_lstm else None
    run = GraphExecutor(docc.pytorch.export(model, (x,), folder / "docc", dynamic_shapes=shapes))
    expected = model(x)[0]
    if (torch.from_numpy(run(x.numpy())[0]) - expected).abs().max() > 1e-4 * expected.abs().max():
        raise SystemExit("docc differs from eager mode")
    if is_lstm:
        torch.onnx.export(model, (x,), folder / "model.onnx", dynamo=False)
        peer = onnx_runtime(folder / "model.onnx", x)
    ours, theirs = interleaved({"docc": partial(run, x.numpy()), "peer": peer}, 3, 0.2).values()
    return f"{ours * 1e3:.3g} | {theirs * 1e3:.3g} | {theirs / ours:.2f}"


if __name__ == "__main__":
    print("| ms | docc | peer | peer / docc |\n| --- | --- | --- | --- |")
    for name, (model, shape) in CASES.items():
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            print(f"| {name} | {row(model.eval(), torch.randn(shape), Path(folder))} |", flush=True)
