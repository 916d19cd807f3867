"""Answering one chat request: what is sampled for it, and what the agent is told."""

import asyncio
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

import numpy as np

from rollbook_core.data.rows import BadRowError
from rollbook_core.errors import DataError, GrammarError, first_line
from rollbook_core.models.grammar import Grammar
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
from rollbook_sampler.rollouts.external.constraints import grammar_for, is_constrained
from rollbook_sampler.rollouts.external.history import prompt_for
from rollbook_sampler.rollouts.external.messages import MessageWriter
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.queues.external.sampler_side import Exchange

Generate = Callable[
    [Ids, Sampling, Sequence[MediaItem], Grammar | None, Callable[[int], None]],
    Awaitable[Generation],
]
Request = JsonObject  # as the API's `ChatRequest.for_the_sampler` makes it

_MAX_CHARACTERS_PER_TOKEN = 32  # so that a huge prompt is refused without being encoded
# Each draft is stored whole, so a long reply must grow by a share before it is stored again.
_DRAFT_GROWTH = 1.03
# Templates, signatures and grammars meet schemas that nobody has checked.
_BAD_SCHEMA = (DataError, AttributeError, LookupError, TypeError, ValueError)


class RefusedError(Exception):
    """The request cannot be answered. `reply` is the error as OpenAI's API would give it."""

    def __init__(self, code: str, message: str) -> None:
        self.reply = {"error": {"type": "invalid_request_error", "code": code, "message": message}}


