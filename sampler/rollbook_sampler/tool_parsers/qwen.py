"""Qwen: a `<tool_call>` block for each call."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rollbook_core.models.replies import first_block
from rollbook_sampler.tool_parsers.base import (
    MAX_CHARACTERS,
    Call,
    CallFormat,
    MalformedError,
    Tools,
    checked_call,
    malformed_call,
)
from rollbook_sampler.tool_parsers.reading import (
    JSON_COMMENT,
    CharacterBudget,
    call_from_object,
    decode,
    end_of_bracket,
    pieces_after,
)

MAX_JSON5_CHARACTERS = 4_000  # in a reply: json5 is thousands of times slower than json
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_UP_TO_OBJECT = re.compile(rf"(?:\s++ | {JSON_COMMENT})*+ [^{{]*+ (?=\{{)", re.X)
_ANOTHER_CALL = re.compile(r"""[\s,;]*+\{\s*+["']?(?:name|arguments)\b""")


class Qwen(CallFormat):
    markers = (_OPEN, _CLOSE)

    def read(self, text: str, tools: Tools) -> Iterator[Call]:
        budget = CharacterBudget(MAX_JSON5_CHARACTERS)
        for piece in pieces_after(_OPEN, text):
            try:
                yield from _read_block(piece.partition(_CLOSE)[0], budget)
            except MalformedError as error:
                yield malformed_call(error)

    def write(self, calls: Sequence[Call]) -> str:
        objects = ({"name": call.name, "arguments": call.arguments} for call in calls)
        return "\n".join(f"{_OPEN}\n{self.to_json(each)}\n{_CLOSE}" for each in objects)


def _read_block(block: str, budget: CharacterBudget) -> Iterator[Call]:
    if not (lead := _UP_TO_OBJECT.match(block)):
        raise MalformedError('A call must be a JSON object with "name" and "arguments".')
    end = end_of_bracket(block, lead.end())
    call = call_from_object(decode(block[lead.end() : end], budget))
    yield _with_code(call, block[end:])
    if _ANOTHER_CALL.match(block, end):
        raise MalformedError("Each call needs a block of its own.")


def _with_code(call: Call, rest: str) -> Call:
    """A program may follow the JSON, which spares the model from escaping it."""
    if call.error or call.arguments.get("code") or "<code>" not in rest:
        return call
    code = first_block(rest, "code")
    if code is None or len(code) > MAX_CHARACTERS:
        why = f"The code must end with </code> within {MAX_CHARACTERS} characters."
        return replace(call, arguments={}, error=why)
    return checked_call(call.name, call.arguments | {"code": code.strip()}, call.id)
