"""Measuring and cutting text in tokens. These calls block, so the agent runs them in threads."""

from pathlib import Path
from typing import Protocol

import numpy as np

from rollbook_core.errors import ConfigError, first_line
from rollbook_core.types import Ids


class TextTokenizer(Protocol):
    def encode_text(self, text: str) -> Ids: ...

    def decode(self, tokens: Ids) -> str: ...


class NamedTokenizer:
    """The summarising model's tokenizer, which needs no model beside it."""

    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer

        where, folder = f"browse_agent.tokenizer_path: {name}", Path(name).expanduser()
        if name.startswith((".", "/", "~")) and not folder.is_dir():
            raise ConfigError(f"{where} is not a folder.")
        try:
            self._inner = AutoTokenizer.from_pretrained(
                folder if folder.is_dir() else name,
                split_special_tokens=True,
                trust_remote_code=False,
            )
        except (OSError, ValueError) as error:
            raise ConfigError(f"{where} cannot be loaded: {first_line(error)}") from error
        # From a model's config alone, Transformers builds a tokenizer with no vocabulary.
        if not self.decode(self.encode_text("a")):
            raise ConfigError(f"{where} has no tokenizer files.")

    def encode_text(self, text: str) -> Ids:
        text = text.encode("utf-8", "replace").decode()
        return np.array(self._inner.encode(text, add_special_tokens=False, verbose=False), np.int32)

    def decode(self, tokens: Ids) -> str:
        return str(self._inner.decode(tokens.tolist()))


def cut(tokenizer: TextTokenizer, texts: list[str], limit: int) -> tuple[list[str], int]:
    """Cut the longest texts until all fit in `limit` tokens. Also return the uncut total."""
    encoded = [tokenizer.encode_text(text) for text in texts]
    lengths = [len(ids) for ids in encoded]
    longest = _fair_share(lengths, limit)
    kept = [
        # A cut inside a character decodes as U+FFFD.
        text if len(ids) <= longest else tokenizer.decode(ids[:longest]).rstrip("\ufffd")
        for text, ids in zip(texts, encoded, strict=True)
    ]
    return kept, sum(lengths)


def _fair_share(lengths: list[int], limit: int) -> int:
    """Return the largest cap on each length that keeps their sum within `limit`."""
    left = limit
    for place, length in enumerate(sorted(lengths)):
        if length > (share := left // (len(lengths) - place)):
            return share
        left -= length
    return limit
