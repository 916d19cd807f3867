"""Llama 3: JSON objects, which `<|python_tag|>` may announce."""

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
    decode,
    end_of_bracket,
    pieces_after,
)

_TAG = "<|python_tag|>"
_OBJECT = re.compile(r"""\{\s*+["'][^"'{]++["']\s*+:""")
_NEXT_CALL = re.compile(r"\s*+;\s*+(?=\{)")
_NAME_KEY = re.compile(r"""["']name["']\s*+:""")
_ARGUMENTS_KEY = re.compile(r"""["'](?:parameters|arguments)["']\s*+:""")


class Llama3(CallFormat):
    markers = (_TAG,)
    openers = (_TAG, "{")

    def read(self, text: str, tools: Tools) -> Iterator[Call]:
        yield from _read_objects(text.partition(_TAG)[0], announced=False)
        for piece in pieces_after(_TAG, text):
            if not _OBJECT.search(piece):
                yield malformed_call('A call must be a JSON object with "name" and "parameters".')
            yield from _read_objects(piece, announced=True)

    def write(self, calls: Sequence[Call]) -> str:
        objects = ({"name": call.name, "parameters": call.arguments} for call in calls)
        return _TAG + "; ".join(map(self.to_json, objects))

    def spellings(self, call: Call) -> list[str]:
        return [self.write([call]), self.write([call]).removeprefix(_TAG)]


def _read_objects(text: str, *, announced: bool) -> Iterator[Call]:
    end, call = 0, None
    while True:
        follows = _NEXT_CALL.match(text, end) if call else None
        if not (found := follows or _OBJECT.search(text, end)):
            return
        start = found.end() if follows else found.start()
        call, end = _read_object(text, start, announced=announced or bool(follows))
        if call:
            yield call


def _read_object(text: str, start: int, *, announced: bool) -> tuple[Call | None, int]:
    """Unless it is announced, an object is a call only if it has a name and arguments."""
    end = len(text)  # an unclosed object takes the rest
    try:
        end = end_of_bracket(text, start)
        if announced or _has_call_keys(text, start, end):
            value = decode(text[start:end])
            assert isinstance(value, dict)  # it begins with a brace
            key = "arguments" if "arguments" in value else "parameters"
            if announced or {"name", key} <= value.keys():
                return call_from_object(value, key), end
    except MalformedError as error:
        if announced or _has_call_keys(text, start, end):
            return malformed_call(error), end
    return None, end


def _has_call_keys(text: str, start: int, end: int) -> bool:
    return bool(_NAME_KEY.search(text, start, end) and _ARGUMENTS_KEY.search(text, start, end))
