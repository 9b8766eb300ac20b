"""Compares many torchvision and transformers models with float64. It takes too long for CI.

    python tests/models_sweep.py                      every group
    python tests/models_sweep.py full                 one group: full, vision, text or other
    python tests/models_sweep.py --dynamic t5 swin_t  some models, with symbolic sizes

A line for each model gives docc's and eager mode's distance from the model in float64, relative to
the largest output, and what PyTorch had to run. A deep model magnifies any rounding, so a model
that is further off than the tolerance still passes if eager mode is at least half as far off.
"""

import argparse
import copy
import sys
import traceback
import warnings
from functools import partial

import torch
import torchvision
import transformers
from test_models import UNet, realistic
from torch.utils._pytree import tree_leaves, tree_map_only

TOLERANCE = 1e-4
SMALL = {
    **dict.fromkeys(["hidden_size", "embedding_size", "d_model", "n_embd", "dim", "emb_dim"], 64),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "d_inner"], 96),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 96),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "encoder_attention_heads"], 4),
    **dict.fromkeys(["decoder_attention_heads", "num_experts", "num_local_experts"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok", "num_decoder_layers"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "d_head", "rotary_dim"], 16),
    **{"vocab_size": 300, "pad_token_id": 1, "sliding_window": 8},
}


def small(kind, **changes):
    """A model of this type with two narrow layers."""
    config = transformers.AutoConfig.for_model(kind)
    names = vars(config).keys() | config.attribute_map.keys()
    sizes = {name: size for name, size in SMALL.items() if name in names}
    return transformers.AutoModel.from_config(type(config)(**sizes | changes))


def tokens(length=19):
    mask = torch.ones(2, length, dtype=torch.long)
    mask[1, -4:] = 0
    return {"input_ids": torch.randint(3, 300, (2, length)), "attention_mask": mask}


def pixels(size):
    return torch.randn(2, 3, size, size)


def vision(name, size=224, **settings):
    # On small images the last batch norms see so few values that they magnify eager's rounding too.
    return torchvision.models.get_model(name, **settings), [pixels(size)], {}


def text(kind, **changes):
    model, inputs = small(kind, **changes), tokens()
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :7].clone()
    return model, [], inputs


def image(kind, **changes):
    return small(kind, image_size=64, **changes), [pixels(64)], {}


def whole(kind, auto=transformers.AutoModel, size=None):
    """The default configuration, on text or on images of this size."""
    inputs = tokens(128) if size is None else {"pixel_values": pixels(size)}
    return auto.from_config(transformers.AutoConfig.for_model(kind)), [], inputs


def whisper():
    inputs = {"decoder_input_ids": tokens(5)["input_ids"]}
    return small("whisper", max_source_positions=20), [torch.randn(2, 80, 40)], inputs


def clip():
    towers = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = small("clip", text_config=towers, vision_config={**towers, "image_size": 64})
    return model, [], {**tokens(), "pixel_values": pixels(64)}


class Chat(torch.nn.Module):
    """SmolLM2 with its own weights. Gives the tokens and the logits of a greedy answer."""

    NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(self.NAME, dtype="float32")
        question = [{"role": "user", "content": "Why is the sky blue?"}]
        self.prompt = transformers.AutoTokenizer.from_pretrained(self.NAME).apply_chat_template(
            question, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )

    def forward(self):
        settings = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
        answer = self.model.generate(**self.prompt, max_new_tokens=32, **settings)
        # On this scale, one wrong token is an error past the tolerance.
        return answer.sequences.double().sin(), torch.cat(answer.logits)


def cases(make, names, **settings):
    return {name: partial(make, name, **settings) for name in names.split()}


