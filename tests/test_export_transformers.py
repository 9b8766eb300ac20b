"""Hugging Face's own wrappers and programs through plain `export`, and encoder-decoder models."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.io.wavfile
import torch
import transformers
from torch.export import Dim
from torch.utils._pytree import tree_leaves
from transformers.exporters import DynamoConfig, DynamoExporter
from transformers.integrations import executorch

import docc.pytorch
from docc.runtime import GraphExecutor

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/transcribe.py"))


@pytest.fixture(scope="module", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def decoder(kind="llama", **more):
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "head_dim": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(
        kind, initializer_range=0.5, **sizes, **counts, **more
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.cache_implementation = "static"
    return model


def t5():
    sizes = {
        "vocab_size": 50,
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 24,
        "num_layers": 1,
        "num_heads": 2,
    }
    config = transformers.T5Config(decoder_start_token_id=0, initializer_factor=3.0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * float(wanted.abs().max()))


@pytest.mark.parametrize(("kind", "as_program"), [("llama", False), ("gemma2", True)])
def test_the_wrappers_with_a_static_cache(kind, as_program, tmp_path):
    model, ids = decoder(kind), torch.randint(1, 50, (1, 9))
    wrapper = executorch.TorchExportableModuleForDecoderOnlyLM(model, 1, 12)
    example = {"input_ids": ids[:, :3], "cache_position": torch.arange(3)}
    n = Dim("n", max=11)
    shapes = {"input_ids": {1: n}, "cache_position": {0: n}}
    if as_program:
        docc.pytorch.export(wrapper.export(input_ids=ids[:, :1]), None, tmp_path)
    else:
        docc.pytorch.export(wrapper.model, example, tmp_path, dynamic_shapes=shapes)
    run, wanted = GraphExecutor(tmp_path), model(ids).logits
    for places in 2 * torch.arange(9).split(1 if as_program else [5, 1, 3]):
        close(run(input_ids=ids[:, places], cache_position=places)[0], wanted[:, places])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_programs_of_transformers_exporters(cache, tmp_path):
    model, ids = decoder(), torch.randint(2, 50, (2, 5))
    model.generation_config.cache_implementation = cache
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    exported = DynamoExporter().export_for_generation(model, inputs, DynamoConfig())
    for name in ("prefill", "decode"):
        program = exported.components[name].program
        run = GraphExecutor(docc.pytorch.export(program, None, tmp_path / name))
        _, example = program.example_inputs
        tensors = [x.clone() for x in tree_leaves(example) if isinstance(x, torch.Tensor)]
        got = run(**dict(zip(run.input_names, tensors, strict=True)))
        wanted = [x for x in tree_leaves(program.module()(**example)) if x is not None]
        for pair in zip(got, wanted, strict=True):
            close(*pair)


def test_the_two_programs_of_the_wrapper_for_encoder_decoders(tmp_path):
    model, source = t5(), torch.randint(2, 50, (1, 7))
    model.generation_config.cache_implementation = "static"
    wrapper = executorch.Seq2SeqLMExportableModule(model, max_cache_length=8).export()
    encode, decode = (
        GraphExecutor(docc.pytorch.export(program, None, tmp_path / str(n)))
        for n, program in enumerate([wrapper.exported_encoder, wrapper.exported_decoder])
    )
    (encoded,), tokens = encode(source), torch.tensor([[0, 5, 9]])
    # The wrapper leaves out the scale that T5 puts before its last layer.
    wanted = model(source, decoder_input_ids=tokens).logits * model.config.d_model**0.5
    for at in range(3):
        close(decode(tokens[:, [at]], encoded, [at])[0], wanted[:, [at]])


def test_t5_at_any_length(tmp_path):
    model = t5()
    session = EXAMPLE["export"](model, torch.ones(1, 12, dtype=torch.int64), 10, tmp_path, True)
    for length in (12, 5, 1):
        source, tokens = torch.randint(2, 50, (1, length)), [0]
        wanted = model.generate(
            source, max_length=10, return_dict_in_generate=True, output_logits=True
        )
        session.entry("encode")(source)
        for logits in wanted.logits:
            (got,) = session([tokens[-1:]])
            close(got, logits)
            tokens.append(int(got.argmax()))
        assert [tokens] == wanted.sequences.tolist()


def test_whisper(tmp_path):
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": value for side in ("encoder", "decoder")
           for key, value in [("layers", 2), ("attention_heads", 2), ("ffn_dim", 24)]},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 44),
        vocab_size=50, d_model=16, num_mel_bins=8, max_source_positions=10, max_target_positions=16,
        decoder_start_token_id=45, init_std=0.5,
    )  # fmt: skip
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = settings = transformers.GenerationConfig(
        lang_to_id={"<|en|>": 46, "<|de|>": 47}, task_to_id={"transcribe": 48},
        decoder_start_token_id=45, no_timestamps_token_id=49, eos_token_id=44, pad_token_id=44,
        suppress_tokens=[3, *range(45, 50)], begin_suppress_tokens=[44], max_length=16,
        is_multilingual=True,
    )  # fmt: skip
    sounds = torch.randn(3, 1, 8, 20)
    session = EXAMPLE["export"](model, sounds[0], 16, tmp_path)
    found = [list(EXAMPLE["transcribe"](session, x.numpy(), settings)) for x in sounds]
    assert found == [model.generate(x, task="transcribe")[0].tolist() for x in sounds]
    assert len({token for tokens in found for token in tokens}) > 3


@pytest.mark.parametrize(
    ("dtype", "zero", "one"), [("u1", 128, 128), ("i2", 0, 2**15), ("f4", 0, 1)]
)
def test_wav_files(tmp_path, dtype, zero, one):
    def tone(rate):
        return 0.5 * np.sin(2000 * np.arange(rate // 10) / rate)

    stereo = (zero + one * tone(44_100)).repeat(2).reshape(-1, 2)
    scipy.io.wavfile.write(tmp_path / "a.wav", 44_100, stereo.astype(dtype))
    found = EXAMPLE["read_wav"](tmp_path / "a.wav", 16_000)
    np.testing.assert_allclose(found[20:-20], tone(16_000)[20:-20], atol=0.01)
