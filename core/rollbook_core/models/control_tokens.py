"""Which of a model's tokens steer a conversation, and how text is kept from becoming them.

A tokenizer turns the characters `<|im_end|>` into the control token wherever they occur, so a task
or a tool's result could end its turn and forge the next. To prevent that, text is *quoted* before
the chat template sees it: a random `TOKEN_BREAK` goes after the first character of each control
token in it. The template carries the break along like any other letters. The tokenizer then splits
there and encodes the two sides apart, so they come out as ordinary tokens.

How much is quoted depends on the author. The assistant may not write the tokens that frame a turn,
a user may not write any special token either, and a tool may write no markup at all. Which tokens
frame a turn is found by rendering trial conversations, and by reading the model's configs.
"""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from transformers import PreTrainedTokenizerBase

from rollbook_core.errors import DataError
from rollbook_core.models.chat_template import (
    QUESTION,
    REASONING_TAG,
    SENTINEL,
    SENTINEL_REPLY,
    ChatTemplate,
)
from rollbook_core.types import Message

TOKEN_BREAK = f"cut{secrets.token_hex(12)}"

# Who wrote a text: the model's side of a chat, the side that asks, or a tool.
Author = Literal["assistant", "user", "tool"]

_SENTINEL_QUESTION: Message = {"role": "user", "content": SENTINEL}
_CALL = {"id": "call00001", "type": "function", "function": {"name": SENTINEL, "arguments": {}}}
_CALLED = [QUESTION, SENTINEL_REPLY | {"content": "", "tool_calls": [_CALL]}]
_RESULT = {"role": "tool", "tool_call_id": "call00001", "name": "a", "content": "."}
_MARKUP = re.compile(r"[<\[◁｜].*[>\]▷｜]")  # as opposed to added words or spaces
_PLAIN_TAG = re.compile(r"</?\w+>")
_CLOSING_TAG = re.compile(r"</[\w:]+>|\[/\w+\]")
_ANSWER_TAGS = ("<answer>", "</answer>")


