"""Small forms of the models of torchvision, timm and transformers, with random weights."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

TIMM = """
    beit_base_patch16_224 gernet_s repvgg_a0 mobileone_s0 botnet26t_256 halonet26t lambda_resnet26t
    cait_xxs24_224 coat_lite_tiny convit_tiny convmixer_768_32 convnext_atto convnextv2_atto
    crossvit_tiny_240 cspresnet50 darknet17 davit_tiny deit_tiny_distilled_patch16_224 dla34
    deit3_small_patch16_224 edgenext_xx_small efficientformer_l1 efficientformerv2_s0 mnasnet_a1
    tf_efficientnet_lite0 mixnet_s efficientnet_cc_b0_4e efficientvit_b0 efficientvit_m0
    fasternet_t0 eva02_tiny_patch14_224 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny ghostnet_050
    hardcorenas_a hgnetv2_b0 hiera_tiny_224 sam2_hiera_tiny inception_next_atto levit_128s
    mambaout_femto coatnet_nano_rw_224 maxvit_pico_rw_256 poolformer_s12 poolformerv2_s12
    convformer_s18 caformer_s18 mixer_s32_224 resmlp_12_224 gmlp_ti16_224 lcnet_035
    mobilenetv4_conv_small_050 mobilevit_xxs mobilevitv2_050 mvitv2_tiny nest_tiny nextvit_small
    dm_nfnet_f0 nf_resnet26 pit_ti_224 pvt_v2_b0 regnetx_002 repghostnet_050 repvit_m0_9
    res2net50_48w_2s resnest14d resnet10t ecaresnet26t resnetblur18 resnetv2_50x1_bit
    resnetv2_50d_evos rexnet_100 selecsls42 legacy_seresnet18 sequencer2d_s shvit_s1 skresnet18
    starnet_s050 swiftformer_xs swin_tiny_patch4_window7_224 swinv2_tiny_window8_256
    swinv2_cr_tiny_224 tiny_vit_5m_224 tnt_s_patch16_224 tresnet_m twins_pcpvt_small twins_svt_small
    visformer_tiny vit_tiny_patch16_224 vit_tiny_r_s16_p8_224 vit_relpos_small_patch16_224
    samvit_base_patch16_224 vit_small_patch16_dinov3 naflexvit_base_patch16_gap vitamin_small_224
    volo_d1_224 ese_vovnet19b_dw legacy_xception xception41 xcit_nano_12_p16_224 dpn48b inception_v4
    inception_resnet_v2 hrnet_w18_small rdnet_tiny
"""

TEXT = """
    bert roberta distilbert albert electra deberta deberta-v2 mpnet modernbert mobilebert convbert
    roformer xlm xlnet nystromformer fnet longformer big_bird ernie esm funnel ibert layoutlm luke
    megatron-bert rembert squeezebert yoso canine data2vec-text
    t5 umt5 longt5 switch_transformers bart mbart marian pegasus pegasus_x m2m_100 blenderbot led
    gpt2 openai-gpt ctrl gpt_neo gptj gpt_neox gpt_bigcode codegen opt bloom falcon mpt xglm biogpt
    llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo olmo2 cohere cohere2 stablelm
    starcoder2 granite glm4 nemotron persimmon helium smollm3 exaone4 diffllama bitnet apertus
    mixtral qwen2_moe qwen3_moe olmoe granitemoe phimoe gpt_oss deepseek_v3 jetmoe
    mamba mamba2 falcon_mamba rwkv recurrent_gemma jamba lfm2
"""

IMAGES = """
    vit deit beit dinov2 dinov3_vit ijepa siglip_vision_model clip_vision_model dpt yolos vitdet
    swin swinv2 convnext convnextv2 resnet regnet bit poolformer pvt pvt_v2 segformer glpn cvt
    focalnet levit mobilenet_v1 mobilenet_v2 mobilevit mobilevitv2 swiftformer