class ChatResponder:
    """Answers one request."""

    def __init__(
        self, agent: Agent, sampling: Sampling, generate: Generate, tools: Schemas = ()
    ) -> None:
        """`tools` are the task's own, for requests that bring none."""
        self._tools = tools
        self._agent, self._sampling, self._generate = agent, sampling, generate
        self._chat, self._tokenizer = agent.chat, agent.chat.tokenizer
        self._drawn: list[int] = []
        self._drafted = 0  # how many of those the last draft had

    async def reply(
        self, request: Request, number: int, past: Sequence[Exchange]
    ) -> tuple[JsonObject, Trajectory]:
        """Return the reply for the agent, and its record. May raise RefusedError."""
        messages = [await self._with_media_tags(each) for each in request["messages"]]
        prompt, prefill = self._prompt(request, messages, past)
        self._prompt_tokens, pictures = len(prompt.ids), pictures_in(messages)
        self._writer = MessageWriter(self._chat, request, prompt.lead, has_prefill=bool(prefill))
        if prefill and is_constrained(request):
            why = "A forced call or a format cannot continue a last message of the assistant's."
            raise RefusedError("invalid_prompt", why)
        try:
            made = await self._sample(request, prompt, pictures)
        except GrammarError as error:
            why = f"The reply cannot be held to this schema: {error}"
            raise RefusedError("invalid_schema", why) from None
        row, stop = self._up_to_stop(made.row, request["stop"])
        is_whole = stop is not None or made.ending == "stop"
        ids = self._tokenizer.without_eos(row.tokens[len(prompt.ids) :])
        text, reads_calls = self._writer.text(ids), request["reads_calls"] and is_whole
        calls = self._chat.read_calls(text, request["tools"] or self._tools) if reads_calls else []
        state: TurnState = "formaterror" if any(call.error for call in calls) else "completed"
        calls = calls[:1] if request.get("one_call") else calls
        message = self._writer.whole(ids, calls if state == "completed" else [], number)
        ending = "stop" if is_whole else "length"
        reply: JsonObject = {
            "message": message,
            "finish_reason": "tool_calls" if "tool_calls" in message else ending,
            "stop": stop,
            "prompt_tokens": len(prompt.ids),
            "completion_tokens": row.sampled_tokens,
            "policy_version": row.spans[0].version,
        }
        if prefill:
            reply["prefill"] = prefill
        if (top_logprobs := request.get("logprobs")) is not None:
            reply["logprobs"] = await asyncio.to_thread(self._logprobs, row, top_logprobs)
        spans = tuple(_with_top(span, self._sampling.top_logprobs) for span in row.spans)
        row = replace(row, spans=spans)
        if past and len(past) == number - 1:  # so no other reply can yet come between the two
            row = _without_known_experts(row, past[-1].record.rows[0])
        episode, completion = Episode((Turn(text, state),)), self._writer.completion(ids)
        return reply, Trajectory(
            (row,), completion, made.ending, self._sampling, 0, "policy", episode, pictures
        )

    def draft(self) -> JsonObject | None:
        """Return the reply so far, if it has grown enough since the last call."""
        drawn = np.array(self._drawn[:], np.int32)
        if len(drawn) <= self._drafted * _DRAFT_GROWTH:
            return None
        self._drafted = len(drawn)
        message = self._writer.draft(self._tokenizer.without_eos(drawn))
        return {"message": message, "prompt_tokens": self._prompt_tokens}

    async def _sample(
        self, request: Request, prompt: Prompt, pictures: Sequence[MediaItem]
    ) -> Generation:
        sampling = replace(
            self._sampling,
            max_new_tokens=min(
                filter(None, [self._sampling.max_new_tokens, request["max_tokens"]])
            ),
            top_logprobs=max(self._sampling.top_logprobs, request.get("logprobs") or 0),
        )
        grammar = None
        if is_constrained(request):
            grammar = await asyncio.to_thread(self._grammar, request, prompt)
        made = await self._generate(prompt.ids, sampling, pictures, grammar, self._drawn.append)
        if grammar is None:
            return made
        return replace(made, row=await asyncio.to_thread(grammar.recorded, made.row))

    def _grammar(self, request: Request, prompt: Prompt) -> Grammar:
        try:
            return grammar_for(self._chat, request, request["tools"], prompt)
        except _BAD_SCHEMA as error:
            raise GrammarError(first_line(error)) from None

    def _logprobs(self, row: Row, top: int) -> list[JsonObject]:
        """List every sampled token as OpenAI does, the one that ended the reply included."""
        try:
            vocabulary = self._tokenizer.vocabulary()
        except GrammarError as error:
            raise RefusedError("unsupported_parameter", f"logprobs: {error}") from None

        def entry(token: int, logprob: float) -> JsonObject:
            data = vocabulary.decode_bytes([token])
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        def likeliest(span: Span, place: int) -> list[JsonObject]:
            if span.top_ids is None or span.top_logprobs is None:
                return []
            pairs = zip(span.top_ids[place, :top], span.top_logprobs[place], strict=False)
            return [entry(int(id_), float(value)) for id_, value in pairs if np.isfinite(value)]

        return [
            entry(int(row.tokens[span.start + place]), float(logprob))
            | {"top_logprobs": likeliest(span, place)}
            for span in row.spans
            for place, logprob in enumerate(span.logprobs)
        ]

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
        if (answer := request.get("format")) and answer["instructions"]:
            messages = self._chat.with_instructions(messages, answer["instructions"])
        too_long = RefusedError("context_length_exceeded", f"The prompt is over {limit} tokens.")
        characters = len(str([messages, tools, kwargs]))
        if limit and characters > (limit + 1024) * _MAX_CHARACTERS_PER_TOKEN:
            raise too_long
        try:
            prompt, prefill = prompt_for(self._chat.with_kwargs(kwargs), messages, tools, past)
        except _BAD_SCHEMA as error:
            raise RefusedError(
                "invalid_prompt", f"No prompt can be made: {first_line(error)}"
            ) from None
        if limit and len(prompt.ids) > limit:
            raise too_long
        return prompt, prefill

    def _up_to_stop(self, row: Row, stops: list[str]) -> tuple[Row, str | None]:
        """Return the row through its first stop text, and that text if there is one."""
        start = row.spans[0].start

        def stop_before(end: int) -> str | None:
            ids = self._tokenizer.without_eos(row.tokens[start:end])
            text = self._tokenizer.decode(ids, keep_special=True)
            return min((stop for stop in stops if stop in text), key=text.index, default=None)

        if stop_before(len(row.tokens)) is None:
            return row, None
        ends = range(len(row.tokens))
        end = bisect_left(ends, True, lo=start + 1, key=lambda end: bool(stop_before(end)))
        spans = tuple(_cut(span, end) for span in row.spans if span.start < end)
        experts = None if row.experts is None else row.experts[: end - 1]
        return Row(row.tokens[:end], spans, experts=experts), stop_before(end)


def _without_known_experts(row: Row, earlier: Row) -> Row:
    """Each reply is stored with its whole prompt, but need not repeat the last one's experts."""
    if row.experts is None or not continues(row, earlier):
        return row
    return replace(row, experts=row.experts[len(earlier.tokens) - 1 :])


def _with_top(span: Span, width: int) -> Span:
    """The run, and not the agent, says how many of the likeliest tokens are stored."""
    if not width or span.top_ids is None or span.top_logprobs is None:
        return replace(span, top_ids=None, top_logprobs=None)
    return replace(span, top_ids=span.top_ids[:, :width], top_logprobs=span.top_logprobs[:, :width])


def _cut(span: Span, end: int) -> Span:
    length = end - span.start
    return replace(
        span,
        logprobs=span.logprobs[:length],
        top_ids=None if span.top_ids is None else span.top_ids[:length],
        top_logprobs=None if span.top_logprobs is None else span.top_logprobs[:length],
        allowed=span.allowed and span.allowed[:length],
    )
