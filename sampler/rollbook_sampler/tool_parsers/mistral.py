"""Mistral: a JSON list after `[TOOL_CALLS]`, or in later models a name and its arguments."""

import re
from collections.abc import Iterator, Sequence

from rollbook_sampler.tool_parsers.brackets import end_of_bracket
from rollbook_sampler.tool_parsers.call import Call, malformed_call
from rollbook_sampler.tool_parsers.format import CallFormat, pieces_after
from rollbook_sampler.tool_parsers.json_calls import call_from_object, call_with, decode
from rollbook_sampler.tool_parsers.limits import MalformedError

_MARKER = "[TOOL_CALLS]"
_NAMED = re.compile(r"([^\s\[{]++)(?:\[CALL_ID\](\w++))?(?:\[ARGS\])?\s*+(?=\{)")
_SHAPE = 'Calls must be a JSON list of objects with "name" and "arguments".'


class Mistral(CallFormat):
    markers = (_MARKER,)

    def _read(self, text: str) -> Iterator[Call]:
        for piece in pieces_after(_MARKER, text):
            try:
                yield from _read_piece(piece.lstrip())
            except MalformedError as error:
                yield malformed_call(error)

    def _write(self, calls: Sequence[Call]) -> str:
        objects = [
            {"name": call.name, "arguments": call.arguments} | ({"id": call.id} if call.id else {})
            for call in calls
        ]
        return f"{_MARKER} {self._json(objects)}"


def _read_piece(piece: str) -> Iterator[Call]:
    if named := _NAMED.match(piece):
        yield call_with(named[1], piece[named.end() : end_of_bracket(piece, named.end())], named[2])
        return
    value = decode(piece[: end_of_bracket(piece, 0)]) if piece.startswith(("[", "{")) else None
    if not value:
        raise MalformedError(_SHAPE)
    yield from map(call_from_object, value if isinstance(value, list) else [value])
