"""The models that are measured. Weights are random: they do not change the time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import timm
import torch
import torchvision
import transformers

Case = tuple[torch.nn.Module, torch.Tensor]

BACKENDS = {
    "docc": {"backend": "docc", "options": {"fallback": "error"}},
    "Inductor": {"options": {"freezing": True}},
}
"""The arguments of `torch.compile`."""


class _FirstResult(torch.nn.Module):
    """One tensor in and one out, which every peer can export."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return next(iter(self.model(x).values()))


class _UNet(torch.nn.Module):
    """Halves the image once for each width but the last."""

    def __init__(self, channels: int, width: int, *widths: int) -> None:
        super().__init__()
        nn = torch.nn

        def twice(first: int) -> torch.nn.Module:
            convolutions = (nn.Conv2d(n, width, 3, padding=1) for n in (first, width))
            layers = ((conv, nn.GroupNorm(8, width), nn.SiLU()) for conv in convolutions)
            return nn.Sequential(*(layer for three in layers for layer in three))

        self.down, self.inner = twice(channels), None
        if widths:
            widen = nn.ConvTranspose2d(widths[0], width, 2, stride=2)
            self.inner = nn.Sequential(nn.MaxPool2d(2), _UNet(width, *widths), widen)
            self.up = twice(2 * width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(x)
        return x if self.inner is None else self.up(torch.cat([x, self.inner(x)], 1))


def _vision(name: str, batch: int = 1) -> Case:
    return _settled(torchvision.models.get_model(name), batch)


def _timm(name: str) -> Case:
    return _settled(timm.create_model(name))


def _segmenter(name: str) -> Case:
    return _settled(_FirstResult(torchvision.models.get_model(name, weights_backbone=None)))


def _unet() -> Case:
    model = torch.nn.Sequential(_UNet(3, 32, 64, 128, 256), torch.nn.Conv2d(32, 2, 1))
    return model, torch.randn(1, 3, 128, 128)


def _settled(model: torch.nn.Module, batch: int = 1) -> Case:
    images = torch.randn(batch, 3, 224, 224)
    # Zero heads would hide errors, and untrained statistics let values fade to subnormal numbers.
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and not module.weight.any():
            module.reset_parameters()
        if isinstance(module, torch.nn.BatchNorm2d):
            module.reset_parameters()
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(2, 3, 224, 224))
    return model, images


def _transformer(kind: str, *shape: int, **settings: object) -> Case:
    """Its input has the shape, after a batch of 1."""
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **settings)
    model = transformers.AutoModel.from_config(config)
    is_text = model.main_input_name == "input_ids"
    x = torch.randint(30_000, (1, *shape)) if is_text else torch.randn(1, *shape)
    return _FirstResult(model.encoder if config.is_encoder_decoder else model), x


def text_encoder(tokens: int, **settings: int) -> Case:
    return _transformer("bert", tokens, **settings)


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

_TIMM = (
    *("regnety_008", "resnext26ts", "mobilenetv3_large_100", "ghostnet_100", "densenet121"),
    *("tf_efficientnetv2_b0", "repvgg_a0", "deit_tiny_patch16_224", "poolformer_s12"),
    *("swin_tiny_patch4_window7_224", "mobilevit_xs"),
)
OTHERS: dict[str, Callable[[], Case]] = {
    **{name: partial(_timm, name) for name in _TIMM},
    "squeezenet1_1": partial(_vision, "squeezenet1_1"),
    "lraspp": partial(_segmenter, "lraspp_mobilenet_v3_large"),
    "u-net": _unet,
    "segformer-b0": partial(_transformer, "segformer", 3, 256, 256),
    "whisper-tiny-encoder": partial(_transformer, "whisper", 80, 3000),
    "wav2vec2-4-layers": partial(_transformer, "wav2vec2", 16_000, num_hidden_layers=4),
    "distilgpt2": partial(_transformer, "gpt2", 64, n_layer=6),
    "t5-small-encoder": partial(_transformer, "t5", 128),
    "deberta-v2-small": partial(
        _transformer,
        "deberta-v2",
        64,
        vocab_size=30_000,
        hidden_size=384,
        num_attention_heads=6,
        num_hidden_layers=6,
        intermediate_size=1536,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
    ),
}
"""Beside the suite, to show that its gains are general."""


def load(name: str) -> Case:
    torch.manual_seed(0)
    model, example = (MODELS | OTHERS)[name]()
    return model.eval(), example


def language_model(dtype: torch.dtype) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """SmolLM2 with its real weights, so that tokens can be compared, and a prompt for it."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chat = [{"role": "user", "content": "Explain what a compiler does."}]
    prompt = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval(), dict(prompt)
