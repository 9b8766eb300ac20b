"""What benchmarks/gpu.py measures: each way of running docc on a GPU, and its rivals."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import models
import torch
import transformers

import docc.pytorch
from docc.runtime import GraphExecutor

Calls = dict[str, Callable[[], torch.Tensor]]

CHECKED_CALLS = 5
"""Later calls replay graphs, so they count too."""
_TARGET = "rocm" if torch.version.hip else "cuda"
_SMOLLM2 = {
    **{"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152},
}
_TINY = {
    **{"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 50},
}


@dataclass(frozen=True)
class Setting:
    dtype: torch.dtype
    is_dry: bool
    """PyTorch's kernels do nothing on the stand-in, so the rivals then run on the CPU."""

    @property
    def device_of_rivals(self) -> str:
        return "cpu" if self.is_dry else "cuda"


def inference(
    setting: Setting, name: str, way: str, batch: int, quantize: str | None
) -> tuple[torch.Tensor, Calls]:
    """The exact result, and a call for each contender. "CPU" shows what quantising costs."""
    model, example = _tiny_network() if setting.is_dry else models.load(name)
    exact = copy.deepcopy(model).double()(_converted(example, torch.float64))
    model = model.to(setting.dtype)
    x = _converted(example, setting.dtype).expand(batch, *example.shape[1:]).contiguous()

    def placed(device: str, wrap: Callable[[Any], Any]) -> Callable[[], torch.Tensor]:
        return partial(wrap(copy.deepcopy(model).to(device)), x.to(device))

    options = {"fallback": "error", "quantize": quantize}
    with_docc = partial(torch.compile, backend="docc", options=options)
    calls = {"eager": placed(setting.device_of_rivals, lambda model: model)}
    if way == "exported":
        run = GraphExecutor(docc.pytorch.export(model, (x,), _folder(), [_TARGET]), _TARGET)
        run.set_output_type("torch")
        calls["docc"] = partial(lambda x: run(x)[0], x.cuda())
    elif way == "captured":
        calls["docc"] = _captured(placed("cuda", with_docc))
    else:
        calls["docc"] = placed("cuda", with_docc)
    if quantize:
        calls["CPU"] = placed("cpu", with_docc)
    elif way == "compiled" and not setting.is_dry:
        calls["Inductor"] = placed("cuda", partial(torch.compile, mode="reduce-overhead"))
    return exact, calls


def decoding(setting: Setting, quantize: str | None) -> tuple[torch.Tensor, Calls]:
    """As `inference`. Each call appends a token to a prompt, and brings logits to the host."""
    shapes, prompt, longest = (_TINY, 6, 16) if setting.is_dry else (_SMOLLM2, 192, 704)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**shapes, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config).eval().to(setting.dtype)
    ids = torch.randint(config.vocab_size, (1, longest))
    exact = copy.deepcopy(model).double()(ids[:, : prompt + CHECKED_CALLS]).logits[0, prompt:]
    targets = [_TARGET, "openmp"] if quantize else [_TARGET]
    folder = docc.pytorch.export_generator(
        model, _folder(), longest, quantize=quantize, targets=targets
    )

    def with_docc(device: str) -> Iterator[torch.Tensor]:
        session = GraphExecutor(folder, device).session()
        while True:
            session.reset()
            session(ids[:, :prompt].numpy())
            for token in ids[:, prompt:].numpy().T:
                yield torch.from_numpy(session(token[None])[0][0])

    def eagerly(device: str) -> Iterator[torch.Tensor]:
        placed, tokens = copy.deepcopy(model).to(device), ids.to(device)
        keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
        while True:
            cache = {keyword: transformers.DynamicCache()}
            placed(tokens[:, :prompt], **cache)
            for token in tokens[:, prompt:].split(1, 1):
                yield placed(token, **cache).logits[0, 0].cpu()

    streams = {"docc": with_docc(_TARGET), "eager": eagerly(setting.device_of_rivals)}
    streams |= {"CPU": with_docc("cpu")} if quantize else {}
    return exact, {key: partial(next, stream) for key, stream in streams.items()}


def _captured(call: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()

    def replay(_holding_the_weights: object = call) -> torch.Tensor:
        graph.replay()
        return result

    return replay


def _tiny_network() -> models.Case:
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(16, 5)
    return torch.nn.Sequential(*layers).eval(), torch.randn(1, 3, 4, 4)


def _converted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype) if x.is_floating_point() else x


def _folder() -> Path:
    """Within the temporary folder of gpu.py, which removes it."""
    return Path(tempfile.mkdtemp())
