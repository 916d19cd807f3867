"""Mistral: a JSON list after `[TOOL_CALLS]`, or in later models a name and its arguments."""

import re
from collections.abc import Iterator, Sequence

from rollbook_sampler.tool_parsers.base import (
    Call,
    CallFormat,
    MalformedError,
    Tools,
    malformed_call,
)
from rollbook_sampler.tool_parsers.reading import (
    call_from_object,
    call_with,
    decode,
    end_of_bracket,
    pieces_after,
)

_MARKER = "[TOOL_CALLS]"
_NAMED = re.compile(r"([^\s\[{]++)(?:\[CALL_ID\](\w++))?(?:\[ARGS\])?\s*+(?=\{)")
_SHAPE = 'Calls must be a JSON list of objects with "name" and "arguments".'


class Mistral(CallFormat):
    markers = (_MARKER,)

    def read(self, text: str, tools: Tools) -> Iterator[Call]:
        for piece in pieces_after(_MARKER, text):
            try:
                yield from _read_piece(piece.lstrip())
            except MalformedError as error:
                yield malformed_call(error)

    def write(self, calls: Sequence[Call]) -> str:
        objects = [
            {"name": call.name, "arguments": call.arguments} | ({"id": call.id} if call.id else {})
            for call in calls
        ]
        return f"{_MARKER} {self.to_json(objects)}"

    def spellings(self, call: Call) -> list[str]:
        return [self.write([call]), f"{_MARKER}{call.name}[ARGS]{self.to_json(call.arguments)}"]


def _read_piece(piece: str) -> Iterator[Call]:
    if named := _NAMED.match(piece):
        yield call_with(named[1], piece[named.end() : end_of_bracket(piece, named.end())], named[2])
        return
    value = decode(piece[: end_of_bracket(piece, 0)]) if piece.startswith(("[", "{")) else None
    if not value:
        raise MalformedError(_SHAPE)
    yield from map(call_from_object, value if isinstance(value, list) else [value])
