"""From a reply's tokens to the message that the agent gets, whole or while it is being sampled.

What has been streamed cannot be taken back. So a draft leaves out whatever may yet turn out to be a
stop text, a call, a reasoning tag or part of a character, and the whole message begins with it.
"""

from collections.abc import Sequence

from rollbook_core.models.chat_template import REASONING_TAG, after_leading_reasoning
from rollbook_core.models.replies import REASONING_TAGS
from rollbook_core.types import Ids, Message
from rollbook_sampler.rollouts.agent.chat import Chat
from rollbook_sampler.tool_parsers import Call
from rollbook_sampler.tools.tool import json_text
from rollbook_storage.db.columns import JsonObject


class MessageWriter:
    def __init__(self, chat: Chat, request: JsonObject, lead: str, *, has_prefill: bool) -> None:
        """`lead` is the start of the reply that the prompt holds."""
        self._tokenizer, self._lead, self._has_prefill = chat.tokenizer, lead, has_prefill
        self._stops: list[str] = request["stop"]
        self._splits = request.get("splits_reasoning", False)
        # Calls in channels have become `<tool_call>` blocks.
        self._openers = (*chat.calls.openers, "<tool_call>") if request["reads_calls"] else ()

    def text(self, ids: Ids) -> str:
        """Return the reply with its special tokens, up to any stop text."""
        decode = self._tokenizer.decode_after
        return self._up_to_stop(decode(self._lead, ids[:0]), decode(self._lead, ids))

    def completion(self, ids: Ids) -> str:
        """Likewise, as rewards see it."""
        decode = self._tokenizer.completion
        return self._up_to_stop(decode(self._lead, ids[:0]), decode(self._lead, ids))

    def draft(self, ids: Ids) -> Message:
        """Return what is certain of a message that begins with these tokens."""
        doubtful = [*self._stops, *self._openers, *REASONING_TAGS, *REASONING_TAGS.values()]
        if channels := self._tokenizer.channels:  # half a header would read as text
            headers = [channels.begin_reasoning, " to="]
            while len(ids) and _without_start_of(headers, text := self.text(ids)) != text:
                ids = ids[:-1]
        message = self._parts(_without_start_of(doubtful, self._said(ids).rstrip("\ufffd")))
        if self._openers:
            message["content"] = self._words(message["content"])
        return message

    def whole(self, ids: Ids, calls: Sequence[Call], number: int) -> Message:
        """`number` is the reply's in its episode."""
        message = {"role": "assistant"} | self._parts(self._said(ids))
        if not calls:
            return message
        made = [
            {
                # Nine letters and digits, the only kind of id that Mistral's templates accept.
                "id": call.id or f"c{number:05}{place:03}",
                "type": "function",
                "function": {"name": call.name, "arguments": json_text(call.arguments)},
            }
            for place, call in enumerate(calls, 1)
        ]
        return message | {"content": self._words(message["content"]) or None, "tool_calls": made}

    def _words(self, content: str) -> str:
        """Return what comes before the calls. Reasoning may speak of one without making it."""
        answer = after_leading_reasoning(content)
        return (content.removesuffix(answer) + _before(answer, self._openers)).rstrip()

    def _said(self, ids: Ids) -> str:
        """An agent knows its own prefill, but not of a block that the template opened."""
        known = self.completion(ids[:0]) if self._has_prefill else ""
        return self.completion(ids).removeprefix(known)

    def _parts(self, said: str) -> Message:
        if not self._splits or self._has_prefill:
            return {"content": said}
        said = said.lstrip()
        if not (tag := REASONING_TAG.match(said)) or tag[0] not in REASONING_TAGS:
            return {"content": said}
        reasoning, _, answer = said[tag.end() :].partition(REASONING_TAGS[tag[0]])
        return {"reasoning_content": reasoning.strip(), "content": answer.lstrip()}

    def _up_to_stop(self, lead: str, text: str) -> str:
        """A stop text within the lead was not sampled, and so does not count."""
        return lead + _before(text.removeprefix(lead), self._stops)


def _before(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _without_start_of(wholes: Sequence[str], text: str) -> str:
    """Take off the longest ending that more characters could make one of these."""
    lengths = (n for whole in wholes for n in range(1, len(whole)) if text.endswith(whole[:n]))
    return text[: len(text) - max(lengths, default=0)]
