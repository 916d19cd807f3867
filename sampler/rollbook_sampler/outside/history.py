"""From the messages that an agent sends back to the ids that the model sees.

A message that repeats one of the episode's replies stands for that reply's sampled ids. Anything
else is context, however it came about, and is never trained on.
"""

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rollbook_core.errors import DataError
from rollbook_core.records import Ids, Message
from rollbook_sampler.episodes.chat import Chat, Schemas, calls_of
from rollbook_storage.outside.hosting import Exchange


def prompt_ids(
    chat: Chat, messages: list[Message], tools: Schemas, past: Sequence[Exchange]
) -> Ids:
    if messages[0]["role"] == "assistant":
        raise DataError("the first message may not be the assistant's")
    messages = _with_tool_names(messages)
    echoes = {i: found for i, each in enumerate(messages) if (found := echoed(each, past))}
    starts = [*echoes, len(messages)]
    messages = list(map(_for_template, messages))  # before quoting, as JSON can escape a token
    # The system prompt is the agent's own. What others say may not write control tokens.
    opening = [m if m["role"] == "system" else chat.quoted(m) for m in messages[: starts[0]]]
    tokens = chat.opening(opening, tools)
    for start, stop in pairwise(starts):
        reply = _likeliest(echoes[start], tokens)
        bridge = chat.between(reply, messages[start + 1 : stop])
        tokens = np.concatenate([tokens, reply, bridge])
    return tokens


def echoed(message: Message, past: Sequence[Exchange]) -> list[Exchange]:
    """Return the exchanges whose reply this message repeats."""
    if message["role"] != "assistant":
        return []
    text, calls = _gist(message)
    gists = ((each, *_gist(each.reply["message"])) for each in past if each.delivered)
    # Many agents send calls back without the words that came before them.
    return [
        each
        for each, said, made in gists
        if made == calls and (said == text or (calls and not text))
    ]


def _likeliest(exchanges: list[Exchange], context: Ids) -> Ids:
    """Equal texts can have different ids. Prefer those that were sampled in this very context."""
    rows = [each.record.rows[0] for each in reversed(exchanges)]
    in_place = (row for row in rows if np.array_equal(row.tokens[: row.spans[0].start], context))
    row = next(in_place, rows[0])
    return row.tokens[row.spans[0].start :]


def _gist(message: Message) -> tuple[str, str]:
    calls = [(call.name, call.arguments) for call in calls_of(message)]
    return (message["content"] or "").strip(), json.dumps(calls, sort_keys=True) if calls else ""


def _with_tool_names(messages: list[Message]) -> list[Message]:
    """Some templates show which tool a result is from, which OpenAI's messages leave out."""
    names = {call.id: call.name for each in messages for call in calls_of(each)}
    return [
        {"name": names.get(each.get("tool_call_id"), "")} | each if each["role"] == "tool" else each
        for each in messages
    ]


def _for_template(message: Message) -> Message:
    """Templates take a call's arguments as an object, where OpenAI's messages have its text."""
    calls: list[dict[str, Any]] = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in calls_of(message)
    ]
    return message | {"tool_calls": calls} if calls else message
