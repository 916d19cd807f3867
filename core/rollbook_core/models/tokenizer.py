"""Messages to ids for prompts, and ids to text for rewards. Sampled ids are never encoded again.

A prompt is made in three steps. Its messages are quoted (control_tokens.py), the chat template
renders them (chat_template.py), and the text is encoded, with any media tags expanded on the way
(vision/placeholders.py).
"""

import json
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

from rollbook_core.errors import ConfigError, DataError, GrammarError, ModelError, first_line
from rollbook_core.models.chat_template import ChatTemplate, after_leading_reasoning, opened_at_end
from rollbook_core.models.control_tokens import TOKEN_BREAK, ControlTokens
from rollbook_core.models.conversations import split_prefill, with_object_arguments
from rollbook_core.models.settings import check_template_kwargs
from rollbook_core.models.vision.families import family_of
from rollbook_core.models.vision.placeholders import PlaceholderExpander
from rollbook_core.parsing import replace_surrogates
from rollbook_core.types import Ids, Message, Schemas, as_messages

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_ANCHOR_CHARACTERS = 64  # more than any control token has


@dataclass(frozen=True, eq=False)
class Prompt:
    """The ids after which a model goes on.

    `lead` is the start of the reply that they already hold: a prefill, or an opened `<think>`.
    """

    ids: Ids
    lead: str = ""