class ControlTokens:
    """The flag `special` does not tell: DeepSeek's roles lack it, and `<think>` may have it."""

    def __init__(
        self, folder: Path, inner: PreTrainedTokenizerBase, template: ChatTemplate | None
    ) -> None:
        self._template, self._ids = template, inner.get_added_vocab()
        added = inner.added_tokens_decoder.values()
        self._special = {t.content for t in added if t.special} | set(inner.all_special_tokens)
        markup = self._special | set(filter(_MARKUP.fullmatch, self._ids))
        markup = {token for token in markup if token in self._ids and not token.isspace()}
        self._markup = _any_of(markup)
        # A reply may hold these, whatever the template does with them.
        reply_tags = {t for t in markup if REASONING_TAG.fullmatch(t) or t in _ANSWER_TAGS}
        reply_tags |= markup & {"<|channel>"}  # Gemma's tag is this token and a word
        self._framing = markup - reply_tags
        channels = template.channels if template else None
        self._dividers = markup.intersection(channels.tokens if channels else ())
        self.divider_ids = frozenset(self._ids[token] for token in self._dividers)

        configs = _configs(folder)
        written = self._turn_end_tokens()
        declared = _declared_stops(folder, configs, inner)
        self.stop_ids = tuple(sorted({*declared, *(self._ids[token] for token in written)}))
        # What ends a reply where the template writes nothing after it.
        candidates = [*map(self._ids.get, written), inner.eos_token_id, *declared]
        self.turn_end: int | None = next((i for i in candidates if i is not None), None)
        self.closer_ids = self._stops_that_close_a_reply()
        self.call_end = self._call_end_id()
        if self.call_end is not None:
            self.stop_ids = tuple(sorted({*self.stop_ids, self.call_end}))
            if self.call_end not in map(self._ids.get, written):
                self.closer_ids -= {self.call_end}

        # A tag such as `</code>` may stop sampling, and is still part of the reply.
        tags = {self._ids[t] for t in markup - {"</s>", *written} if _CLOSING_TAG.fullmatch(t)}
        named = {inner.bos_token_id, inner.eos_token_id, inner.pad_token_id, inner.unk_token_id}
        named |= set(self.stop_ids) - tags
        named |= {i for config in configs for i in _token_ids_named_in(config)}
        between, around_roles, around_results = self._written_around_messages()
        turns = between | {t for t in self._framing if self._ids[t] in named}
        # A prompt may speak of `<tool_response>`, and a template may look for it there.
        spoken_of = set(filter(_PLAIN_TAG.fullmatch, around_results)) - self._special
        frame = turns | around_roles | (self._dividers - reply_tags) | (around_results - spoken_of)
        self.hidden_ids = frozenset(self._ids[token] for token in turns)
        self.closing_tag_ids = frozenset(
            self._ids[token] for token in markup - turns if _CLOSING_TAG.fullmatch(token)
        )
        self._spelled_dividers = _starts_of(self._dividers | turns)
        self._starts: dict[Author, re.Pattern[str]] = {
            "assistant": _starts_of(frame),
            "user": _starts_of(frame | (self._special & markup)),
            "tool": _starts_of(markup),
        }

    def quote(self, value: Any, author: Author) -> Any:
        """Break, in text or in any JSON value, the tokens that `author` may not write."""
        if isinstance(value, dict):
            return {self.quote(k, author): self.quote(v, author) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote(each, author) for each in value]
        return (
            self._starts[author].sub(rf"\g<0>{TOKEN_BREAK}", value)
            if isinstance(value, str)
            else value
        )

    def quote_dividers(self, text: str) -> str:
        """Break what looks like a channel's token, in text that was decoded from other tokens."""
        return self._spelled_dividers.sub(rf"\g<0>{TOKEN_BREAK}", text)

    def is_markup(self, token: str) -> bool:
        return token in self._ids and bool(self._markup.fullmatch(token))

    def quote_message(self, message: Message) -> Message:
        role = message["role"]
        author: Author = role if role in ("assistant", "tool") else "user"
        quoted: Message = self.quote(message, author)
        return quoted

    def _turn_end_tokens(self) -> list[str]:
        """Return the tokens with which the template ends a reply that is the last, or is not."""
        prompt = self._rendered([QUESTION], add_generation_prompt=True)
        last = self._rendered([QUESTION, SENTINEL_REPLY])
        earlier = self._rendered([QUESTION, SENTINEL_REPLY, QUESTION])
        after_user = self._tokens_after_sentinel(self._rendered([_SENTINEL_QUESTION]))[:1]
        runs = [self._tokens_after_sentinel(last), self._tokens_after_sentinel(earlier)]
        if self._dividers:
            return [token for token in runs[0] if token not in self._dividers][:1]
        header = last.partition(SENTINEL)[0].removeprefix(prompt) if last.startswith(prompt) else ""
        if self._framing_in(header):
            # The model writes headers itself, as for channels, so a reply has several messages.
            return [token for token in runs[0][:1] if token not in after_user]
        # Of `<|END_RESPONSE|><|END_OF_TURN_TOKEN|>`, the one that also ends a user's turn.
        return [next((t for t in after_user if t in run), run[0]) for run in runs if run]

    def _call_end_id(self) -> int | None:
        """Return the token at which a model waits for a result, if the template writes calls."""
        _, found, rest = self._rendered(_CALLED).partition(SENTINEL)
        answered = self._rendered([*_CALLED, _RESULT | {"content": SENTINEL}])
        gap, shown, _ = answered.partition(SENTINEL)[2].rpartition(SENTINEL)
        if not (found and shown):
            return None
        after_call, before_result = (
            [self._ids[token] for token in self._markup.findall(text) if token in self._framing]
            for text in (rest, gap)
        )
        if stops := [each for each in before_result if each in self.stop_ids]:
            return stops[0]
        if self.closer_ids:  # then a call is closed too, as by gpt-oss's `<|call|>`
            is_last = after_call and self._markup.split(rest)[-1].strip() == ""
            return after_call[-1] if is_last else None
        # The next speaker's token ends it, such as GLM's `<|observation|>`.
        return next(iter(before_result[len(after_call) :]), None)

    def _stops_that_close_a_reply(self) -> frozenset[int]:
        """None do where a reply ends with the next speaker's token, such as GLM's `<|user|>`."""
        run = self._tokens_after_sentinel(self._rendered([QUESTION, SENTINEL_REPLY]))
        stops = [token for token in run if self._ids[token] in self.stop_ids]
        if not (stops and self._template):
            return frozenset()
        known = {stops[0], *self._framing_in(self._template.source)}
        return frozenset(self._ids[token] for token in known).intersection(self.stop_ids)

    def _written_around_messages(self) -> tuple[set[str], set[str], set[str]]:
        """Return the tokens between turns, those of any role's message, and those of results."""
        if self._template is None:
            return set(), set(), set()
        if not (chat := self._rendered([_SENTINEL_QUESTION, SENTINEL_REPLY, QUESTION])):
            return set(), set(), self._framing_in(self._template.source)
        roles = [
            chat,
            self._rendered([QUESTION], add_generation_prompt=True),
            self._rendered([{"role": "system", "content": "."}, QUESTION]),
            self._rendered([{"role": "developer", "content": "."}, QUESTION]),
        ]
        results = self._framing_in(self._rendered([*_CALLED, _RESULT]))
        results -= self._framing_in(self._rendered(_CALLED))
        results |= self._framing_in(self._rendered([QUESTION, SENTINEL_REPLY, _RESULT]))
        return (
            self._framing_in(chat.partition(SENTINEL)[2]),
            self._framing_in("".join(roles)),
            results,
        )

    def _rendered(self, messages: list[Message], *, add_generation_prompt: bool = False) -> str:
        with suppress(DataError):
            if self._template:
                return self._template.render(messages, add_generation_prompt=add_generation_prompt)
        return ""

    def _framing_in(self, text: str) -> set[str]:
        return self._framing.intersection(self._markup.findall(text))

    def _tokens_after_sentinel(self, text: str) -> list[str]:
        """Return the framing tokens that follow the sentinel before any word does."""
        rest, run = text.partition(SENTINEL)[2], []
        while found := self._markup.match(rest := rest.lstrip()):
            run.append(found[0])
            rest = rest[found.end() :]
        return [token for token in run if token in self._framing]


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Match each token's first character. They are grouped by it, as there may be thousands."""
    groups = groupby(sorted(token for token in tokens if len(token) > 1), key=lambda t: t[0])
    starts = (
        f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in group)})"
        for first, group in groups
    )
    return re.compile("|".join(starts) or "(?!)")


