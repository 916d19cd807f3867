"""Text to ids for prompts, and ids to text for people. Sampled ids never come back through here."""

import json
import re
import secrets
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer

from rollbook_core.errors import DataError, ModelError, first_line
from rollbook_core.records import Ids, Message, as_messages
from rollbook_core.vision.families import family_of
from rollbook_core.vision.spelling import Spelling

# Cuts a control token's text in two until it is encoded. Plain, so that templates leave it alone.
_CUT = f"cut{secrets.token_hex(12)}"


class Tokenizer:
    def __init__(self, folder: Path, *, trust_remote_code: bool = False) -> None:
        try:
            self._inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise ModelError(f"model.name: cannot load {folder}: {first_line(error)}") from error
        config = config.get_text_config()
        self.context_length: int | None = getattr(config, "max_position_embeddings", None)
        self.vocabulary_size: int = config.vocab_size
        self.eos_token_ids = _eos_token_ids(folder, self._inner.eos_token_id)
        self.family = family_of(folder)
        self._spelling = Spelling(self.family, _CUT) if self.family else None
        if self.family:
            self._inner.chat_template = _processors_template(folder) or self._inner.chat_template
            if not self.has_chat_template:
                raise ModelError(f"model.name: {folder} has no chat template to place images by.")

    @property
    def has_chat_template(self) -> bool:
        return self._inner.chat_template is not None

    def encode_prompt(self, prompt: str | list[Message], system_prompt: str | None = None) -> Ids:
        """Return the ids after which the model replies. Text is sent as a user's message."""
        messages = as_messages(prompt, system_prompt)
        if self._inner.chat_template is None:
            text = "\n\n".join(message["content"] for message in messages)
            return self._encode(text, add_special_tokens=True)
        return self.encode_rendered(self.render(messages, add_generation_prompt=True))

    def encode_reply(self, messages: list[Message]) -> Ids:
        """Return the ids that the model should sample for the last message, through its EOS."""
        text = content = messages[-1]["content"]
        if self._inner.chat_template is not None:
            before = self.render(messages[:-1], add_generation_prompt=True)
            text = _continuation(
                before, self.render(messages, add_generation_prompt=False), content
            )
        ids = self.encode_rendered(text)
        # Sampling stops at the template's first EOS, and some go on to close the document.
        own = np.isin(self._encode(content), self.eos_token_ids).sum()
        if len(ends := np.flatnonzero(np.isin(ids, self.eos_token_ids))[own:]):
            return ids[: ends[0] + 1]
        if len(self.without_eos(ids)) < len(ids):
            return ids
        eos = self._inner.eos_token_id
        return ids if eos is None else np.append(ids, np.int32(eos))

    def encode_text(self, text: str) -> Ids:
        """Encode text from outside, in which `<|im_end|>` and its like are mere characters."""
        return self.encode_rendered(self.quote(text), continues=True)

    def quote(self, text: str) -> str:
        """Mark text from outside, so that `encode_rendered` finds no control token in it."""
        return self._control_starts.sub(rf"\g<0>{_CUT}", text)

    def encode_rendered(self, text: str, *, continues: bool = False) -> Ids:
        """Encode a template's output, which either starts a sequence or continues one."""
        if self._spelling is None:
            return self._encode_pieces(text, continues)
        text, pictures = self._spelling.spelled_out(text)
        return self._spelling.marked(self._encode_pieces(text, continues), pictures)

    def _encode_pieces(self, text: str, continues: bool) -> Ids:
        first, *others = text.split(_CUT)
        start = self._encode_continuation(first) if continues else self._encode(first)
        return np.concatenate([start, *map(self._encode_continuation, others)])

    def decode(self, tokens: Ids, *, keep_special: bool = False) -> str:
        return str(self._inner.decode(tokens.tolist(), skip_special_tokens=not keep_special))

    def without_eos(self, tokens: Ids) -> Ids:
        return tokens[:-1] if len(tokens) and tokens[-1] in self.eos_token_ids else tokens

    def token_id(self, token: str | int) -> int | None:
        """Return the id of a token given by id or by text; None unless it is exactly one token."""
        if isinstance(token, int):
            return token if 0 <= token < self.vocabulary_size else None
        ids = self._encode(token)
        return int(ids[0]) if len(ids) == 1 else None

    def render(
        self, messages: list[Message], *, add_generation_prompt: bool, tools: Any = None
    ) -> str:
        given = self._spelling.for_template(messages) if self._spelling else messages
        try:
            text: str = self._inner.apply_chat_template(
                given, tools=tools, add_generation_prompt=add_generation_prompt, tokenize=False
            )
        except (TemplateError, TypeError) as error:
            raise DataError(f"the model's chat template refuses it: {error}") from error
        return self._spelling.with_spots(text, messages) if self._spelling else text

    @cached_property
    def _control_starts(self) -> re.Pattern[str]:
        """Match the first character of every added token, those that are not `special` too."""
        tokens = [t for t in self._inner.get_added_vocab() if len(t) > 1 and not t.isspace()]
        starts = (f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens)
        return re.compile("|".join(starts) or "(?!)")

    def _encode_continuation(self, text: str) -> Ids:
        # SentencePiece would put a space before text that starts a sequence.
        anchor = self._inner.eos_token or ""
        ids = self._encode(anchor + text)
        anchored = len(ids) and ids[0] == self._inner.eos_token_id
        return ids[1:] if anchor and anchored else self._encode(text)

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> Ids:
        # JSON can spell half a surrogate pair, which no tokenizer accepts.
        text = text.encode("utf-8", "replace").decode()
        ids = self._inner.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return np.array(ids, np.int32)


def _continuation(prompt: str, whole: str, content: str) -> str:
    """Return what a model writes after `prompt`, for a reply that is rendered as `whole`."""
    if whole.startswith(prompt):
        return whole.removeprefix(prompt)
    if not prompt.rstrip().endswith("<think>"):
        return content
    # The prompt has opened the reasoning, so the reply only closes it.
    reasoning = content.lstrip().removeprefix("<think>").lstrip()
    return reasoning if "</think>" in content else f"</think>\n\n{content}"


def _processors_template(folder: Path) -> str | None:
    """Older checkpoints keep the template that knows of images apart from the tokenizer's."""
    path = folder / "chat_template.json"
    return json.loads(path.read_bytes()).get("chat_template") if path.exists() else None


def _eos_token_ids(folder: Path, from_tokenizer: int | None) -> tuple[int, ...]:
    """Return the model's stop tokens: all that Rollbook takes from its generation config."""
    path = folder / "generation_config.json"
    listed = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
    ids = [*listed, from_tokenizer] if isinstance(listed, list) else [listed, from_tokenizer]
    return tuple(sorted({token for token in ids if token is not None}))
