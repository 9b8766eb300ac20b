"""Transcribe a WAV file with Whisper, exported as two entries that share state."""

import argparse
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.io.wavfile
import scipy.signal
import torch
import transformers
from torch.export import Dim
from transformers import DynamicCache, EncoderDecoderCache, StaticCache

import docc.pytorch
from docc.runtime import GraphExecutor, Session


class EncoderDecoder(torch.nn.Module):
    """`encode` reads a source. `forward` appends tokens, and gives the logits of the next.

    Both caches are buffers, and so state. `longest` is a source of the greatest length.
    """

    def __init__(self, model: torch.nn.Module, longest: torch.Tensor, max_length: int) -> None:
        super().__init__()
        self.model = model
        with torch.no_grad():
            encoded, found = self._read(longest)
        self.width = encoded.shape[2]
        self.mask = torch.nn.Buffer(
            torch.zeros(encoded.shape[:2], dtype=torch.bool), persistent=False
        )
        own, cross = StaticCache(model.config, max_length), found.cross_attention_cache
        for n, (mine, theirs) in enumerate(zip(own.layers, cross.layers, strict=True)):
            mine.lazy_initialization(theirs.keys, theirs.values)
            theirs.keys, theirs.values = map(torch.zeros_like, (theirs.keys, theirs.values))
            state = {"keys": mine.keys, "values": mine.values, "length": mine.cumulative_length}
            state |= {"source_keys": theirs.keys, "source_values": theirs.values}
            for name, x in state.items():
                self.register_buffer(f"{name}{n}", x, persistent=False)
        self.cache = EncoderDecoderCache(own, cross)

    def _read(self, source: torch.Tensor) -> tuple[torch.Tensor, EncoderDecoderCache]:
        """Of this step of the decoder, docc keeps only what fills the cross-attention's cache."""
        encoded = self.model.get_encoder()(source).last_hidden_state
        cache, start = EncoderDecoderCache(DynamicCache(), DynamicCache()), torch.zeros(1, 1).long()
        self.model(encoder_outputs=(encoded,), decoder_input_ids=start, cache=cache, use_cache=True)
        return encoded, cache

    def encode(self, source: torch.Tensor) -> torch.Tensor:
        encoded, found = self._read(source)
        places = torch.arange(encoded.shape[1])
        self.mask.copy_(torch.arange(self.mask.shape[1]) < encoded.shape[1])
        pairs = self.cache.cross_attention_cache.layers, found.cross_attention_cache.layers
        for kept, new in zip(*pairs, strict=True):
            kept.keys.index_copy_(2, places, new.keys)
            kept.values.index_copy_(2, places, new.values)
        for layer in self.cache.self_attention_cache.layers:
            layer.cumulative_length.zero_()
        return encoded

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        unread = torch.zeros(*self.mask.shape, self.width)
        given = {"encoder_outputs": (unread,), "attention_mask": self.mask, "cache": self.cache}
        return self.model(decoder_input_ids=ids, use_cache=True, **given).logits[:, -1]


def export(
    model: torch.nn.Module,
    longest: torch.Tensor,
    max_length: int,
    folder: Path,
    varies: bool = False,
) -> Session:
    """With `varies`, a source may be shorter than `longest` along its last dimension."""
    entries = {"encode": (longest,), "forward": (torch.zeros(1, 1, dtype=torch.int64),)}
    shapes = {"encode": ({longest.ndim - 1: Dim.AUTO},)} if varies else {}
    module = EncoderDecoder(model, longest, max_length)
    docc.pytorch.export(module, None, folder, entries=entries, dynamic_shapes=shapes)
    return GraphExecutor(folder).session()


def transcribe(
    session: Session, features: np.ndarray, config: transformers.GenerationConfig
) -> Iterator[int]:
    """Greedy, in the language that Whisper hears."""

    def step(token: int) -> np.ndarray:
        return session([[token]])[0][0]

    session.entry("encode")(features)
    logits, prompt = step(config.decoder_start_token_id), [config.no_timestamps_token_id]
    if config.is_multilingual:
        language = max(config.lang_to_id.values(), key=logits.__getitem__)
        prompt = [language, config.task_to_id["transcribe"], *prompt]
    for token in prompt:
        logits = step(token)
    logits[config.begin_suppress_tokens] = -np.inf
    for _ in range(config.max_length - len(prompt) - 1):
        logits[config.suppress_tokens] = -np.inf
        if (token := int(logits.argmax())) == config.eos_token_id:
            return
        yield token
        logits = step(token)


def read_wav(path: Path, rate: int) -> np.ndarray:
    """One channel at `rate`, from -1 to 1."""
    its_rate, samples = scipy.io.wavfile.read(path)
    if not samples.size:
        raise ValueError("it has no samples")
    if samples.dtype.kind != "f":
        half = 2.0 ** (8 * samples.itemsize - 1)
        samples = samples / half - (samples.dtype.kind == "u")
    return scipy.signal.resample_poly(samples.reshape(len(samples), -1).mean(1), rate, its_rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name or a folder")
    arguments = parser.parse_args()
    processor = transformers.WhisperProcessor.from_pretrained(arguments.model)
    rate = processor.feature_extractor.sampling_rate
    try:
        sound = read_wav(arguments.wav, rate)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {arguments.wav}: {error}")
    # Whisper hears 30 seconds at a time. A word at a cut may be lost.
    parts = np.array_split(sound, math.ceil(len(sound) / processor.feature_extractor.n_samples))
    features = processor(parts, sampling_rate=rate, return_tensors="pt").input_features.split(1)

    model = transformers.WhisperForConditionalGeneration.from_pretrained(arguments.model).float()
    config = model.generation_config
    with tempfile.TemporaryDirectory() as folder:
        session = export(model, features[0], config.max_length, Path(folder))
    started = time.perf_counter()
    for part in features:
        tokens = list(transcribe(session, part.numpy(), config))
        print(processor.decode(tokens, skip_special_tokens=True).strip(), flush=True)
    spent = time.perf_counter() - started
    print(f"{len(sound) / rate:.1f} s of sound took {spent:.2f} s.", file=sys.stderr)


if __name__ == "__main__":
    main()
