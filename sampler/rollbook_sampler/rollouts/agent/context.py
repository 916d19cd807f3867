"""What a model sees in an episode, as ids, and the rows that record it.

The context grows by appending the sampled ids of a reply, and then the template's bridge to the
next reply. Text is never turned back into ids. So each turn's prompt begins with the previous
turn's ids exactly, the prefix cache can serve it, and the learner trains on the episode as one row.

A rewrite, such as a summary or a new list of tools, builds the context again. The replies that stay
keep their sampled ids. The context then no longer continues the last row, so a new row begins.
One also begins where the template puts another token in place of a reply's stop token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rollbook_core.errors import DataError
from rollbook_core.models.prefix_tree import shared_length
from rollbook_core.models.vision.media_tags import pictures_in, readable
from rollbook_core.teaching import with_hint
from rollbook_core.types import Experts, Ids, MediaItem, Message, Opening, Row, Schemas, Span
from rollbook_sampler.rollouts.agent.chat import Chat
from rollbook_sampler.rollouts.prompting import without_hints

_MESSAGES_KEPT, _MAX_MESSAGES_DISCARDED = 10, 15


@dataclass(frozen=True, eq=False)
class _Exchange:
    """A reply, and the messages that followed it."""

    text: str
    ids: Ids | None  # None if the model did not write it
    responses: tuple[Message, ...] = ()
    follows_prefill: bool = False

    @property
    def messages(self) -> list[Message]:
        return [{"role": "assistant", "content": self.text}, *self.responses]


class Context:
    """`tokens` are the next prompt, and `lead` is the start of the reply that they hold."""

    def __init__(
        self,
        chat: Chat,
        prompt: list[Message],
        tools: Schemas,
        hints: Sequence[str] = (),
        prefill: str = "",
        teacher_hint: str | None = None,
    ) -> None:
        self._teacher_hint = teacher_hint
        self._chat, self._hints, self._prefill = chat, list(hints), prefill
        self.prompt, self.tools = prompt, tools
        self.rows: list[Row] = []
        self.pictures: tuple[MediaItem, ...] = pictures_in(prompt)  # all that it has ever held
        self._rebuild([], prefill)

    @property
    def messages(self) -> list[Message]:
        return [*as_text(self.prompt), *self.since_prompt]

    @property
    def since_prompt(self) -> list[Message]:
        return as_text([each for exchange in self._exchanges for each in exchange.messages])

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]

    def count_repeats(self, text: str) -> int:
        return sum(exchange.text.strip() == text.strip() for exchange in self._exchanges)

    def record(self, reply: Ids, spans: Sequence[Span], experts: Experts | None = None) -> None:
        """Add a reply to the last row, or start a row if the context is no longer that one's."""
        last = self.rows[-1] if self.rows else None
        continues = last and shared_length(last.tokens, self.tokens) == len(last.tokens)
        tokens = np.concatenate([self.tokens, reply])
        row = Row(tokens, tuple(spans), self._unhinted, experts=experts, hinted=self._hinted)
        self.rows.append(row.after(self.rows.pop()) if continues else row)

    def append(self, text: str, reply: Ids, responses: Sequence[Message]) -> None:
        self.pictures = tuple(dict.fromkeys(self.pictures + pictures_in(responses)))
        is_first = len(self.rows) == 1 and len(self.rows[0].turns) == 1
        self._append(_Exchange(text, reply, tuple(responses), follows_prefill=is_first))

    def discard_tool_messages(self) -> None:
        """Remove them, and the newest of the other messages beyond ten, at most fifteen."""
        exchanges = [
            replace(each, responses=tuple(m for m in each.responses if m["role"] != "tool"))
            for each in self._exchanges
        ]
        left = len(self.prompt) + sum(len(each.messages) for each in exchanges)
        for _ in range(min(_MAX_MESSAGES_DISCARDED, left - _MESSAGES_KEPT)):
            if exchanges and (last := exchanges.pop()).responses:
                exchanges.append(replace(last, responses=last.responses[:-1]))
        self._rebuild(exchanges)

    def replace_by_summary(self, summary: str) -> None:
        self._rebuild([_Exchange(summary, None)])

    def replace_tools(self, tools: Schemas) -> None:
        self.tools = tools
        self._rebuild(self._exchanges)

    def replace_history(self, messages: list[Message]) -> None:
        """Take a tool's version of the conversation. Replies that it kept keep their ids."""
        messages = [each | {"content": _text_of(each.get("content"))} for each in messages]
        sampled = {exchange.text: exchange for exchange in self._exchanges}
        roles = [message["role"] for message in messages]
        if roles[:1] in ([], ["assistant"]):
            raise DataError("a tool replaced the history by one that has no prompt")
        start = _shared_messages(as_text(self.prompt), messages)
        replies = (i for i in range(start, len(roles)) if roles[i] == "assistant")
        first_reply = next(replies, len(roles))
        exchanges: list[_Exchange] = []
        for message in messages[first_reply:]:
            if message["role"] == "assistant":
                text = message["content"]
                exchanges.append(replace(sampled.get(text, _Exchange(text, None)), responses=()))
            else:
                last = exchanges.pop()
                exchanges.append(replace(last, responses=(*last.responses, message)))
        self.prompt = [*self.prompt[:start], *map(self._chat.quoted, messages[start:first_reply])]
        self._rebuild(exchanges)

    def _append(self, exchange: _Exchange) -> None:
        chat, reply = self._chat, exchange.ids
        if reply is None:
            reply = chat.unsampled_reply(exchange.text.removeprefix(self.lead))
        responses = chat.quoted(list(exchange.responses))
        added = chat.through_responses(reply, responses, self.messages, self.tools)
        self.tokens: Ids = np.concatenate([self.tokens, added.ids])
        self.lead: str = added.lead
        self._exchanges.append(exchange)

    def _rebuild(self, exchanges: list[_Exchange], prefill: str = "") -> None:
        if exchanges and exchanges[0].follows_prefill:
            prefill = self._prefill
        self._exchanges: list[_Exchange] = []
        opening = self._chat.opening(self.prompt, self.tools, prefill)
        self.tokens, self.lead = opening.ids, opening.lead

        def instead(prompt: list[Message]) -> Opening | None:
            if prompt == self.prompt:
                return None
            return Opening(len(opening.ids), self._chat.opening(prompt, self.tools, prefill).ids)

        self._unhinted = instead(without_hints(self._hints, self.prompt))
        self._hinted = instead(with_hint(self.prompt, self._teacher_hint))
        for exchange in exchanges:
            self._append(exchange)


def as_text(messages: list[Message]) -> list[Message]:
    """Return messages for tools and summarisers, which are not shown pictures."""
    return [each | {"content": readable(each["content"])} for each in messages]


def _text_of(content: str | list[object] | None) -> str:
    if isinstance(content, list):
        return "".join(str(p.get("text", "") if isinstance(p, dict) else p) for p in content)
    return content or ""


def _shared_messages(left: list[Message], right: list[Message]) -> int:
    pairs = zip(left, right, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(left), len(right)))
