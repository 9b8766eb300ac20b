"""Whole models against eager, with no fallback. They are cut down in depth and width."""

import pytest
import torch
import torchvision.models as vision
import transformers
from torch import nn
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.efficientnet import MBConvConfig
from torchvision.models.mobilenetv3 import InvertedResidualConfig

from docc.pytorch import refresh_weights
from docc.pytorch.run import weights
from docc.runtime.launcher import Launcher

TEXT = {"vocab_size": 200, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}


@pytest.fixture(autouse=True)
def _fresh_inference_state(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    refresh_weights()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def realistic(model, *args, **kwargs):
    """Initial weights hide faults: heads and biases are zero, and norms do nothing."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "layer_scale" not in name:
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        elif name.endswith("bias"):
            parameter.normal_(0, 0.2)
        else:
            parameter.uniform_(0.5, 1.5)
    model.eval()
    # With a momentum of one, a batch norm takes over the statistics of the data that it sees.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
            layer.train().momentum = 1.0
    model(*args, **kwargs)
    return model.eval()


def compiled(function, dynamic=None):
    graphs = []
    options = {"fallback": "error", "on_compile": graphs.append}
    return torch.compile(function, backend="docc", dynamic=dynamic, options=options), graphs


def assert_agrees(actual, expected):
    actual, expected = (x if isinstance(x, torch.Tensor) else x[0] for x in (actual, expected))
    assert expected.std() > 0.01
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max())


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()

        def block(inputs, outputs):
            layers = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
            return nn.Sequential(*layers)

        self.down = nn.ModuleList([block(3, width), block(width, 2 * width)])
        self.bottom = block(2 * width, 4 * width)
        self.enlarge = nn.ModuleList(
            [
                nn.ConvTranspose2d(4 * width, 2 * width, 2, 2),
                nn.UpsamplingBilinear2d(scale_factor=2),
            ]
        )
        self.up = nn.ModuleList([block(4 * width, 2 * width), block(3 * width, width)])
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x):
        skipped = []
        for block in self.down:
            skipped.append(block(x))
            x = nn.functional.max_pool2d(skipped[-1], 2)
        x = self.bottom(x)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skipped.pop(), enlarge(x)], 1))
        return self.head(x)


def segformer():
    stages = {"depths": [1, 1], "sr_ratios": [4, 1], "hidden_sizes": [16, 32], "strides": [4, 2]}
    stages |= {"patch_sizes": [7, 3], "num_attention_heads": [1, 2], "mlp_ratios": [4, 4]}
    config = transformers.SegformerConfig(num_encoder_blocks=2, decoder_hidden_size=32, **stages)
    return transformers.SegformerForSemanticSegmentation(config)


VISION = {
    "resnet50": lambda: vision.ResNet(vision.resnet.Bottleneck, [2, 1, 1, 1], width_per_group=16),
    "mobilenet_v2": lambda: vision.MobileNetV2(
        inverted_residual_setting=[[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2]]
    ),
    "mobilenet_v3": lambda: vision.MobileNetV3(
        [
            InvertedResidualConfig(16, 3, 16, 16, True, "RE", 2, 1, 1.0),
            InvertedResidualConfig(16, 5, 72, 24, True, "HS", 2, 1, 1.0),
            InvertedResidualConfig(24, 5, 88, 24, False, "HS", 1, 1, 1.0),
        ],
        last_channel=128,
    ),
    "efficientnet_b0": lambda: vision.EfficientNet(
        [MBConvConfig(1, 3, 1, 32, 16, 1), MBConvConfig(6, 5, 2, 16, 24, 2)], dropout=0.2
    ),
    "convnext": lambda: vision.ConvNeXt([CNBlockConfig(24, 48, 1), CNBlockConfig(48, None, 2)]),
    "vit": lambda: vision.VisionTransformer(64, 16, 2, 4, 64, 128),
    "segformer": segformer,
    "unet": UNet,
}


@pytest.mark.parametrize("name", VISION)
def test_vision(name):
    model = realistic(VISION[name](), torch.randn(8, 3, 64, 64))
    x = torch.randn(2, 3, 64, 64)
    assert_agrees(compiled(model)[0](x), model(x))


def test_one_library_serves_every_batch_and_image_size():
    model = realistic(UNet(), torch.randn(8, 3, 32, 32))
    function, graphs = compiled(model, dynamic=True)
    for batch, height, width in [(2, 32, 48), (5, 20, 24), (3, 64, 16)]:
        x = torch.randn(batch, 3, height, width)
        assert_agrees(function(x), model(x))
    assert len(graphs) == 1


def tokens(batch, length):
    return torch.randint(3, TEXT["vocab_size"], (batch, length))


def test_bert_at_twenty_lengths():
    config = transformers.BertConfig(intermediate_size=128, **TEXT)
    model = realistic(transformers.BertModel(config), tokens(1, 8))
    function, graphs = compiled(model)
    for length in range(5, 65, 3):
        ids, mask = tokens(2, length), torch.ones(2, length, dtype=torch.long)
        mask[1, length // 2 :] = 0
        assert_agrees(function(ids, attention_mask=mask), model(ids, attention_mask=mask))
    assert len(graphs) <= 2


def gpt2():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(bos_token_id=1, eos_token_id=2, **TEXT)
    )


def smollm2():
    config = transformers.LlamaConfig(
        num_key_value_heads=2, intermediate_size=128, tie_word_embeddings=True, **TEXT
    )
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("make", [gpt2, smollm2])
def test_generation(make, monkeypatch):
    model, prompt = realistic(make(), tokens(1, 8)), tokens(1, 7)
    sizes, allocate = {}, Launcher.allocate

    def measured(launcher, size):
        block = allocate(launcher, size)
        sizes[block.address] = size
        return block

    monkeypatch.setattr(Launcher, "allocate", measured)

    def generate():
        settings = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
        return model.generate(prompt, return_dict_in_generate=True, output_logits=True, **settings)

    expected = generate()
    model.forward, graphs = compiled(model.forward)
    actual = generate()
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_agrees(torch.cat(actual.logits), torch.cat(expected.logits))
    assert len(graphs) <= 3
    # The graphs share what they pack. A second copy would double these bytes.
    packed = sum(sizes.get(copy.buffer.address, 0) for copy in weights._copies.values())
    assert 0 < packed < 1.25 * sum(parameter.nbytes for parameter in model.parameters())


def test_generation_with_a_cache_that_changes_in_place():
    model, prompt = realistic(smollm2(), tokens(1, 8)), tokens(1, 7)

    def generate():
        cache = transformers.StaticCache(model.config, max_cache_len=16)
        return model.generate(prompt, past_key_values=cache, min_new_tokens=8, max_new_tokens=8)

    expected = generate()
    model.forward, graphs = compiled(model.forward)
    assert generate().tolist() == expected.tolist()
    assert len(graphs) <= 3
