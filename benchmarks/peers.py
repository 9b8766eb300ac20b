"""Each way to run a model, set up as its makers advise for float32 latency."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import openvino
import torch
from models import BACKENDS

from docc.pytorch import export
from docc.runtime import GraphExecutor

Call = Callable[[], object]


def contenders(model: torch.nn.Module, x: torch.Tensor, with_inductor: bool) -> dict[str, Call]:
    """docc and then its peers, each ready to run. Call this under `torch.no_grad()`."""
    torch.compiler.reset()
    docc = torch.compile(model, dynamic=False, **BACKENDS["docc"])
    expected = model(x)
    error = float((docc(x) - expected).abs().max() / expected.abs().max())
    if not error < 1e-4:
        raise SystemExit(f"docc differs from eager by {error:.1e} of the largest output")
    inductor = torch.compile(model, dynamic=False, **BACKENDS["Inductor"])
    if with_inductor:
        inductor(x)
    with tempfile.TemporaryDirectory() as folder:
        exported, array = GraphExecutor(export(model, (x,), Path(folder, "docc"))), x.numpy()
        exported.threads = torch.get_num_threads()
        file = Path(folder, "model.onnx")
        # The exporter keeps NumPy arrays on the weights, so docc would hash those on each call.
        torch.onnx.export(copy.deepcopy(model), (x,), file, verbose=False)
        return {
            "docc": lambda: docc(x),
            "docc, exported": lambda: exported(array),
            "eager": lambda: model(x),
            **({"Inductor": lambda: inductor(x)} if with_inductor else {}),
            "ONNX Runtime": onnx_runtime(file, x),
            "OpenVINO": _openvino(file, x),
        }


def onnx_runtime(file: Path, x: torch.Tensor) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    inputs = {session.get_inputs()[0].name: x.numpy()}
    return lambda: session.run(None, inputs)


def _openvino(file: Path, x: torch.Tensor) -> Call:
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # It would take bfloat16 where the CPU has it.
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = openvino.Core().compile_model(file, "CPU", settings).create_infer_request()
    inputs = [x.numpy()]
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)
