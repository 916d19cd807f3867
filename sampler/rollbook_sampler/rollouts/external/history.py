"""From the messages that an external agent sends back to the ids that the model sees.

An agent sends its whole history as text with every request. Encoding that text again could give
other ids than the model sampled. So each assistant message is compared with the replies that this
episode was given, by its text and its calls. One that matches is an echo, and stands for that
reply's sampled ids. The template supplies only what lies between the echoes.

Anything else, such as a reply that the agent has edited, is context and is never trained on.
"""

import json
from collections.abc import Sequence

import numpy as np

from rollbook_core.errors import DataError
from rollbook_core.models.chat_template import QUESTION
from rollbook_core.models.conversations import split_prefill
from rollbook_core.models.tokenizer import Prompt
from rollbook_core.types import Ids, Message, Schemas
from rollbook_sampler.rollouts.agent.chat import Chat, calls_of
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.queues.external.sampler_side import Exchange


def prompt_for(
    chat: Chat, messages: list[Message], tools: Schemas, past: Sequence[Exchange]
) -> tuple[Prompt, str]:
    """Return the prompt, and the prefill: a last message of the assistant's that is no echo."""
    if messages[0]["role"] == "assistant":
        raise DataError("the first message may not be the assistant's")
    messages = _with_tool_names(messages)
    echoes = {i: found for i, each in enumerate(messages) if (found := echoed(each, past))}
    tokens = np.empty(0, np.int32)
    reply, start, prefill = None, 0, ""
    # Each pass adds the last echo's sampled ids, and then the messages up to the next echo.
    for stop in [*echoes, len(messages)]:
        part = messages[start:stop]
        if stop in echoes:
            # Sampled ids need the prefill that they followed, whether or not the agent kept it.
            prefill = echoes[stop][-1].reply.get("prefill", "")
            part = _without_prefill(part)[0] if prefill else part
        else:
            part, prefill = _without_prefill(part)
        if reply is None:
            made = chat.opening(part, tools, prefill)
        else:
            made = chat.through_responses(reply, part, messages[: start - 1], tools, prefill)
        tokens = np.concatenate([tokens, made.ids])
        if stop in echoes:
            alike = [each for each in echoes[stop] if each.reply.get("prefill", "") == prefill]
            reply, start = _likeliest(alike, tokens), stop + 1
    return Prompt(tokens, made.lead), prefill


def echoed(message: Message, past: Sequence[Exchange]) -> list[Exchange]:
    """Return the exchanges whose reply this message repeats."""
    if message["role"] != "assistant":
        return []
    text, calls = _text_and_calls(message)

    def is_repeated(reply: JsonObject) -> bool:
        said, made = _text_and_calls(reply["message"])
        whole = _trimmed(reply.get("prefill", "") + (reply["message"]["content"] or ""))
        # Many agents send calls back without the words that came before them.
        return made == calls and (text in (said, whole) or bool(calls and not text))

    return [each for each in past if each.delivered and is_repeated(each.reply)]


def _without_prefill(part: list[Message]) -> tuple[list[Message], str]:
    """Split the messages that follow a reply or open a chat. There may be none but a prefill."""
    messages, prefill = split_prefill([QUESTION, *part])
    return messages[1:], prefill


def _likeliest(exchanges: list[Exchange], context: Ids) -> Ids:
    """Equal texts can have different ids. Prefer those that were sampled in this very context."""
    rows = [each.record.rows[0] for each in reversed(exchanges)]
    in_place = (row for row in rows if np.array_equal(row.tokens[: row.spans[0].start], context))
    row = next(in_place, rows[0])
    return row.tokens[row.spans[0].start :]


def _text_and_calls(message: Message) -> tuple[str, str]:
    calls = [(call.name, call.arguments) for call in calls_of(message)]
    return _trimmed(message["content"] or ""), json.dumps(calls, sort_keys=True) if calls else ""


def _trimmed(text: str) -> str:
    """Some libraries take reasoning apart, and send it back with other space around its tags."""
    return "<think>".join(
        "</think>".join(piece.strip() for piece in part.split("</think>"))
        for part in text.split("<think>")
    )


def _with_tool_names(messages: list[Message]) -> list[Message]:
    """Some templates show which tool a result is from, which OpenAI's messages leave out."""
    names = {call.id: call.name for each in messages for call in calls_of(each)}
    return [
        {"name": names.get(each.get("tool_call_id"), "")} | each if each["role"] == "tool" else each
        for each in messages
    ]
