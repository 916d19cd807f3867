"""Answering one chat request: what is sampled for it, and what the agent is told."""

import asyncio
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from rollbook_core.data.rows import BadRowError
from rollbook_core.errors import DataError, first_line
from rollbook_core.models.tokenizer import Prompt
from rollbook_core.models.vision.images import decode_image
from rollbook_core.models.vision.media_tags import media_tag, pictures_in
from rollbook_core.models.vision.sources import Source
from rollbook_core.types import (
    Episode,
    Ids,
    MediaItem,
    Message,
    Row,
    Sampling,
    Schemas,
    Span,
    Trajectory,
    Turn,
    TurnState,
)
from rollbook_sampler.engines import Generation
from rollbook_sampler.rollouts.agent.agent import Agent
from rollbook_sampler.rollouts.external.assembly import continues
from rollbook_sampler.rollouts.external.history import prompt_for
from rollbook_sampler.tool_parsers import Call
from rollbook_sampler.tools.tool import json_text
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.queues.external.sampler_side import Exchange

Generate = Callable[[Ids, Sampling, Sequence[MediaItem]], Awaitable[Generation]]
Request = JsonObject  # messages, tools, reads_calls, max_tokens, stop, template_kwargs

_MAX_CHARACTERS_PER_TOKEN = 32  # so that a huge prompt is refused without being encoded


class RefusedError(Exception):
    """The request cannot be answered. `reply` is the error as OpenAI's API would give it."""

    def __init__(self, code: str, message: str) -> None:
        self.reply = {"error": {"type": "invalid_request_error", "code": code, "message": message}}


