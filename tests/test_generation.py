"""Small random language models, exported with their cache as state, against eager."""

import copy
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import docc.pytorch
from docc.compiler.driver import optimise
from docc.errors import InputError, OptionError, OutOfRangeError, UnsupportedError
from docc.passes.implement import cheapest
from docc.plugins import find_target
from docc.pytorch.generation.capturing import capture
from docc.pytorch.generation.decoder import Decoder
from docc.runtime import GraphExecutor
from docc.sdfg import Role
from docc.sdfg.terms import free

VOCABULARY, MAX_LENGTH = 97, 120
PIECES = 1, 1, 7, 1, 2, 61, 1, 45, 1
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
WINDOWED = {
    **GROUPED,
    "sliding_window": 5,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [3.0] * 4}
FAMILIES = {
    "qwen2": {"num_key_value_heads": 3},
    "qwen3": {**GROUPED, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "gemma": {"num_key_value_heads": 1, "head_dim": 12},
    "gemma2": {**WINDOWED, "attn_logit_softcapping": 0.5},
    "gemma3_text": WINDOWED,
    "phi": {},
    "gpt2": {},
    "gptj": {"rotary_dim": 4},  # Its attention is its own.
    # It chooses between frequencies as it goes, and writes them to a buffer.
    "phi3": {"original_max_position_embeddings": MAX_LENGTH, "rope_parameters": LONG_ROPE},
    "mistral": {**GROUPED, "sliding_window": 9},
}


def random_model(family, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 6}
    sizes |= {"num_hidden_layers": 1, "vocab_size": VOCABULARY, "max_position_embeddings": 128}
    tokens = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    settings = sizes | tokens | {"initializer_range": 0.2} | settings
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=(1, count))


def eager(model, ids):
    with torch.no_grad():
        return model(torch.from_numpy(ids)).logits[0].float().numpy()


def assert_continues(session, model, ids, pieces, start=0, atol=1e-4):
    """The session has had the tokens before `start`."""
    expected = eager(model, ids)
    for count in pieces:
        (logits,) = session(ids[:, start : start + count])
        start += count
        assert (logits.shape, logits.dtype) == ((1, VOCABULARY), np.float32)
        np.testing.assert_allclose(logits[0], expected[start - 1], atol=atol, rtol=0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = random_model("llama", **GROUPED, num_hidden_layers=2, tie_word_embeddings=True)
    folder = docc.pytorch.export_generator(model, tmp_path_factory.mktemp("llama"), MAX_LENGTH)
    return model, folder


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_in_pieces_gives_eagers_logits(family, tmp_path):
    model = random_model(family, **FAMILIES[family])
    docc.pytorch.export_generator(model, tmp_path, MAX_LENGTH)
    session = GraphExecutor(tmp_path, "cpu").session()
    assert_continues(session, model, random_ids(MAX_LENGTH), PIECES)


def test_long_rope_ends_where_its_frequencies_would_change(tmp_path):
    model = random_model("phi3", **FAMILIES["phi3"])
    with pytest.raises(OptionError, match="only 120 positions"):
        docc.pytorch.export_generator(model, tmp_path, MAX_LENGTH + 1)


def test_dynamic_rope_forgets_an_earlier_run_past_the_models_positions():
    model, ids = random_model("qwen3", **FAMILIES["qwen3"]), random_ids(9)
    expected = eager(model, ids)[-1:]
    eager(model, random_ids(400))
    with torch.no_grad():
        logits, _ = Decoder(model, narrow_cache=False).run_as_usual(torch.from_numpy(ids))
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_greedy_tokens_are_those_of_generate(llama):
    model, folder = llama
    session, tokens = GraphExecutor(folder, "cpu").session(), [random_ids(5)]
    for _ in range(30):
        tokens.append(session(tokens[-1])[0].argmax(1, keepdims=True))
    prompt = torch.from_numpy(tokens[0])
    expected = model.generate(prompt, max_new_tokens=30, do_sample=False, eos_token_id=None)
    assert np.hstack(tokens).tolist() == expected.tolist()


def test_copies_and_resets_go_their_own_ways(llama):
    model, folder = llama
    first = GraphExecutor(folder, "cpu").session()
    ids, other = random_ids(MAX_LENGTH), random_ids(MAX_LENGTH, seed=1)
    other[:, :20] = ids[:, :20]
    empty = first.copy()
    first(ids[:, :20])
    second = first.copy()
    assert_continues(first, model, ids, [1, 9], start=20)
    assert_continues(second, model, other, [99, 1], start=20)
    assert_continues(first, model, ids, [1, 1], start=30)
    second.reset()
    for session in (empty, second.copy(), second):
        assert_continues(session, model, ids[:, ::-1].copy(), PIECES)


def test_a_model_that_moves_keeps_its_cache(llama):
    model, folder = llama
    run, ids = GraphExecutor(folder, "cpu"), random_ids(12)
    run(ids[:, :9])
    assert_continues(pickle.loads(pickle.dumps(run)), model, ids, [1, 2], start=9)


def test_bad_calls_say_why_and_change_nothing(llama):
    model, folder = llama
    session, ids = GraphExecutor(folder, "cpu").session(), random_ids(MAX_LENGTH)
    session(ids[:, :100])
    for error, text, given in [
        (InputError, "prompt is empty", ids[:, :0]),
        (InputError, "too long.* 120 tokens, but got tokens = 121", random_ids(121)),
        (InputError, "cache is full.* tokens = 21 .* past = 100", ids[:, :21]),
        (InputError, r"expected int64\[1, tokens\]", ids[0, :3]),
        (OutOfRangeError, "token 97 at position 1 .* 0 to 96", np.array([[3, 97, 98]])),
        (OutOfRangeError, "token -1 at position 0", np.array([[-1]])),
    ]:
        with pytest.raises(error, match=text):
            session(given)
    assert_continues(session, model, ids, [1, 19], start=100)
    with pytest.raises(InputError, match=r"cache is full.* past = 120"):
        session(ids[:, :1])
    session.reset()
    assert_continues(session, model, ids, [MAX_LENGTH])


def test_the_folder_holds_tied_weights_once_and_no_cache(llama):
    model, folder = llama
    params = json.loads((folder / "manifest.json").read_text())["params"]
    names = {name for x in params for name in (x["name"], *x["aliases"])}
    assert names >= model.state_dict().keys()
    stored = sum(np.prod(x["shape"]) for x in params if x["state"] or not x["optional"])
    assert stored == sum(x.numel() for x in model.parameters())


def test_a_model_in_bfloat16_works_and_is_left_as_it_was(tmp_path):
    model = random_model("llama", **GROUPED, attention_dropout=0.5).bfloat16().train()
    config, weights = model.config.to_dict(), copy.deepcopy(model.state_dict())
    docc.pytorch.export_generator(model, tmp_path)
    assert all(module.training for module in model.modules())
    assert (model.config.to_dict(), model.config._attn_implementation) == (config, "sdpa")
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    ids, session = random_ids(128), GraphExecutor(tmp_path, "cpu").session()
    rounded, exact = eager(model.eval(), ids), eager(model.float(), ids)
    assert_continues(session, model, ids, [*PIECES, 8], atol=np.abs(rounded - exact).max())


def test_the_manuals_snippets_give_a_quantised_model_with_a_narrow_cache(tmp_path, monkeypatch):
    settings = {"hidden_size": 96, "initializer_range": 0.05, "max_position_embeddings": 2048}
    model = random_model("llama", **GROUPED, **settings)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda _: model)
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[1] / "docs/generation.md").read_text("utf-8")
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", page)).replace("int4", "int8"), {})
    params = json.loads(Path("llm/manifest.json").read_text())["params"]
    assert [x["dtype"] for x in params if x["state"]] == ["bfloat16"] * 2
    ids, session = random_ids(MAX_LENGTH), GraphExecutor("llm", "cpu").session()
    assert_continues(session, model, ids, PIECES, atol=0.1 * eager(model, ids).std())


