"""Replies that are divided into channels: one for reasoning, one for the answer, one for calls.

Most models put their reasoning between tags such as `<think>`, and the rest of a reply is the
answer. The models here give each part a header of special tokens instead. Rewards, environments
and task files know nothing of those, so this file translates: `to_tags` turns a reply into
`<think>…</think>answer`, and `write` turns reasoning and an answer into the model's own text.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import groupby
from typing import Literal, NamedTuple

Kind = Literal["reasoning", "answer", "call"]


class Part(NamedTuple):
    kind: Kind
    text: str
    is_closed: bool  # the reply goes on after it
    recipient: str = ""  # of a call


class Channels(ABC):
    name: str
    signs: tuple[str, ...]  # a chat template that holds all of these writes this format
    tokens: tuple[str, ...]  # those that divide a reply, so that none of them ends it
    end_message: str | None = None  # the divider that also closes a message in a chat's history
    begin_reasoning: str
    end_reasoning: str
    begin_answer: str = ""

    @abstractmethod
    def parts(self, reply: str) -> Iterator[Part]:
        """Divide a reply, which may be cut off anywhere, in linear time."""

    def to_tags(self, reply: str) -> str:
        shown = []
        for kind, group in groupby(self.parts(reply), key=lambda part: part.kind):
            parts = list(group)
            text = "\n".join(part.text for part in parts if part.text)
            if kind == "reasoning":
                # Reasoning that spells out the closing tag must not pass for the answer.
                text = text.replace("</think>", "</ think>")
                shown.append(f"<think>{text}{'</think>' if parts[-1].is_closed else ''}")
            elif kind == "call":
                shown += [f"<tool_call>{p.recipient}\n{p.text}</tool_call>" for p in parts]
            else:
                shown.append(text)
        return "".join(shown)

    def write(self, reasoning: str, answer: str | None) -> str:
        """Return the start of a reply. If `answer` is None, the reasoning is left open."""
        if answer is None:
            return self.begin_reasoning + reasoning
        thought = self.begin_reasoning + reasoning + self.end_reasoning if reasoning else ""
        return thought + self.begin_answer + answer


class _Messages(Channels):
    """A reply is a series of messages. The prompt has begun the first one's header."""

    starts: tuple[str, ...]  # the tokens that begin a message or end the one before
    _header_end = re.compile(r"<\|message\|>")

    @abstractmethod
    def kind_of(self, header: str) -> tuple[Kind, str]:
        """Return what a message is, and its recipient."""

    def parts(self, reply: str) -> Iterator[Part]:
        any_token = re.compile("|".join(map(re.escape, self.tokens)))
        messages = re.split("|".join(map(re.escape, self.starts)), reply)
        for place, message in enumerate(messages):
            is_closed = place + 1 < len(messages)
            if found := self._header_end.search(message):
                kind, recipient = self.kind_of(message[: found.end()])
                # A header in the middle of a message would have the rest be of another kind.
                body = any_token.split(message[found.end() :], maxsplit=1)[0]
                yield Part(kind, body, is_closed, recipient)
            elif place == 0 and not (any_token.search(message) or message.startswith(" to=")):
                yield Part("answer", message, is_closed)  # as after a prefill


def _recipient(header: str) -> str:
    found = re.search(r"\bto=([^\s<]*+)", header)
    return found[1] if found else ""


class Harmony(_Messages):
    """gpt-oss. Only the final channel is meant for the user."""

    name = "harmony"
    signs = ("<|channel|>", "<|message|>")
    starts = ("<|start|>", "<|end|>", "<|call|>")
    tokens = ("<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>")
    end_message = "<|end|>"
    begin_reasoning = "<|channel|>analysis<|message|>"
    end_reasoning = "<|end|><|start|>assistant"
    begin_answer = "<|channel|>final<|message|>"

    def kind_of(self, header: str) -> tuple[Kind, str]:
        if (recipient := _recipient(header)) not in ("", "assistant", "user"):
            return "call", recipient.removeprefix("functions.")
        return ("answer" if "<|channel|>final" in header else "reasoning"), ""


class Muse(_Messages):
    """Muse Glimmer and Muse Spark, which reason in messages to themselves."""

    name = "muse"
    signs = ("to=self", "<|message|>")
    starts = ("<|start|>", "<|eom|>")
    tokens = (*starts, "<|message|>")
    begin_reasoning = " to=self<|message|>"
    end_reasoning = "<|eom|><|start|>assistant"
    begin_answer = " to=user<|message|>"

    def kind_of(self, header: str) -> tuple[Kind, str]:
        if (recipient := _recipient(header)) == "user":
            return "answer", ""
        if recipient in ("", "self", "commentary", "developer"):
            return "reasoning", ""
        return "call", recipient


class Inkling(_Messages):
    name = "inkling"
    begin_reasoning = "<|content_thinking|>"
    end_reasoning = "<|end_message|><|message_model|>"
    begin_answer = "<|content_text|>"
    begin_call = "<|content_invoke_tool_json|>"
    signs = ("<|message_model|>", begin_reasoning)
    starts = ("<|message_model|>", "<|end_message|>")
    tokens = (*starts, begin_reasoning, begin_answer, begin_call)
    _header_end = re.compile(r"<\|content_(?:thinking|text|invoke_tool_json)\|>")

    def kind_of(self, header: str) -> tuple[Kind, str]:
        if header.endswith(self.begin_call):
            return "call", header.removesuffix(self.begin_call).strip()
        return ("answer" if header.endswith(self.begin_answer) else "reasoning"), ""


class Gemma4(Channels):
    """Only reasoning has a channel. Calls stand amid the answer, as they do for most models."""

    name = "gemma4"
    signs = tokens = ("<|channel>", "<channel|>")
    begin_reasoning = "<|channel>thought\n"
    end_reasoning = "\n<channel|>"

    def parts(self, reply: str) -> Iterator[Part]:
        first, *others = reply.split("<|channel>")
        thought, closed, said = first.rpartition("<channel|>")
        if closed:
            yield Part("reasoning", thought.replace(closed, ""), is_closed=True)
        if said:
            yield Part("answer", said, bool(others))
        for each in others:
            thought, closed, said = each.removeprefix("thought").partition("<channel|>")
            yield Part("reasoning", thought, bool(closed))
            if said:
                yield Part("answer", said.replace(closed, ""), is_closed=True)


CHANNELS: tuple[Channels, ...] = (Harmony(), Muse(), Inkling(), Gemma4())


def channels_of(template: str) -> Channels | None:
    return next((each for each in CHANNELS if all(sign in template for sign in each.signs)), None)
