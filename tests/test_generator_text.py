"""A generator's tokenizer and chat template, from the Hugging Face model to `docc generate`."""

import json

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, processors

from docc.errors import DoccWarning, OptionError
from docc.pytorch.generation.text import generator_extras

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
  {% if message.content == "no" %}{{ raise_exception("say yes") }}{% endif %}
  {% generation %}{{ message.role }}: {{ message.content | tojson }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}>{% endif %}
"""


@pytest.fixture(scope="module")
def tokenizer():
    """As Llama's: bytes are tokens, and a text's first space is not shown."""
    words = ["<s>", "</s>", "▁", "▁yes", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = tokenizers.Tokenizer(
        models.BPE({x: n for n, x in enumerate(words)}, [], byte_fallback=True)
    )
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@pytest.fixture
def model():
    config = transformers.GPT2Config(
        vocab_size=260, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=1
    )
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize(("stops", "expected"), [(1, [1]), ([5, 1], [5, 1]), (None, [])])
def test_the_stop_tokens_are_those_of_generate(model, stops, expected):
    model.generation_config.eos_token_id = stops
    extras = generator_extras(model, None, 8)
    assert extras.settings == {"generator": {"max_length": 8, "stop_tokens": expected}}
    assert not extras.files


def test_each_kind_of_tokenizer(model, tokenizer, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    with pytest.warns(DoccWarning, match="only token ids"):
        assert not generator_extras(loaded, None, 8).files

    tokenizer.save_pretrained(tmp_path)
    tokenizer("a long text", truncation=True, max_length=2)
    for given in [(loaded, None), (model, tmp_path), (model, tokenizer)]:
        extras = generator_extras(*given, 8)
        assert extras.files["chat_template.jinja"].decode() == TEMPLATE
        assert extras.settings["generator"]["special_tokens"]["bos_token"] == "<s>"
        assert json.loads(extras.files["tokenizer.json"])["truncation"] is None
    assert [*generator_extras(model, tokenizer.backend_tokenizer, 8).files] == ["tokenizer.json"]
    with pytest.raises(OptionError, match="not dict"):
        generator_extras(model, {}, 8)
    with pytest.raises(OptionError, match="cannot load the tokenizer"):
        generator_extras(model, tmp_path / "config.json", 8)
