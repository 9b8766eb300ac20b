"""From text to a generator's tokens and back, with the tokenizer and the template in its folder."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from jinja2 import TemplateError, ext, nodes, parser, sandbox
from tokenizers import Tokenizer

from docc.errors import FormatError, InputError
from docc.runtime.manifest import CHAT_TEMPLATE, TOKENIZER, read_extra, read_manifest


class Text:
    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        if (tokenizer := read_extra(folder, manifest, TOKENIZER)) is None:
            raise FormatError(f"{folder} has no tokenizer. Give one to export_generator.")
        try:
            self._tokenizer = Tokenizer.from_buffer(tokenizer)
        except ValueError as error:
            raise FormatError(f"{folder / TOKENIZER} needs a newer `tokenizers`: {error}") from None
        self._template = read_extra(folder, manifest, CHAT_TEMPLATE)
        self._special_tokens = manifest["generator"].get("special_tokens", {})

    def prompt(self, said: str, system: str | None, raw: bool) -> tuple[list[int], bool]:
        """The tokens, and whether they are a chat. A template writes its own special tokens."""
        if self._template is None and system is not None:
            raise InputError("the model has no chat template, and so takes no system prompt")
        if is_chat := self._template is not None and not raw:
            turns = {"system": system, "user": said}
            said = self._chat(
                [{"role": k, "content": v} for k, v in turns.items() if v is not None]
            )
        try:
            said.encode()
        except UnicodeEncodeError:
            raise InputError("the prompt is not valid UTF-8") from None
        return self._tokenizer.encode(said, add_special_tokens=not is_chat).ids, is_chat

    def _chat(self, messages: list[dict[str, str]]) -> str:
        """In the dialect that transformers gives to templates."""
        assert self._template is not None
        jinja = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation]
        )
        jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        jinja.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
        given = {"messages": messages, "tools": None, "documents": None, **self._special_tokens}
        try:
            template = jinja.from_string(self._template.decode())
            return template.render(given, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"the model's chat template failed: {error}") from None

    def pieces(self, tokens: Iterable[int], before: Sequence[int]) -> Iterator[str]:
        """The text that `tokens` add to those `before`, as soon as its characters are whole.

        A decoder drops a text's first space, so the last piece is decoded again with the next.
        """
        window = list(before)
        shown, waiting = self._tokenizer.decode(window), 0
        for token in tokens:
            window.append(token)
            text, waiting = self._tokenizer.decode(window), waiting + 1
            if len(text) > len(shown) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text[len(shown) :]
                window, waiting = window[-waiting:], 0
                shown = self._tokenizer.decode(window)
        # What is left may end in a character that was cut short.
        yield self._tokenizer.decode(window)[len(shown) :].rstrip("\N{REPLACEMENT CHARACTER}")


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