class Tokenizer:
    def __init__(
        self,
        folder: Path,
        *,
        trust_remote_code: bool = False,
        template_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        try:
            self._inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise ModelError(f"model.name: cannot load {folder}: {first_line(error)}") from error
        config = config.get_text_config()
        self.context_length: int | None = getattr(config, "max_position_embeddings", None)
        self.vocabulary_size: int = config.vocab_size
        # It takes a second to build, so only on demand, and once for all copies of this tokenizer.
        self._for_grammars = cache(partial(_vocabulary_of, self._inner, self.vocabulary_size))
        self.family = family_of(folder)
        self._expander = PlaceholderExpander(self.family, TOKEN_BREAK) if self.family else None
        if self.family:
            self._inner.chat_template = _processors_template(folder) or self._inner.chat_template
        if not (has_template := self._inner.chat_template is not None):
            self.family = self._expander = None  # only a template can place pictures
        self.template = ChatTemplate.of(self._inner, self._expander) if has_template else None
        self.channels = self.template.channels if self.template else None
        self.controls = ControlTokens(folder, self._inner, self.template)
        self.eos_token_ids = self.controls.stop_ids
        try:
            self.template = self.with_kwargs(template_kwargs).template
        except DataError as error:
            raise ConfigError(f"data.{error}") from None

    def with_kwargs(self, kwargs: Mapping[str, object] | None) -> Self:
        """Return a tokenizer whose template also gets these variables, which win over its own."""
        if not kwargs:
            return self
        if not isinstance(kwargs, Mapping):
            raise DataError("chat_template_kwargs: it must map names to values.")
        if self.template is None:
            raise DataError("chat_template_kwargs: the model has no chat template to read them.")
        try:
            check_template_kwargs(kwargs)
        except ValueError as error:
            raise DataError(f"chat_template_kwargs: {error}") from None
        # A null is what Parquet gives a row for the keys of other rows.
        given = {k: self.controls.quote(v, "user") for k, v in kwargs.items() if v is not None}
        # A switch from the environment or a table is text, and to a template "false" is true.
        given |= {k: v.lower() == "true" for k, v in given.items() if _is_switch(v)}
        other = copy(self)
        other.template = replace(self.template, kwargs={**self.template.kwargs, **given})
        return other

    def prompt(self, messages: list[Message], tools: Schemas = (), prefill: str = "") -> Prompt:
        """Return the prompt for a reply to `messages`. No part of them may be lost on the way."""
        if self.template is None:
            return self._bare_prompt(messages, tools, prefill)
        tools = self.controls.quote(tools, "user")
        return self.prompt_of_quoted(self.quoted(messages), tools, prefill)

    def prompt_of_quoted(self, messages: list[Message], tools: Schemas, prefill: str) -> Prompt:
        assert self.template is not None
        text, lead = self.template.prompt(messages, tools, self._quote_as_assistant(prefill))
        self.template.refuse_omissions(messages, tools, text)
        return Prompt(self.encode_rendered(text), lead.replace(TOKEN_BREAK, ""))

    def encode_prompt(self, prompt: str | list[Message], system_prompt: str | None = None) -> Ids:
        """Return a prompt's ids. Text is sent as a user's message."""
        messages, prefill = split_prefill(as_messages(prompt, system_prompt))
        return self.prompt(messages, prefill=prefill).ids

    def encode_reply(self, messages: list[Message], tools: Schemas = (), prefill: str = "") -> Ids:
        """Return the ids that the model should sample for the last message, through its stop.

        After a prefill the message holds the rest of the reply, or all of it.
        """
        messages, tools = self.quoted(messages), self.controls.quote(tools, "user")
        prefill = self._quote_as_assistant(prefill)
        content = messages[-1]["content"]
        prompt, text = prefill, content.removeprefix(prefill) or content
        if self.template:
            prompt, lead = self.template.prompt(messages[:-1], tools, prefill)
            if prefill:
                # The reply has to write the space that a template trims off a prefill.
                trimmed = "" if lead[-1:].isspace() else prefill[len(prefill.rstrip()) :]
                text = trimmed + text + (self.template.after_reply(messages, tools) or "")
            else:
                text = self.template.reply(messages, tools, prompt, lead)
        ids = self.encode_rendered(text, after=prompt)
        # Sampling ends at the template's first stop token, and some go on to close the document.
        stops = self.controls.hidden_ids.intersection(self.eos_token_ids)
        if len(ends := np.flatnonzero(np.isin(ids, list(stops)))):
            return ids[: ends[0] + 1]
        end = self.controls.turn_end
        if messages[-1].get("tool_calls") and self.controls.call_end is not None:
            end = self.controls.call_end
        if len(self.without_eos(ids)) < len(ids) or end is None:
            return ids
        return np.append(ids, np.int32(end))

    def encode_conversation(self, messages: list[Message]) -> Ids:
        """Return the ids of a finished chat, of which only reasoning may be left out."""
        assert self.template is not None
        *asked, last = quoted = self.quoted(messages)
        text = self.template.render(quoted, add_generation_prompt=False)
        self.template.refuse_omissions(asked, (), text)
        # A template may take all before a second `</think>` for reasoning too.
        head, closed, rest = last["content"].partition("</think>")
        opened_by_prompt = closed and "<think>" not in head
        said = rest if opened_by_prompt else after_leading_reasoning(last["content"])
        if said.strip() not in text:
            raise DataError("the model's chat template leaves out part of the reply")
        return self.encode_rendered(text)

    def encode_text(self, text: str) -> Ids:
        """Encode text from outside, in which `<|im_end|>` and its like are mere characters."""
        return self.encode_rendered(self.controls.quote(text, "tool"), after="\n")

    def quoted(self, messages: list[Message]) -> list[Message]:
        """Return messages as the template is given them."""
        # Arguments are parsed first, as JSON can escape a token.
        return [self.controls.quote_message(with_object_arguments(each)) for each in messages]

    def encode_rendered(self, text: str, *, after: str = "") -> Ids:
        """Encode a template's output, which starts a sequence unless it comes `after` text."""
        if self._expander is None:
            return self._encode_pieces(text, after)
        text, pictures = self._expander.expand(text)
        return self._expander.with_placeholder_ids(self._encode_pieces(text, after), pictures)

    def completion(self, lead: str, reply: Ids) -> str:
        """Return a whole reply for rewards: with its tags, but no token that only frames a turn.

        Channels become tags, so that a reward reads every model's reply in the same way.
        """
        dividers = self.controls.divider_ids
        shown = reply[~np.isin(reply, list(self.controls.hidden_ids - dividers))]
        if self.channels is None:
            return self.decode_after(lead, shown)
        # Only tokens divide a reply. The same characters, as in a quotation, are text.
        text = lead
        for is_divider, group in groupby(shown.tolist(), key=dividers.__contains__):
            piece = self.decode_after(" ", np.array(list(group), np.int32))[1:]
            text += piece if is_divider else self.controls.quote_dividers(piece)
        return self.channels.to_tags(text).replace(TOKEN_BREAK, "")

    def decode_after(self, lead: str, tokens: Ids) -> str:
        """Return `lead` and the text of every token that follows it."""
        # SentencePiece would drop the space before text that starts a sequence.
        anchor = self._encode("a") if lead else tokens[:0]
        text = self.decode(np.concatenate([anchor, tokens]), keep_special=True)
        return lead + text.removeprefix(self.decode(anchor, keep_special=True))

    def decode(self, tokens: Ids, *, keep_special: bool = False) -> str:
        text = self._inner.decode(
            tokens.tolist(),
            skip_special_tokens=not keep_special,
            clean_up_tokenization_spaces=False,
        )
        return str(text)

    def without_eos(self, tokens: Ids) -> Ids:
        has_eos = len(tokens) and tokens[-1] in self.eos_token_ids
        return self.without_stop(tokens) if has_eos else tokens

    def without_stop(self, tokens: Ids) -> Ids:
        """Take off the token at which sampling stopped, unless it is a tag such as `</answer>`."""
        return tokens if tokens[-1] in self.controls.closing_tag_ids else tokens[:-1]

    def token_id(self, token: str | int) -> int | None:
        """Return the id of a token given by id or by text; None unless it is exactly one token."""
        if isinstance(token, int):
            return token if 0 <= token < self.vocabulary_size else None
        ids = self._encode(token)
        return int(ids[0]) if len(ids) == 1 else None

    def vocabulary(self) -> "LLTokenizer":
        """Return every token's bytes, as grammars read them and as vLLM builds them."""
        return self._for_grammars()

    def token_text(self, token_id: int) -> str:
        return self.decode(np.array([token_id]), keep_special=True)

    def _quote_as_assistant(self, text: str) -> str:
        return str(self.controls.quote(text, "assistant"))

    def _bare_prompt(self, messages: list[Message], tools: Schemas, prefill: str) -> Prompt:
        """Without a template, a prompt is its messages' text."""
        if tools or any(each.get("tool_calls") for each in messages):
            part = "the `tools`" if tools else "`tool_calls`"
            raise DataError(f"the model has no chat template by which to show {part}")
        texts = [each["content"] for each in self.quoted(messages)]
        text = "\n\n".join([*texts, self._quote_as_assistant(prefill)] if prefill else texts)
        # Keep the BOS that the tokenizer would add, but not an EOS, which would end the text.
        wrapped, bare = self._encode("a", add_special_tokens=True), self._encode("a")
        start = wrapped[: wrapped.tolist().index(bare[0])] if len(bare) else bare
        ids = np.concatenate([start, self.encode_rendered(text)])
        return Prompt(ids, prefill or opened_at_end(messages[-1]["content"]))

    def _encode_pieces(self, text: str, after: str) -> Ids:
        first, *others = text.split(TOKEN_BREAK)
        start = self._encode_after(after, first) if after else self._encode(first)
        return np.concatenate([start, *(self._encode_after("\n", each) for each in others)])

    def _encode_after(self, before: str, text: str) -> Ids:
        """SentencePiece adds a space at the start of a sequence, and may after a special token."""
        for anchor in (before[-_ANCHOR_CHARACTERS:], "\n", self._inner.eos_token or ""):
            head, ids = self._encode(anchor), self._encode(anchor + text)
            if np.array_equal(ids[: len(head)], head):  # else the two have merged
                return ids[len(head) :]
        return self._encode(text)

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> Ids:
        text = replace_surrogates(text)
        ids = self._inner.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return np.array(ids, np.int32)


def _vocabulary_of(inner: PreTrainedTokenizerBase, size: int) -> "LLTokenizer":
    from llguidance.hf import from_tokenizer  # which the self-test must run without

    try:
        return from_tokenizer(inner, max(size, len(inner)))
    except ValueError as error:
        raise GrammarError(f"llguidance cannot read the tokenizer: {first_line(error)}") from None


def _is_switch(value: object) -> bool:
    return isinstance(value, str) and value.lower() in ("true", "false")


def _processors_template(folder: Path) -> str | None:
    """Older checkpoints keep the template that knows of images apart from the tokenizer's."""
    path = folder / "chat_template.json"
    return json.loads(path.read_bytes()).get("chat_template") if path.exists() else None
