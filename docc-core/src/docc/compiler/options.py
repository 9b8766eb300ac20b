"""The choices that change what the compiler builds."""

from __future__ import annotations

from dataclasses import dataclass

from docc.errors import OptionError

PRECISIONS = ("bf16", "int8", "int4")
"""What `quantize` may be, besides None."""


@dataclass(frozen=True)
class Options:
    math: str = "fast"
    tune: bool = False
    quantize: str | None = None

    def __post_init__(self) -> None:
        if self.math not in ("fast", "strict"):
            raise OptionError(f'math must be "fast" or "strict", but is {self.math!r}')
        if not isinstance(self.tune, bool):
            raise OptionError(f"tune must be True or False, but is {self.tune!r}")
        if self.quantize is not None and self.quantize not in PRECISIONS:
            known = ", ".join(f'"{name}"' for name in PRECISIONS)
            raise OptionError(f"quantize must be None or one of {known}, but is {self.quantize!r}")