GROUPS = {
    "full": {
        **cases(vision, "resnet50 mobilenet_v2 mobilenet_v3_large efficientnet_b0"),
        **cases(vision, "convnext_tiny vit_b_16"),
        **cases(whole, "segformer", auto=transformers.AutoModelForSemanticSegmentation, size=256),
        "unet": lambda: (UNet(64), [pixels(128)], {}),
        **cases(whole, "bert gpt2"),
        "smollm2": lambda: (Chat(), [], {}),
    },
    "vision": {
        **cases(vision, "alexnet vgg11_bn squeezenet1_1 shufflenet_v2_x0_5 mnasnet0_5"),
        **cases(vision, "regnet_y_400mf resnext50_32x4d densenet121 efficientnet_v2_s"),
        **cases(vision, "swin_t swin_v2_t"),
        **cases(vision, "googlenet inception_v3", size=299, aux_logits=False, init_weights=False),
        **cases(vision, "maxvit_t"),
        **cases(
            vision,
            "lraspp_mobilenet_v3_large deeplabv3_mobilenet_v3_large",
            weights_backbone=None,
        ),
        "r2plus1d_18": lambda: (
            torchvision.models.video.r2plus1d_18(),
            [torch.randn(2, 3, 4, 32, 32)],
            {},
        ),
    },
    "text": {
        **cases(text, "roberta distilbert albert electra deberta deberta-v2 mpnet modernbert"),
        **cases(text, "mobilebert convbert roformer xlm xlnet nystromformer"),
        **cases(text, "t5 bart marian pegasus m2m_100"),
        **cases(text, "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo2 cohere"),
        **cases(text, "opt bloom falcon gptj gpt_neox gpt_bigcode mpt stablelm starcoder2"),
        **cases(text, "mixtral qwen3_moe mamba rwkv fnet"),
        **cases(text, "longformer", attention_window=8),
    },
    "other": {
        **cases(image, "deit beit dinov2 siglip_vision_model dpt"),
        **cases(whole, "convnextv2 poolformer pvt_v2 mobilevit", size=64),
        **{
            kind: lambda kind=kind: (small(kind, conv_dim=[32] * 7), [torch.randn(2, 4000)], {})
            for kind in ("wav2vec2", "wavlm")
        },
        "whisper": whisper,
        "clip": clip,
    },
}


def in_float64(model, args, kwargs):
    def widened(x):
        return x.double() if x.is_floating_point() else x

    args, kwargs = tree_map_only(torch.Tensor, widened, (args, kwargs))
    return copy.deepcopy(model).double()(*args, **kwargs)


def distance(result, exact):
    pairs = zip(tree_leaves(result), tree_leaves(exact), strict=True)
    errors = [(a - b).abs().max() / b.abs().max() for a, b in pairs if torch.is_tensor(b)]
    return torch.stack(errors).max().item()


def compare(make, dynamic):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, args, kwargs = make()
    if not isinstance(model, Chat):
        realistic(model, *args, **kwargs)
    eager, graphs = model(*args, **kwargs), []
    try:
        exact = in_float64(model, args, kwargs)
    except RuntimeError as error:
        print(f"The next model is compared with float32, as it fails in float64: {error}")
        exact = eager
    inner = model.model if isinstance(model, Chat) else model
    options = {"on_compile": graphs.append}
    inner.forward = torch.compile(inner.forward, backend="docc", dynamic=dynamic, options=options)
    error = distance(model(*args, **kwargs), exact)
    fallbacks = sorted({name for graph in graphs for name in graph["fallbacks"]})
    return error, distance(eager, exact), len(graphs), fallbacks


@torch.no_grad()
def main():
    models = {name: make for group in GROUPS.values() for name, make in group.items()}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(GROUPS), help="groups or models")
    parser.add_argument("--dynamic", action="store_true", default=None)
    arguments = parser.parse_args()
    names = [name for chosen in arguments.names for name in GROUPS.get(chosen, [chosen])]
    if unknown := set(names) - models.keys():
        parser.error(f"unknown: {', '.join(unknown)}. The models are: {', '.join(models)}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    failed = []
    for name in names:
        try:
            error, eager, graphs, fallbacks = compare(models[name], arguments.dynamic)
        except Exception:
            error, eager, graphs, fallbacks = float("nan"), 0, 0, []
            traceback.print_exc()
        if not error <= max(TOLERANCE, 2 * eager):
            failed.append(name)
        errors = f"docc {error:.1e}  eager {eager:.1e}"
        print(f"{name:30} {errors}  graphs {graphs}  {' '.join(fallbacks)}", flush=True)
    print(f"{len(names) - len(failed)} of {len(names)} agree. Failed: {' '.join(failed) or 'none'}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
