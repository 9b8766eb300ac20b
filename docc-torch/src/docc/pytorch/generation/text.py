"""What a generator's folder holds beside the model: where to stop, and how text becomes tokens."""

from __future__ import annotations

import json
import os
import warnings
from typing import Any

import numpy as np

from docc.errors import DoccWarning, OptionError
from docc.exporter import Extras
from docc.runtime.manifest import CHAT_TEMPLATE, TOKENIZER


def generator_extras(model: Any, tokenizer: Any, max_length: int) -> Extras:
    """`tokenizer` is one of `transformers` or of `tokenizers`, or the name or folder of one.

    None stands for the model's own, if it was loaded by name or from a folder.
    """
    config = getattr(model, "generation_config", None) or model.config
    stops = getattr(config, "eos_token_id", None)
    settings: dict[str, Any] = {
        "max_length": int(max_length),
        "stop_tokens": [] if stops is None else np.ravel(stops).tolist(),
    }
    if tokenizer is None:
        tokenizer = _own_tokenizer(model)
    elif isinstance(tokenizer, str | os.PathLike):
        tokenizer = _load(tokenizer)
    files = {}
    if tokenizer is not None:
        files[TOKENIZER] = _serialised(tokenizer)
        settings["special_tokens"] = dict(getattr(tokenizer, "special_tokens_map", {}))
        template = getattr(tokenizer, "chat_template", None)
        if template := template.get("default") if isinstance(template, dict) else template:
            files[CHAT_TEMPLATE] = template.encode()
    return Extras(files, {"generator": settings})


def _own_tokenizer(model: Any) -> Any:
    if not (name := getattr(model, "name_or_path", "")):
        return None
    try:
        return _load(name, getattr(model.config, "_commit_hash", None))
    except OptionError as error:
        message = f"{error}. The export takes and gives only token ids unless you pass `tokenizer`."
        warnings.warn(message, DoccWarning, stacklevel=4)
        return None


def _load(name: str | os.PathLike[str], revision: str | None = None) -> Any:
    import transformers

    loader: Any = transformers.AutoTokenizer
    try:
        tokenizer = loader.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:  # It has no error type of its own.
        reason = str(error).strip().partition("\n")[0].rstrip(".:")
        raise OptionError(f"cannot load the tokenizer of {name}: {reason}") from None
    # Without a tokenizer's files, transformers makes an empty one of the model's usual class.
    if len(tokenizer.get_vocab().keys() - tokenizer.all_special_tokens) <= 1:
        raise OptionError(f"{name} has no tokenizer")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise OptionError(f"the tokenizer of {name} cannot be saved as {TOKENIZER}")
    return tokenizer


def _serialised(tokenizer: Any) -> bytes:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise OptionError(
            "tokenizer must be a `tokenizers.Tokenizer`, a transformers tokenizer that is built on "
            f"one, or the name or folder of one, not {type(tokenizer).__name__}"
        )
    # A tokenizer remembers these two from its last call, and they would change a prompt.
    content = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()