"""

SOUND = "wav2vec2 wav2vec2-conformer wavlm hubert data2vec-audio sew unispeech"

SMALL = {
    **dict.fromkeys(["hidden_size", "embedding_size", "d_model", "n_embd", "dim", "emb_dim"], 64),
    **dict.fromkeys(["word_embed_proj_dim", "attention_hidden_size", "lru_width"], 64),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "d_inner", "dff"], 96),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 96),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["num_encoder_layers", "num_decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "num_heads", "encoder_attention_heads"], 4),
    **dict.fromkeys(["decoder_attention_heads", "num_experts", "num_local_experts"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "d_head", "rotary_dim"], 16),
    **{"vocab_size": 300, "pad_token_id": 1, "sliding_window": 8, "image_size": 64},
    **{"attention_window": 8, "use_cache": False},
}
"""Sizes for whichever configuration of transformers has them."""

TWO_KINDS = {"num_hidden_layers": 2}
CONFIGURATIONS = {
    **dict.fromkeys(["gemma2", "gpt_oss", "modernbert", "rwkv"], TWO_KINDS),
    "gpt_neo": {
        **TWO_KINDS,
        "num_layers": 2,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 8,
    },
    "funnel": {"block_sizes": [1, 1], "architectures": ["FunnelModel"]},
    "luke": {"entity_vocab_size": 10},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "deepseek_v3": {
        **{"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
        **{"num_key_value_heads": 4, "qk_rope_head_dim": 16},
    },
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "jamba": {**TWO_KINDS, "attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {**TWO_KINDS, "full_attn_idxs": [1]},
    "yolos": {"image_size": [64, 64]},
    "swin": {"window_size": 2},
}
"""What a type of model needs besides, to be valid or to have each of its kinds of layer."""


@dataclass(frozen=True)
class Case:
    model: nn.Module
    inputs: Callable[[int, int], dict]
    """Keyword inputs for a batch and a length."""
    axes: tuple[str, ...] = ("batch",)
    """What the leading axes of each input are, as far as they may vary."""


def pixels(model, *shape):
    name = next(iter(inspect.signature(model.forward).parameters))
    return Case(model, lambda batch, length: {name: torch.randn(batch, *shape)})


def classifier(name):
    settings = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    size = 224 if name.startswith(("vit", "maxvit")) else 96
    return pixels(torchvision.models.get_model(name, **settings), 3, size, size)


def segmenter(name):
    return pixels(torchvision.models.get_model(name, weights_backbone=None), 3, 64, 64)


def detector(name):
    """A detector takes a list of images, so it has no axis for the batch."""
    settings = {"weights_backbone": None, "num_classes": 4, "detections_per_img": 10}
    if not name.startswith("ssd"):
        settings |= {"min_size": 96, "max_size": 128}
    if "rcnn" in name:
        settings |= {"rpn_post_nms_top_n_test": 20, "box_detections_per_img": 10}
    model = torchvision.models.get_model(name, **settings)

    def images(batch, length):
        # SSDlite's last features are one pixel, so its norms get no statistics from one image.
        return {"images": [*torch.rand(batch if name.startswith("ssdlite") else 1, 3, 96, 128)]}

    return Case(model, images, ())


def video(name):
    shape = (16, 224, 224) if name.startswith(("mvit", "s3d")) else (8, 32, 32)
    return pixels(torchvision.models.get_model(name), 3, *shape)


def flow(name):
    model = torchvision.models.get_model(name)
    model.forward = partial(model.forward, num_flow_updates=2)
    names = "image1", "image2"
    return Case(model, lambda batch, length: {x: torch.randn(batch, 3, 128, 128) for x in names})


def from_timm(name):
    model = timm.create_model(name)
    settings = model.pretrained_cfg
    if settings.get("fixed_input_size"):
        return pixels(model, *settings["input_size"])
    return pixels(model, *settings.get("min_input_size") or (3, 128, 128))


def small(kind):
    config = transformers.AutoConfig.for_model(kind)
    own = {name: getattr(config, name, None) for name in {*vars(config), *config.attribute_map}}
    # A list gives a size for each stage, and stays. So does the number of stages.
    sizes = {
        name: size
        for name, size in SMALL.items()
        if name in own
        and not isinstance(own[name], list | tuple)
        and config.attribute_map.get(name) != "num_stages"
    }
    if "conv_dim" in own:
        sizes["conv_dim"] = [32] * len(own["conv_dim"])
    config = type(config)(**sizes | CONFIGURATIONS.get(kind, {}))
    return transformers.AutoModel.from_config(config)


def text(kind):
    model = small(kind)

    def tokens(batch, length):
        inputs = {"input_ids": torch.randint(3, 300, (batch, length))}
        if "attention_mask" in inspect.signature(model.forward).parameters:
            inputs["attention_mask"] = torch.ones(batch, length, dtype=torch.long)
            inputs["attention_mask"][-1, -3:] = 0
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.randint(3, 300, (batch, length - 4))
        return inputs

    return Case(model, tokens, ("batch", "length"))


def image(kind):
    return pixels(small(kind), 3, 64, 64)


def sound(kind):
    def samples(batch, length):
        return {"input_values": torch.randn(batch, 200 * length)}

    return Case(small(kind), samples, ("batch", "length"))


def cases(library, make, names):
    return {f"{library}/{name}": partial(make, name) for name in names.split()}


def of_torchvision(make, module):
    return cases("torchvision", make, " ".join(torchvision.models.list_models(module)))


MODELS = {
    **of_torchvision(classifier, torchvision.models),
    **of_torchvision(segmenter, torchvision.models.segmentation),
    **of_torchvision(detector, torchvision.models.detection),
    **of_torchvision(video, torchvision.models.video),
    **of_torchvision(flow, torchvision.models.optical_flow),
    **cases("timm", from_timm, TIMM),
    **cases("transformers", text, TEXT),
    **cases("transformers", image, IMAGES),
    **cases("transformers", sound, SOUND),
}


class Uninitialised(TorchFunctionMode):
    """Skips the constructors' writes to parameters, which take most of their time."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        first = args[0] if args else kwargs.get("tensor")
        writes = function.__name__.endswith("_") and not function.__name__.endswith("__")
        return first if writes and isinstance(first, nn.Parameter) else function(*args, **kwargs)