@pytest.mark.parametrize("narrow_cache", [False, True])
def test_no_kernel_copies_the_cache(narrow_cache):
    decoder = Decoder(random_model("gemma2", **WINDOWED), narrow_cache)
    (entry,) = capture(decoder, MAX_LENGTH)[0].entries
    sdfg = optimise(entry.sdfg, find_target("openmp"), True, cheapest, lambda *_: None)
    (past,) = (symbol for symbol in sdfg.symbols if symbol.low == 0)
    grown = [x for x in sdfg.containers.values() if past in free(x.bytes)]
    masks = [x for x in grown if x.role is Role.TRANSIENT and not x.reuses]
    assert {x.shape[:2] for x in masks} == {(1, 1)}
    assert sum(bool(x.reuses) for x in sdfg.outputs) == 4
    assert not sdfg.undo


def test_what_cannot_be_captured_is_refused(tmp_path):
    def refused(error, text, model, max_length=MAX_LENGTH):
        with pytest.raises(error, match=text):
            docc.pytorch.export_generator(model, tmp_path / "model", max_length)
        assert not (tmp_path / "model").exists()

    def hooked(change):
        model = random_model("llama")
        model.model.embed_tokens.register_forward_hook(lambda _, __, x: change(x))
        return model

    model = random_model("llama")
    refused(OptionError, "causal language model.* Linear", torch.nn.Linear(2, 2))
    refused(OptionError, "causal language model.* LlamaModel", model.model)
    refused(OptionError, "only 128 positions", model, 129)
    refused(OptionError, "max_length must be an integer", model, 64.0)
    refused(UnsupportedError, "MambaForCausalLM: it keeps", random_model("mamba"))
    refused(UnsupportedError, "cannot capture Llama", hooked(lambda x: x if x.sum() > 0 else -x))
    refused(UnsupportedError, "in pieces", hooked(lambda x: x + x.mean(1, keepdim=True)))
    refused(UnsupportedError, "in pieces", hooked(lambda x: x + 0 * x.std(1, keepdim=True)))
    refused(UnsupportedError, "unless tokens <= 50", hooked(lambda x: -x if x.shape[1] > 50 else x))

    attention, sparse = model.model.layers[0].self_attn, {"indices": torch.zeros(1)}
    attention.register_forward_pre_hook(lambda _, x, named: (x, named | sparse), with_kwargs=True)
    refused(UnsupportedError, "its attention takes indices", model)