def _read_config(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _configs(folder: Path) -> list[dict[str, Any]]:
    """Read config.json as it is, since a config class would fill in another model's ids."""
    config = _read_config(folder / "config.json")
    nested = (config.get(key) for key in ("text_config", "llm_config", "language_config"))
    return [config, *(each for each in nested if isinstance(each, dict))]


def _ids_in(value: object) -> list[int]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, int) and each >= 0]


def _token_ids_named_in(config: dict[str, object]) -> Iterator[int]:
    for key, value in config.items():
        if re.fullmatch(r"(bos|pad|image|video|audio|vision)\w*_token_(id|index)", key):
            yield from _ids_in(value)


def _declared_stops(
    folder: Path, configs: list[dict[str, Any]], inner: PreTrainedTokenizerBase
) -> list[int]:
    generation, added = _read_config(folder / "generation_config.json"), inner.get_added_vocab()
    stops = _ids_in(generation.get("eos_token_id"))
    older = [i for config in configs for i in _ids_in(config.get("eos_token_id"))]
    # Beside a generation config, an ordinary token in config.json is left over from another model.
    stops += [i for i in older if i in added.values()] if stops else older
    texts = generation.get("stop_strings") or []
    stops += [added[t] for t in ([texts] if isinstance(texts, str) else texts) if t in added]
    return stops + _ids_in(inner.eos_token_id)