def structure(block):
    """Equal for blocks that differ only in their weights, their position and rates of dropout."""
    layers = [x for x in block.modules() if not re.search("Drop|Identity", type(x).__name__)]
    settings = [
        (type(layer), name, repr(value))
        for layer in layers
        for name, value in vars(layer).items()
        if isinstance(value, int | str | list | tuple) and not name.endswith(("_idx", "_id"))
    ]
    return settings, [parameter.shape for parameter in block.parameters()]


def drop_repeats(model, run):
    """Of equal blocks in a stack only the first stays, unless the model then fails to run."""
    stacks = [x for x in model.modules() if isinstance(x, nn.Sequential | nn.ModuleList)]
    shorter = {}
    for stack in stacks:
        blocks = {name: x for name, x in stack.named_children() if any(x.children())}
        kinds = [*map(structure, blocks.values())]
        repeats = [name for n, name in enumerate(blocks) if kinds[n] in kinds[:n]]
        if repeats:
            shorter[stack] = {name: x for name, x in stack._modules.items() if name not in repeats}

    def swap(chosen):
        for stack in chosen:
            stack._modules, shorter[stack] = shorter[stack], stack._modules

    def try_to_shorten(chosen):
        swap(chosen)
        try:
            run()
        except Exception:
            swap(chosen)
            if half := len(chosen) // 2:
                try_to_shorten(chosen[:half])
                try_to_shorten(chosen[half:])

    if shorter:
        try_to_shorten([*shorter])


def build(name):
    torch.manual_seed(0)
    with Uninitialised():
        case = MODELS[name]()
    drop_repeats(case.model.eval(), lambda: case.model(**case.inputs(1, 19)))
    # Initial weights would hide faults: heads and biases are zero, and norms do nothing.
    for path, parameter in case.model.named_parameters():
        if parameter.squeeze().ndim > 1 or (parameter.ndim > 1 and path.endswith("weight")):
            bound = (3 / max(parameter.shape[1:].numel(), 1)) ** 0.5
            parameter.uniform_(-bound, bound)
        elif path.endswith("bias"):
            parameter.uniform_(-0.3, 0.3)
        else:
            parameter.uniform_(0.5, 1.5)
        if ".bbox_pred." in path:
            # R-CNNs sample noise at these boxes, which magnifies their rounding beyond the limit.
            parameter.mul_(0.1)
    case.model.train().eval()  # Some layers have cached what they made of the old weights.
    # With a momentum of one, a batch norm takes over the statistics of the data that it sees.
    norms = [x for x in case.model.modules() if isinstance(x, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        case.model(**case.inputs(4, 19))
    case.model.eval()
    return case