class ChatResponder:
    def __init__(
        self, agent: Agent, sampling: Sampling, generate: Generate, tools: Schemas = ()
    ) -> None:
        """`tools` are the task's own, for requests that bring none."""
        self._tools = tools
        self._agent, self._sampling, self._generate = agent, sampling, generate
        self._chat, self._tokenizer = agent.chat, agent.chat.tokenizer

    async def reply(
        self, request: Request, number: int, past: Sequence[Exchange]
    ) -> tuple[JsonObject, Trajectory]:
        """Return the reply for the agent, and its record. May raise RefusedError."""
        messages = [await self._with_media_tags(each) for each in request["messages"]]
        prompt, prefill = self._prompt(request, messages, past)
        pictures, lead = pictures_in(messages), prompt.lead
        max_new_tokens = min(filter(None, [self._sampling.max_new_tokens, request["max_tokens"]]))
        sampling = replace(self._sampling, max_new_tokens=max_new_tokens)
        made = await self._generate(prompt.ids, sampling, pictures)
        row, is_whole = self._up_to_stop(made, request["stop"])
        ids = self._tokenizer.without_eos(row.tokens[len(prompt.ids) :])
        text, completion = (
            _up_to(request["stop"], decode(lead, ids[:0]), decode(lead, ids))
            for decode in (self._tokenizer.decode_after, self._tokenizer.completion)
        )
        reads_calls = request["reads_calls"] and is_whole
        calls = self._chat.read_calls(text, request["tools"] or self._tools) if reads_calls else []
        state: TurnState = "formaterror" if any(call.error for call in calls) else "completed"
        # An agent knows its own prefill, but not of a block that the template opened.
        known = self._tokenizer.completion(lead, ids[:0]) if prefill else ""
        content = completion.removeprefix(known)
        message = self._message(content, calls if state == "completed" else [], number)
        ending = "stop" if is_whole else "length"
        reply = {
            "message": message,
            "finish_reason": "tool_calls" if "tool_calls" in message else ending,
            "prompt_tokens": len(prompt.ids),
            "completion_tokens": row.sampled_tokens,
            "policy_version": row.spans[0].version,
        }
        if prefill:
            reply["prefill"] = prefill
        if past and len(past) == number - 1:  # so no other reply can yet come between the two
            row = _without_known_experts(row, past[-1].record.rows[0])
        episode = Episode((Turn(text, state),))
        return reply, Trajectory(
            (row,), completion, made.ending, self._sampling, 0, "policy", episode, pictures
        )

    async def _with_media_tags(self, message: Message) -> Message:
        if isinstance(content := message["content"], str):
            return message
        parts = [p["text"] if "text" in p else await self._image_tag(p["image"]) for p in content]
        return message | {"content": "".join(parts)}

    async def _image_tag(self, url: str) -> str:
        if (preparer := self._agent.preparer) is None:
            raise RefusedError("invalid_image", "This run's model cannot be shown images.")
        try:
            data = Source("image", url).open().read()
            return media_tag(await asyncio.to_thread(lambda: preparer.image(decode_image(data))))
        except BadRowError as error:
            raise RefusedError("invalid_image", str(error.at("messages"))) from None

    def _prompt(
        self, request: Request, messages: list[Message], past: Sequence[Exchange]
    ) -> tuple[Prompt, str]:
        limit, tools = self._agent.context_limit, request["tools"] or self._tools
        kwargs = request.get("template_kwargs")
        too_long = RefusedError("context_length_exceeded", f"The prompt is over {limit} tokens.")
        characters = len(str([messages, tools, kwargs]))
        if limit and characters > (limit + 1024) * _MAX_CHARACTERS_PER_TOKEN:
            raise too_long
        try:
            prompt, prefill = prompt_for(self._chat.with_kwargs(kwargs), messages, tools, past)
        # Templates and signatures meet tool schemas that nobody has checked.
        except (DataError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise RefusedError(
                "invalid_prompt", f"No prompt can be made: {first_line(error)}"
            ) from None
        if limit and len(prompt.ids) > limit:
            raise too_long
        return prompt, prefill

    def _up_to_stop(self, made: Generation, stops: list[str]) -> tuple[Row, bool]:
        """Return the row through its first stop text, and whether the reply ended."""
        row, start = made.row, made.row.spans[0].start

        def has_stop(end: int) -> bool:
            ids = self._tokenizer.without_eos(row.tokens[start:end])
            text = self._tokenizer.decode(ids, keep_special=True)
            return any(stop in text for stop in stops)

        if not has_stop(len(row.tokens)):
            return row, made.ending == "stop"
        end = bisect_left(range(len(row.tokens)), True, lo=start + 1, key=has_stop)
        spans = tuple(_cut(span, end) for span in row.spans if span.start < end)
        experts = None if row.experts is None else row.experts[: end - 1]
        return Row(row.tokens[:end], spans, experts=experts), True

    def _message(self, text: str, calls: list[Call], number: int) -> Message:
        if not calls:
            return {"role": "assistant", "content": text}
        made = [
            {
                # Nine letters and digits, the only kind of id that Mistral's templates accept.
                "id": call.id or f"c{number:05}{place:03}",
                "type": "function",
                "function": {"name": call.name, "arguments": json_text(call.arguments)},
            }
            for place, call in enumerate(calls, 1)
        ]
        # Calls in channels have become `<tool_call>` blocks.
        words = _before(text, (*self._chat.calls.markers, "<tool_call>"))
        content = None if words == text else words.strip() or None
        return {"role": "assistant", "content": content, "tool_calls": made}


def _without_known_experts(row: Row, earlier: Row) -> Row:
    """Each reply is stored with its whole prompt, but need not repeat the last one's experts."""
    if row.experts is None or not continues(row, earlier):
        return row
    return replace(row, experts=row.experts[len(earlier.tokens) - 1 :])


def _up_to(stops: Sequence[str], lead: str, text: str) -> str:
    """A stop text within the lead was not sampled, and so does not count."""
    return lead + _before(text.removeprefix(lead), stops)


def _before(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _cut(span: Span, end: int) -> Span:
    length = end - span.start
    return replace(
        span,
        logprobs=span.logprobs[:length],
        top_ids=None if span.top_ids is None else span.top_ids[:length],
        top_logprobs=None if span.top_logprobs is None else span.top_logprobs[:length],
    )
