"""A generator's tokenizer and chat template, from the Hugging Face model to `docc generate`."""

import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, processors

import docc.pytorch
from docc.cli import main
from docc.cli._text import Text
from docc.errors import DoccWarning, OptionError
from docc.exporter import write_folder
from docc.pytorch.generation.text import generator_extras
from docc.runtime import GraphExecutor
from docc.runtime.manifest import Bundle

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
    return gpt2()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=260,
        n_positions=512,
        n_embd=8,
        n_layer=1,
        n_head=1,
        bos_token_id=0,
        eos_token_id=1,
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


class Reciter(torch.nn.Module):
    """Whatever it is told, it answers with `script`."""

    def __init__(self, script):
        super().__init__()
        self.script = torch.nn.Buffer(torch.tensor(script))
        self.calls = torch.nn.Buffer(torch.zeros(1, dtype=torch.int64))

    def forward(self, ids):
        logits = (torch.arange(260) == self.script[self.calls, None]).float()
        self.calls += 1
        return logits


ANSWER = "é😀\x1b"
SCRIPT = [3, *(4 + byte for byte in ANSWER.encode()), 3, 1]


@pytest.fixture(scope="module")
def folder(tokenizer, tmp_path_factory):
    home, extras = tmp_path_factory.mktemp("reciter"), generator_extras(gpt2(), tokenizer, 64)
    ids, shapes = torch.tensor([[0, 0]]), ({1: torch.export.Dim("n")},)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCC_CACHE_DIR", str(home / "cache"))
        folder = docc.pytorch.export(Reciter(SCRIPT), ids, home / "llm", None, shapes)
    write_folder(folder, Bundle.read(folder), GraphExecutor(folder).params, extras)
    return folder


@pytest.fixture
def generate(folder, capsys):
    return lambda *words: (main(["generate", str(folder), *words]), *capsys.readouterr())


def test_prompts_are_those_of_transformers(folder, tokenizer):
    chat = [{"role": "system", "content": "<é>"}, {"role": "user", "content": "{{ 1 }} %s"}]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert Text(folder).prompt("{{ 1 }} %s", "<é>", raw=False) == (expected, True)
    assert Text(folder).prompt("a b", None, raw=True) == (tokenizer("a b")["input_ids"], False)


def test_pieces_are_whole_characters_and_keep_their_spaces(folder):
    assert [*filter(None, Text(folder).pieces(SCRIPT, []))] == ["yes", *ANSWER, " yes"]
    assert "".join(Text(folder).pieces(SCRIPT, SCRIPT[:7])) == f" yes{ANSWER} yes"
    assert "".join(Text(folder).pieces([3, 4 + 0xFF, 3], [])) == "yes\N{REPLACEMENT CHARACTER} yes"
    for count in range(3, 7):
        assert "".join(Text(folder).pieces(SCRIPT[:count], [])) == "yesé"


def test_the_command(generate, monkeypatch):
    status, said, noted = generate("hello", "--temperature", "1", "--top-k", "1", "--seed", "0")
    assert (status, said) == (0, f"yes{ANSWER} yes\n")
    assert re.fullmatch(
        r"prompt: \d+ tokens, \S+ tokens/s; generated: 10 tokens, \S+ tokens/s\n", noted
    )
    assert generate("hello", "--raw", "-n", "5")[:2] == (0, " yesé\n")
    assert generate("hello", "-n", "0")[:2] == (0, "\n")

    monkeypatch.setattr(sys, "stdin", io.StringIO("a" * 59))
    status, said, noted = generate("-", "--raw")
    assert (status, said) == (0, " yesé\n") and "stopped at the model's max_length of 64" in noted
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert generate("hello")[1] == "yesé😀\\x1b yes\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["no"], "chat template failed: say yes"),
        (["a" * 64], "holds only 64"),
        (["\udcff"], "not valid UTF-8"),
        (["hello", "--top-p", "2"], "top_p must be"),
    ],
)
def test_errors_are_one_line(generate, words, message):
    status, said, noted = generate(*words)
    assert (status, said) == (1, "") and message in noted and noted.count("\n") == 1


def test_the_command_needs_no_torch_and_names_the_extra_that_it_needs(folder):
    def run(hidden):
        code = f"import sys; sys.modules[{hidden!r}] = None; from docc.cli import main; main()"
        command = [sys.executable, "-c", code, "generate", folder, "hello"]
        return subprocess.run(command, capture_output=True, encoding="utf-8")

    assert run("torch").stdout == f"yes{ANSWER} yes\n"
    assert "docc-core[text]" in run("tokenizers").stderr


def test_the_snippets_of_the_manual(model, tokenizer, tmp_path, monkeypatch, capsys):
    def snippets(language):
        page = (Path(__file__).parents[1] / "docs/streaming.md").read_text("utf-8")
        return "".join(re.findall(rf"^```{language}\n(.*?)^```", page, re.S | re.M))

    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("tiny"), tokenizer.save_pretrained("tiny")
    exec(re.sub(r'"HuggingFaceTB/.*"', '"tiny"', snippets("python")), names := {})
    tokens, prompt = capsys.readouterr().out, torch.tensor([[1, 40, 41, 60, 61]])
    wanted = names["model"].generate(prompt, attention_mask=prompt >= 0, max_new_tokens=8)
    assert names["answers"][1] == wanted[0, 5:].tolist()
    for line in snippets("sh").splitlines():
        assert main(shlex.split(line)[1:]) == 0
    for language in ("c", "cpp"):
        Path(f"main.{language}").write_text(source := snippets(language))
        subprocess.run(shlex.split(source.splitlines()[0].removeprefix("//")), check=True)
        assert subprocess.check_output("./a.out", text=True) == tokens != ""
