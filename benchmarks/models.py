"""The models that are measured. Weights are random: they do not change the time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torchvision
import transformers

Case = tuple[torch.nn.Module, torch.Tensor]

BACKENDS = {
    "docc": {"backend": "docc", "options": {"fallback": "error"}},
    "Inductor": {"options": {"freezing": True}},
}
"""The arguments of `torch.compile`."""


class _Encoder(torch.nn.Module):
    """Tokens in and one tensor out, which every peer can export."""

    def __init__(self, **config: int) -> None:
        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(**config))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.bert(tokens).last_hidden_state


def _vision(name: str, batch: int = 1) -> Case:
    model = torchvision.models.get_model(name)
    images = torch.randn(batch, 3, 224, 224)
    # Zero heads would hide errors, and untrained statistics let values fade to subnormal numbers.
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and not module.weight.any():
            module.reset_parameters()
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(2, 3, 224, 224))
    return model, images


def text_encoder(tokens: int, **config: int) -> Case:
    return _Encoder(**config), torch.randint(30_000, (1, tokens))


MODELS: dict[str, Callable[[], Case]] = {
    "resnet18": partial(_vision, "resnet18"),
    "resnet18-batch8": partial(_vision, "resnet18", 8),
    "resnet50": partial(_vision, "resnet50"),
    "mobilenet_v2": partial(_vision, "mobilenet_v2"),
    "efficientnet_b0": partial(_vision, "efficientnet_b0"),
    "convnext_tiny": partial(_vision, "convnext_tiny"),
    "vit_b_16": partial(_vision, "vit_b_16"),
    "bert-base": partial(text_encoder, 128),
    "minilm-l6": partial(
        text_encoder, 32, hidden_size=384, num_hidden_layers=6, intermediate_size=1536
    ),
}


def load(name: str) -> Case:
    torch.manual_seed(0)
    model, example = MODELS[name]()
    return model.eval(), example


def language_model(dtype: torch.dtype) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """SmolLM2 with its real weights, so that tokens can be compared, and a prompt for it."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chat = [{"role": "user", "content": "Explain what a compiler does."}]
    prompt = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval(), dict(prompt)
