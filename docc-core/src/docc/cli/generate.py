"""`docc generate`, which streams a language model's text."""

from __future__ import annotations

import importlib.util
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

from docc.cli import Commands
from docc.errors import InputError, OptionError
from docc.runtime import Generator

_CONTROLS = {c: f"\\x{c:02x}" for c in (*range(32), *range(127, 160)) if chr(c) not in "\t\n"}


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("generate", help="stream text from an exported language model")
    parser.add_argument("model", type=Path, help="the exported folder; its native code will run")
    parser.add_argument("prompt", help="what the user says, or - to read that from stdin")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system prompt")
    form.add_argument(
        "--raw", action="store_true", help="continue the prompt, with no chat template"
    )
    parser.add_argument("-n", "--max-new-tokens", type=int, help="default: until the cache is full")
    parser.add_argument("--temperature", type=float, default=0, help="default: 0, the likeliest")
    parser.add_argument("--top-k", type=int, help="draw from this many tokens")
    parser.add_argument("--top-p", type=float, help="draw from tokens that hold this share")
    parser.add_argument("--seed", type=int, help="default: a new one each time")
    parser.add_argument("-d", "--device", default="cpu", help="cpu, cuda, cuda:1 and so on")
    parser.add_argument("--threads", type=int, help="default: all cores")
    parser.set_defaults(action=_generate)


def _generate(arguments: Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("tokenizers", "jinja2"))):
        raise OptionError("this command needs `pip install 'docc-core[text]'`")
    from docc.cli._text import Text

    generator = Generator(arguments.model, arguments.device)
    if arguments.threads is not None:
        generator.threads = arguments.threads
    text = Text(arguments.model.parent if arguments.model.is_file() else arguments.model)
    said = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    prompt, is_chat = text.prompt(said, arguments.system, arguments.raw)
    if (room := generator.max_length - len(prompt)) < 1:
        raise InputError(
            f"the prompt has {len(prompt)} tokens, and the model holds only "
            f"{generator.max_length} with its answer. Export it with a larger max_length."
        )
    limit = room if arguments.max_new_tokens is None else min(room, arguments.max_new_tokens)
    sampling = arguments.temperature, arguments.top_k, arguments.top_p, arguments.seed

    times, tokens = [time.perf_counter()], []

    def timed(stream: Iterable[int]) -> Iterator[int]:
        for token in stream:
            times.append(time.perf_counter())
            tokens.append(token)
            if token not in generator.stop_tokens:
                yield token

    stream = timed(generator.generate(prompt, limit, *sampling))
    try:
        for piece in text.pieces(stream, [] if is_chat else prompt):
            _write(piece)
    finally:
        _write("\n")
    if len(tokens) == room and tokens[-1] not in generator.stop_tokens:
        print(f"docc: stopped at the model's max_length of {generator.max_length}", file=sys.stderr)
    print(_rates(len(prompt), times), file=sys.stderr)


def _write(piece: str) -> None:
    """A model must not steer the terminal, nor fail on a character that the locale lacks."""
    if sys.stdout.isatty():
        piece = piece.translate(_CONTROLS)
    encoding = sys.stdout.encoding or "utf-8"
    print(piece.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _rates(prompt_length: int, times: list[float]) -> str:
    """`times` are those of the start and of each token. The first token comes from the prompt."""
    said = f"prompt: {prompt_length} tokens"
    if len(times) > 1:
        said += f", {prompt_length / (times[1] - times[0]):.1f} tokens/s"
    said += f"; generated: {len(times) - 1} tokens"
    if len(times) > 2:
        said += f", {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s"
    return said
